"""Placing a pipeline's weights for each call, within a limit."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from math import inf
from typing import Any

from diffusers import DiffusionPipeline
from torch import nn

from ..compat import is_offloaded
from ..costs import shares_by
from ..devices.current import own_device, platform
from ..distributed.agreement import check_agreement
from ..distributed.mesh import ALONE, Mesh
from ..errors import UsageError
from ..plans.language import Arguments
from ..runtime.adapter import is_compiled_whole, refuse_whole_compilation
from ..runtime.features import Feature, feature_of, set_setup, setup_of
from ..screen import say
from ..wrapping.call import plans_of
from ..wrapping.pipeline import add_feature
from .activations import Demand
from .blocks import bytes_on_card, slots_of, to_host
from .card import Card
from .choice import Machine, ModelSize, Placement, choose, largest_load, least_peak
from .machine import Limits
from .mapped import check_files_are_unchanged
from .sharding import ShardsForNow, can_be_sharded, is_sharded
from .survey import Parts, geometry_of, named_models, parts_of, sizes_of
from .vae import divide_vae_in_calls

_STEP_DOWN = 0.85  # of the peak that was too high
_PATIENCE = 4  # After its nth shortage, a size keeps to the lower limit for this many calls, to the power of n.


@dataclass
class _Shortage:
    """Of calls of one size that have run out of memory. Its cause, such as another program, may pass."""

    count: int = 0
    limit: float = inf
    calls_left: int = 0


class Placing(Feature):
    """Pipelines over the same models share one."""

    needs_ranks = False

    def __init__(self, limits: Limits, host_bandwidth: float) -> None:
        self.limit, self.host_bandwidth = limits.least, host_bandwidth  # All ranks follow the smallest card.
        self._cap = limits.asked
        self._rooms = [limit / self.limit for limit in limits.of_each_rank] if self.limit < inf else []
        self._shares: tuple[int, ...] = ()  # of the tokens, for which it was chosen
        self.placement: Placement | None = None  # None while the user's own offloading or shards hold the weights
        self._card = Card(own_device(), self.limit)
        self._shortages: dict[Demand, _Shortage] = {}
        self.last: tuple[Demand, dict[str, ModelSize], Machine] | None = None  # what the placement was chosen from
        self._subject: object = None  # the models and the mesh of that choice
        self._shards: ShardsForNow | None = None
        self._said: set[str] = set()

    def __str__(self) -> str:
        return "weights placed within a limit"

    def detail(self) -> str:
        return f"Placement: {self.placement or 'by your own offloading or shards'}"

    def add_to(self, pipe: DiffusionPipeline) -> None:
        add_feature(pipe, self)
        set_setup(pipe, replace(setup_of(pipe), device=self._card.device))

    def remove(self, pipe: DiffusionPipeline) -> None:
        self._card.leave()
        if self._shards is not None and not self._shards.have_changed():
            self._unshard()
        if self.placement is not None and self.limit < inf:
            self._card.release([model for model in named_models(pipe).values() if not is_sharded(model)])

    def around_call(self, pipe: DiffusionPipeline) -> AbstractContextManager[object]:
        """With a limit of the user's, torch raises there, and the call steps down."""
        if self._cap is None or self.placement is None or not platform().is_card:
            return nullcontext()
        held = bytes_on_card(named_models(pipe).values(), self._card.device) + self._card.buffer_bytes
        return platform().capped(self._cap - held)

    def begin_call(self, pipe: DiffusionPipeline, arguments: Arguments, mesh: Mesh) -> None:
        demand = Demand.of(arguments, geometry_of(named_models(pipe)))
        if shortage := self._shortages.get(demand):
            shortage.calls_left -= 1
            if shortage.calls_left == -1:
                shortage.limit, self.last = inf, None
        self.place(pipe, demand, mesh)

    @contextmanager
    def around_callback(self, tensors: dict[str, Any]) -> Iterator[None]:
        self._card.unsettle()
        yield
        self._card.unsettle()

    def place(self, pipe: DiffusionPipeline, demand: Demand, mesh: Mesh = ALONE) -> None:
        """All ranks of `mesh` come here. With an empty demand, it only lets each model be called."""
        models = named_models(pipe)
        subject = [id(model) for model in models.values()], mesh.degrees, mesh.replica_grid.shares.weights
        is_resident = self.placement is not None and self.placement.kind == "resident"
        if not (is_resident and self.last and (self.last[0], self._subject) == (demand, subject)):
            check_files_are_unchanged(models.values())
            self.last, self._subject = None, subject
            self._place_anew(pipe, models, demand, mesh)
        if (placement := self.placement) is not None and self.limit < inf:
            mesh.use_shares(self._shares)
            joint = [placement.divides_rows, placement.kind == "shards", placement.divides_vae]
            check_agreement({"the placement": joint}, mesh, "Give every rank of a replica the same models.")

    def make_room(self) -> bool:
        if self.last is None or self.placement is None:
            return False
        if self._shards is not None and self._shards.have_changed():
            return False
        (demand, sizes, machine), peak = self.last, self.placement.peak
        least = least_peak(sizes, machine)
        if least + 1 >= min(peak, machine.limit):
            return False
        shortage = self._shortages.setdefault(demand, _Shortage())
        shortage.count += shortage.limit == inf  # One shortage may take several steps down.
        shortage.limit, shortage.calls_left = max(least + 1, _STEP_DOWN * peak), _PATIENCE**shortage.count
        self.last = None
        self._card.leave()
        if self._shards is not None:  # Their groups may not outlast this.
            self._unshard()
        return True

    def _place_anew(self, pipe: DiffusionPipeline, models: Mapping[str, nn.Module], demand: Demand, mesh: Mesh) -> None:
        self._card.leave()
        if any(is_offloaded(model) or (is_sharded(model) and not self._shards) for model in models.values()):
            self.placement = None
            return
        if self.limit == inf:
            self.placement = Placement("shared", 0)
        else:
            self.placement = self._fit(pipe, models, demand, mesh)
        # Not for each size that gives the same.
        if demand.height and self.limit < inf and (how := str(replace(self.placement, peak=0))) not in self._said:
            self._said.add(how)
            say(self.detail(), sys.stderr)  # A script's own output may be data.

    def _fit(self, pipe: DiffusionPipeline, models: Mapping[str, nn.Module], demand: Demand, mesh: Mesh) -> Placement:
        parts = parts_of(models, plans_of(pipe))
        machine = self._machine(pipe, parts, demand, mesh)
        sizes = self._share_out(parts, demand, mesh, machine)
        placement = choose(sizes, machine)
        if self._shards is not None and placement.kind != "shards" and self._shards.have_changed():
            raise UsageError(
                "This call needs another placement, but the shards have been edited. Load the model again."
            )
        if self._shards is not None and (placement.kind != "shards" or not self._shards.fit(pipe, mesh)):
            self._unshard()
            parts = parts_of(models, plans_of(pipe))
        self.placement, self.last = placement, (demand, sizes, machine)
        self._follow(pipe, placement, parts)
        return placement

    def _share_out(
        self, models: Mapping[str, Parts], demand: Demand, mesh: Mesh, machine: Machine
    ) -> dict[str, ModelSize]:
        """As the call has chosen or, if a fast card has no room for that, by the cards' memory."""
        rooms, self._shares = (
            self._rooms if len(self._rooms) == mesh.size else [1.0] * mesh.size,
            mesh.replica_grid.shares.weights,
        )
        sizes = sizes_of(models, demand, mesh.degrees, largest_load(self._shares, rooms, mesh.cfg.size))
        if mesh.stated_shares or least_peak(sizes, machine) <= machine.limit:
            return sizes
        self._shares = shares_by(rooms)
        return sizes_of(models, demand, mesh.degrees, largest_load(self._shares, rooms, mesh.cfg.size))

    def _machine(self, pipe: DiffusionPipeline, models: Mapping[str, Parts], demand: Demand, mesh: Mesh) -> Machine:
        denoisers = [parts for parts in models.values() if parts.denoises]
        lowered = self._shortages.get(demand, _Shortage()).limit
        may_shard = lowered == inf and all(
            parts.blocks and can_be_sharded(parts.model) and not is_compiled_whole(pipe, parts.model)
            for parts in denoisers
        )
        link = mesh.replica_grid.link
        return Machine(
            min(lowered, self.limit),
            row_ranks=mesh.branch.ranks.size,
            shard_ranks=mesh.size if may_shard and link else 1,
            link_bandwidth=link.bandwidth if link else 1,
            host_bandwidth=self.host_bandwidth,
        )

    def _follow(self, pipe: DiffusionPipeline, placement: Placement, models: dict[str, Parts]) -> None:
        denoisers = {name: parts for name, parts in models.items() if parts.denoises}
        if placement.kind in ("rows", "streamed"):
            for parts in denoisers.values():
                refuse_whole_compilation(pipe, parts.model, "it does not fit the card, and weights are fetched")
        if placement.divides_vae:
            divide_vae_in_calls(pipe)
        if placement.kind == "shards":
            if self._shards is None:
                for parts in models.values():
                    for block in parts.blocks:
                        to_host(slots_of(block), self._card.device)
                self._shards = ShardsForNow(pipe)
            models = {name: parts for name, parts in models.items() if name not in denoisers}
        self._card.follow(placement, models)

    def _unshard(self) -> None:
        assert self._shards is not None
        self._shards.undo()
        self._shards = None


def moves_weights(pipe: DiffusionPipeline) -> bool:
    """Whether its models take turns on the card."""
    placement = getattr(placing_of(pipe), "placement", None)
    if placement is None:
        return any(map(is_offloaded, named_models(pipe).values()))
    return placement.kind not in ("resident", "shared")


def placing_of(pipe: DiffusionPipeline) -> Placing | None:
    return feature_of(pipe, Placing)
