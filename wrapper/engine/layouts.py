"""Choosing the degrees and the batch size for a model's calls, and projecting their time."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from math import inf
from typing import NamedTuple

from torch import nn

from ..costs import Hardware
from ..degrees import Degrees, Workload, soonest
from ..errors import UsageError
from ..memory.activations import decoding_flops
from ..memory.choice import Machine, ModelSize, Placement, choose
from ..memory.packed import PackedWeight
from ..memory.survey import Parts, geometry_of, sizes_of
from ..plans.geometry import Demand

_BATCHES = (2, 3, 4, 6, 8, 12, 16)
_LEAST_GAIN = 1.03  # for which a batch is made larger
_WORTH_A_FLAG = 1.3  # times as fast


class Choice(NamedTuple):
    degrees: Degrees
    batch: int = 1


class Projection(NamedTuple):
    """The seconds for all results."""

    text: float
    denoising: float
    decoding: float
    fraction: float  # of the limit, in the steps
    pace: str  # what sets it
    offloaded: float  # that stock diffusers would take on one such card, with group offloading and streams

    @property
    def seconds(self) -> float:
        return self.text + self.denoising + self.decoding


@dataclass(frozen=True, eq=False)
class Layouts:
    """For as many results of one `demand` as the workload has prompts."""

    workload: Workload
    demand: Demand
    parts: Mapping[str, Parts]  # There are none if a flag places the weights, or their sizes are not known.
    limit: float | None = None  # of the user's, in place of what a card has free
    can_shard: bool = True
    weight_scale: float = 1  # of the denoisers' blocks, for asking what quantising would gain

    def best(
        self, hardware: Hardware, given: Degrees | None = None, must_divide: bool = False, may_batch: bool = False
    ) -> Choice:
        """Where the cards would wait for streamed blocks, each of those can serve several results."""
        choices = [Choice(self._best_degrees(hardware, given, must_divide, 1))]
        if may_batch and self.workload.prompts > 1 and self.waits_for_weights(choices[0], hardware):
            batches = (batch for batch in _BATCHES if batch <= self.workload.prompts)
            choices += [Choice(self._best_degrees(hardware, given, must_divide, batch), batch) for batch in batches]
        seconds = [self.seconds(choice, hardware) for choice in choices]
        return next(choice for choice, own in zip(choices, seconds, strict=True) if own <= _LEAST_GAIN * min(seconds))

    def seconds(self, choice: Choice, hardware: Hardware) -> float:
        """For one step of every result, with the weights' transfers. It is infinite if nothing fits."""

        def streaming(degrees: Degrees, room: float) -> float:
            try:
                placement = self.placement(Choice(degrees, choice.batch), hardware, room)
            except UsageError:
                return inf
            return 0 if placement is None else placement.step_seconds

        return self._in_batches(choice.batch).seconds(choice.degrees, hardware, functools.cache(streaming))

    def waits_for_weights(self, choice: Choice, hardware: Hardware) -> bool:
        resident = self._in_batches(choice.batch).seconds(choice.degrees, hardware)
        return _LEAST_GAIN * resident < self.seconds(choice, hardware) < inf

    def placement(self, choice: Choice, hardware: Hardware, room: float | None = None) -> Placement | None:
        """None if there is no limit, or no `parts`. Raises UsageError if nothing fits."""
        if (limit := self.limit or room or min(hardware.rooms)) == inf or not self.parts:
            return None
        ranks = choice.degrees.replica_ranks if self.can_shard else 1
        return choose(self._sizes(choice), Machine(limit, ranks, hardware.link.bandwidth, hardware.host_bandwidth))

    def project(self, choice: Choice, hardware: Hardware, steps: int) -> Projection:
        """Each result is taken to have a prompt of its own."""
        workload, speed, pageable = self._in_batches(choice.batch), min(hardware.speeds), hardware.pageable_bandwidth
        placement = self.placement(choice, hardware) or Placement("resident", 0)
        calls, branches = -(-workload.prompts // choice.degrees.data_parallel_degree), 1 + workload.guided
        sizes, demand = self._sizes(choice) if self.parts else {}, self.demand._replace(batch=choice.batch)
        encoding = {
            name: 2 * _numbers_in(self.parts[name].blocks) * demand.text / speed
            for name in sizes
            if sizes[name].role == "encoder"
        }
        text = branches * sum(
            max(choice.batch * own, placement.stage_bytes.get(name, 0) / pageable) for name, own in encoding.items()
        )
        geometry = self.parts and geometry_of({name: parts.model for name, parts in self.parts.items()})
        vae = decoding_flops(geometry, demand) / speed if geometry else 0
        decoding = (
            vae / (choice.degrees.replica_ranks if placement.divides_vae or placement.vae_turns > 1 else 1)
            + placement.stage_bytes.get("vae", 0) / pageable
        )
        step, forwards = self.seconds(choice, hardware), branches // choice.degrees.cfg_degree or 1
        # Evicted blocks come back while a call's first forward runs.
        returning = max(0, placement.step_seconds + placement.returning_bytes / pageable - step / calls / forwards)
        denoising = steps * step + calls * (placement.modulation_bytes / pageable + returning)
        weights = max((size.total for size in sizes.values() if size.denoises), default=0)
        alone = max(self.workload.forward_cost(1, 1).flops / speed, weights / hardware.host_bandwidth)
        others = sum(branches * max(own, sizes[name].total / hardware.host_bandwidth) for name, own in encoding.items())
        offloaded = self.workload.prompts * (steps * branches * alone + others + vae / choice.batch)
        fraction = self.workload.least_seconds(hardware) / step
        return Projection(calls * text, denoising, calls * decoding, fraction, self._pace(choice, hardware), offloaded)

    def advice(self, choice: Choice, hardware: Hardware) -> str:
        """One line on the flags that would make it much faster, if there are any."""
        if not self.waits_for_weights(choice, hardware):
            return ""
        remedies = [
            f"{text} ({gain:.1f} times as fast)" for text, gain in self._gains(choice, hardware) if gain > _WORTH_A_FLAG
        ]
        return f"The cards wait for weights. By projection, try {' or '.join(remedies)}." if remedies else ""

    def _gains(self, choice: Choice, hardware: Hardware) -> Iterator[tuple[str, float]]:
        each = self.seconds(choice, hardware) / self.workload.prompts
        if not (self.workload.widening or self.workload.is_w8a8):
            numbers = max(_numbers_in(parts.blocks) for parts in self.parts.values() if parts.denoises)
            itemsize = self.workload.itemsize
            workload = replace(self.workload, widening=(1 + itemsize) * numbers)
            packed = replace(self, workload=workload, can_shard=False, weight_scale=1 / itemsize)
            best = packed.best(hardware, may_batch=choice.batch > 1)
            yield "--quantize fp8, an approximation", each * workload.prompts / packed.seconds(best, hardware)
        if self.workload.prompts < (count := 4 * len(hardware.speeds)):
            many = replace(self, workload=replace(self.workload, prompts=count))
            seconds = many.seconds(many.best(hardware, may_batch=True), hardware)
            yield f"--num_images_per_prompt {count}, for each result", each * count / seconds

    def _pace(self, choice: Choice, hardware: Hardware) -> str:
        if self.waits_for_weights(choice, hardware):
            placement = self.placement(choice, hardware)
            assert placement is not None
            way = "the link between the cards" if placement.kind == "shards" else "each card's slot"
            return f"{way}, which carries {placement.step_bytes / 1e9:.1f} GB of weights in each forward"
        workload, degrees = self._in_batches(choice.batch), choice.degrees
        free_link = hardware._replace(link=hardware.link._replace(latency=0, bandwidth=inf), host_bandwidth=inf)
        is_linked = workload.seconds(degrees, hardware) > _WORTH_A_FLAG * workload.seconds(degrees, free_link)
        return "the link between the cards" if is_linked else "the cards' arithmetic"

    def _best_degrees(self, hardware: Hardware, given: Degrees | None, must_divide: bool, batch: int) -> Degrees:
        """If none fits, the best of those that need the least of a card. The loader then says how much."""
        if given is not None:
            return given
        workload = self._in_batches(batch)
        layouts = workload.layouts(len(hardware.speeds))
        one_replica = [degrees for degrees in layouts if degrees.data_parallel_degree == 1]
        seconds = {
            each: self.seconds(Choice(each, batch), hardware) for each in (one_replica if must_divide else layouts)
        }
        return soonest(seconds) if min(seconds.values()) < inf else workload.best_layout(hardware, among=one_replica)

    def _in_batches(self, batch: int) -> Workload:
        return replace(self.workload, prompts=-(-self.workload.prompts // batch), batch=batch)

    @functools.cached_property
    def _known_sizes(self) -> dict[tuple[int, int, int], dict[str, ModelSize]]:
        return {}

    def _sizes(self, choice: Choice) -> dict[str, ModelSize]:
        key = choice.degrees.replica_ranks, choice.degrees.cfg_degree, choice.batch
        if key not in self._known_sizes:
            sizes = sizes_of(self.parts, self.demand._replace(batch=self.demand.batch * choice.batch), choice.degrees)
            self._known_sizes[key] = {
                name: size.scaled(self.weight_scale) if size.denoises else size for name, size in sizes.items()
            }
        return self._known_sizes[key]


def with_quantising(workload: Workload, denoiser: nn.Module) -> Workload:
    """With what its quantised weights cost and gain."""
    weights = [layer.weight for layer in denoiser.modules() if isinstance(layer, nn.Linear)]
    widening = sum(weight.widening_traffic for weight in weights if isinstance(weight, PackedWeight))
    is_w8a8 = any(getattr(weight, "act_quant_kwargs", None) is not None for weight in weights)
    return replace(workload, widening=widening, is_w8a8=is_w8a8)


def _numbers_in(blocks: Sequence[nn.Module]) -> int:
    return sum(layer.weight.numel() for block in blocks for layer in block.modules() if isinstance(layer, nn.Linear))
