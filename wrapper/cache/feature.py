"""Turning a step cache on and off, and reporting what it skipped."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from wrapper.cache.settings import Cache
from wrapper.cache.skipping import Skipping
from wrapper.distributed.agreement import everyones
from wrapper.distributed.groups import Replica
from wrapper.patching.components import refuse_whole_compilation, required_denoisers
from wrapper.patching.division import plan_of
from wrapper.patching.forward import ParallelForward, Run, pipeline_call
from wrapper.patching.modules import check_blocks, find
from wrapper.patching.patches import applied
from wrapper.patching.pipeline import Feature, Pipeline, add_feature, feature_of, remove_feature
from wrapper.patching.plan import Blocks


@dataclass(frozen=True)
class BranchSummary:
    """What a cache did in one guidance branch. Branches that share a batch count as one."""

    steps: int
    skipped_steps: tuple[int, ...]  # the steps, from 0, in which any block was skipped
    blocks: int  # over all steps
    skipped_blocks: int


@dataclass
class _Caching(Feature):
    cache: Cache
    needs_ranks = False
    blocks: dict[nn.Module, list[tuple[nn.Module, Blocks]]] = field(default_factory=dict, repr=False)
    # For each branch and step, how many blocks there were and how many were skipped.
    record: dict[tuple[int, int], tuple[int, int]] = field(default_factory=dict, repr=False)

    def apply(self, pipe: Any) -> None:
        self.blocks = {model: self._blocks_of(pipe, model) for model in required_denoisers(pipe)}
        self.record = {}
        for model in self.blocks:
            ParallelForward.on(model)

    def _blocks_of(self, pipe: Any, model: nn.Module) -> list[tuple[nn.Module, Blocks]]:
        plan, policy, name = plan_of(model), self.cache.policy(), type(model).__name__
        if not plan.blocks:
            raise ValueError(f"A step cache skips a transformer's blocks, and the plan for {name} names no `blocks`.")
        if getattr(model, "is_cache_enabled", False):
            raise ValueError(f"{name} already has one of diffusers' caches. Call its disable_cache() first.")
        check_blocks(model, plan)
        refuse_whole_compilation(pipe, model, "a step cache decides")
        blocks = [(block, kind) for path, kind in plan.blocks.items() for block in find(model, path)]
        if policy.first_blocks + policy.last_blocks >= len(blocks):
            raise ValueError(
                f"first_blocks={policy.first_blocks} and last_blocks={policy.last_blocks} leave none of {name}'s "
                f"{len(blocks)} blocks to skip. Lower them."
            )
        return blocks

    @contextmanager
    def around(self, run: Run) -> Iterator[None]:
        history, call, policy = run.layout.history, pipeline_call.get(), self.cache.policy()
        if run.model not in self.blocks or history is None or call is None or call.steps is None:
            yield
            return
        skipping = Skipping(run, history, self.blocks[run.model], policy)
        with applied(skipping.patches() if policy.threshold != 0 else ()):
            yield
        if run.duty.computes:
            self.record[history.branch, call.steps.index] = len(skipping.blocks), skipping.skipped

    def end_call(self, replica: Replica) -> None:
        self.record = {key: counts for record in everyones(self.record, replica) for key, counts in record.items()}


def enable_cache(pipe: Pipeline, cache: Cache) -> Pipeline:
    """An approximation: skip blocks in this pipeline's calls as `cache` says, in place of any earlier cache."""
    if not isinstance(cache, Cache):
        raise TypeError(
            f"`cache` must be a wrapper.FirstBlockCache(), DBCache(), BlockPrune() or TaylorSeer(), not {cache!r:.80}."
        )
    return add_feature(pipe, _Caching(cache))


def disable_cache(pipe: Pipeline) -> Pipeline:
    """Compute every block again."""
    return remove_feature(pipe, _Caching)


def cache_summary(pipe: Any) -> list[BranchSummary]:
    """What the cache skipped in the last call, for each guidance branch, the conditional one first."""
    caching = feature_of(pipe, _Caching)
    if caching is None:
        raise ValueError("This pipeline has no step cache. Call wrapper.enable_cache(pipe, cache) first.")
    summaries = []
    for branch in sorted({branch for branch, _ in caching.record}):
        steps = {step: counts for (other, step), counts in sorted(caching.record.items()) if other == branch}
        blocks, skipped = map(sum, zip(*steps.values(), strict=True))
        summaries.append(BranchSummary(len(steps), tuple(step for step in steps if steps[step][1]), blocks, skipped))
    return summaries
