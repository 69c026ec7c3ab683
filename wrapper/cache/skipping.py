"""One forward under a cache.

A skipped block returns its inputs, and the last one of a span adds what the whole span is expected to add. The
model's own loop still runs, so whatever it adds between blocks, such as a ControlNet's residuals, stays fresh.
"""

from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..attention.present import present
from ..compat import diffusers_hooks
from ..costs import LANES
from ..distributed.collectives import Group, all_gather
from ..distributed.layout import History, Layout
from ..errors import PlanError
from ..plans.language import Arguments, Blocks
from ..plans.paths import bind, positional_names
from ..runtime.forward import Forward
from ..runtime.hooks import Call, Hook, around
from .settings import Policy
from .span import Span, Tensors


class Skipping:
    """Each lane has its own tensors, and all have the same verdicts."""

    def __init__(
        self, forward: Forward, history: History, blocks: list[tuple[nn.Module, Blocks]], policy: Policy
    ) -> None:
        self.blocks, self.policy = blocks, policy
        lanes = range(len(LANES)) if forward.has_lanes else [None]
        self._lanes = {lane: _LaneSkipping(forward, history, blocks, policy, lane) for lane in lanes}

    @property
    def skipped(self) -> int:
        return next(iter(self._lanes.values())).skipped

    def hooks(self) -> Iterator[Hook]:
        if self.policy.threshold == 0:  # Nothing will be skipped.
            return
        first = self.policy.first_blocks if self.policy.block_by_block else 0
        for index in range(first, len(self.blocks) - self.policy.last_blocks):
            yield around(self.blocks[index][0], self._call, index)

    def _call(self, index: int, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        lane = None if present.layout is None else present.layout.grid.lane
        return self._lanes[lane].call(index, call, *args, **kwargs)


class _LaneSkipping:
    def __init__(
        self,
        forward: Forward,
        history: History,
        blocks: list[tuple[nn.Module, Blocks]],
        policy: Policy,
        lane: int | None,
    ) -> None:
        self.forward, self.history, self.blocks, self.policy, self.lane = forward, history, blocks, policy, lane
        self.middle = range(policy.first_blocks, len(blocks) - policy.last_blocks)
        self.skipped = 0
        self.probe: Tensors = {}
        self.added: Tensors = {}
        self.skips = self.partner_computes = False

    @property
    def layout(self) -> Layout:
        return present.layout or self.forward.layout

    def call(self, index: int, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        block, kind = self.blocks[index]
        arguments = bind(block, args, kwargs)
        main = kind.main or positional_names(block)[0]
        if index < self.middle.start:
            output = call(*args, **kwargs)
            change = _by_name(output, kind)[main] - arguments[main]
            _accumulate(self.probe, kind, self._counted(change, kind, arguments))
            return output

        members = range(index, index + 1) if self.policy.block_by_block else self.middle
        span, step = self.history.values.setdefault((Span, members, self.lane), Span()), self.history.age
        if index == members.start:
            if self.policy.block_by_block:
                self.probe = {kind: self._counted(arguments[main], kind, arguments).clone()}
            self._decide(span)
        if self.skips:
            self._skip_block(block)
            is_last = all(self.blocks[later][1] != kind for later in range(index + 1, members.stop))
            streams = [arguments[name] for name in kind.returns]
            if is_last:
                streams = [
                    (stream + span.predict(step, (kind, name))).to(stream.dtype) if span.has((kind, name)) else stream
                    for name, stream in zip(kind.returns, streams, strict=True)
                ]
            return tuple(streams) if len(streams) > 1 else streams[0]

        output = call(*args, **kwargs)
        for name, stream in _by_name(output, kind).items():
            _accumulate(self.added, (kind, name), stream - arguments[name])
        if index == members[-1]:
            span.learn(step, self.probe, self.added, self.policy.order)
            self.added = {}
        return output

    def _decide(self, span: Span) -> None:
        forward, threshold = self.forward, self.policy.threshold
        self.skips = span.may_skip(self.history.age, self.policy)
        if self.skips and threshold is not None:
            # Sums, not means, because shards are uneven. One batch has one verdict, however it is divided.
            sums = [(_size(new - span.probe[kind]), _size(span.probe[kind])) for kind, new in self.probe.items()]
            ranks = (forward.mesh.replica_grid if forward.assignment.halves_batch else forward.layout.grid).ranks
            own, lanes = torch.stack([torch.stack(pair) for pair in sums]).sum(0), self.layout.lanes

            def over_lanes(each: list[Tensor]) -> list[list[float]]:
                return [_sum_over(ranks, torch.stack(each).sum(0))] * len(each)

            change, size = _sum_over(ranks, own) if lanes is None else lanes.combine(self.lane or 0, own, over_lanes)
            self.skips = change < threshold * size
        span.skipped += self.skips
        if forward.weights is not None and forward.weights.is_sharded and forward.assignment.takes_turns:
            computes = torch.tensor(
                [not self.skips], dtype=torch.float32, device=next(forward.model.parameters()).device
            )
            self.partner_computes = _sum_over(forward.mesh.cfg, computes)[0] > 0

    def _counted(self, tensor: Tensor, kind: Blocks, arguments: Arguments) -> Tensor:
        """The tokens that this rank answers for, with padding set to zero."""
        mask, layout = arguments.get(kind.mask), self.layout
        if layout.grid.ranks.size > 1:
            tokens, rank = layout.tokens(kind.segments), layout.grid.ranks.rank
            tensor = tokens.keep_owned(tensor, kind.dim, rank)
            mask = None if mask is None else tokens.take_owned(mask, 1, rank)
        return tensor if mask is None else tensor.masked_fill(~mask[..., None], 0)

    def _skip_block(self, block: nn.Module) -> None:
        self.skipped += 1
        if self.partner_computes and self.forward.weights is not None:
            self.forward.weights.skip_block(block)
        # Group offloading moves several blocks with the first or the last of them, or moves the next in advance.
        hook = diffusers_hooks(block).get("group_offloading")
        if hook is not None and (len(hook.group.modules) > 1 or hook.group.stream is not None):
            hook.pre_forward(block)
            hook.post_forward(block, None)


def _by_name(output: Tensor | tuple[Tensor, ...], kind: Blocks) -> dict[str, Tensor]:
    streams = [output] if isinstance(output, Tensor) else output
    if len(streams) != len(kind.returns):
        raise PlanError(f"The plan's blocks say that a block returns {kind.returns}, but it returns {len(streams)}.")
    # A last block may have no more use for the text.
    return {name: stream for name, stream in zip(kind.returns, streams, strict=True) if stream is not None}


def _accumulate(totals: Tensors, key: Hashable, tensor: Tensor) -> None:
    totals[key] = totals[key].add_(tensor) if key in totals else tensor.float()


def _size(tensor: Tensor) -> Tensor:
    return tensor.abs().sum(dtype=torch.float32)


def _sum_over(ranks: Group, values: Tensor) -> list[float]:
    """Every rank adds the same numbers in the same order, which an all-reduce does not promise."""
    return [sum(column) for column in all_gather(values[None], [1] * ranks.size, ranks).T.tolist()]
