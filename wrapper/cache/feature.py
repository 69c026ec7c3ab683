"""Turning a step cache on and off, and reporting what it skipped."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from diffusers import DiffusionPipeline
from torch import nn

from ..distributed.mesh import Mesh
from ..errors import ArgumentTypeError, UnsupportedError, UsageError
from ..plans.language import Blocks
from ..plans.paths import find
from ..plans.validation import validate_blocks
from ..runtime.adapter import refuse_whole_compilation, required_denoisers
from ..runtime.features import Feature, Stage, feature_of
from ..runtime.forward import Forward
from ..runtime.hooks import attached
from ..wrapping.division import plan_of
from ..wrapping.parallel_model import ParallelModel
from ..wrapping.pipeline import Pipeline, add_feature, remove_feature
from .settings import Cache
from .skipping import Skipping


@dataclass(frozen=True)
class BranchSummary:
    """What a cache did in one guidance branch. Branches that share a batch count as one."""

    steps: int
    skipped_steps: tuple[int, ...]  # the steps, from 0, in which any block was skipped
    blocks: int  # over all steps
    skipped_blocks: int


class _Caching(Feature):
    stage = Stage.CACHE
    needs_ranks, remembers_steps = False, True

    def __init__(self, cache: Cache) -> None:
        self.cache = cache
        self.blocks: dict[nn.Module, list[tuple[nn.Module, Blocks]]] = {}
        # For each branch and step, how many blocks there were and how many were skipped.
        self.record: dict[tuple[int, int], tuple[int, int]] = {}

    def __str__(self) -> str:
        return f"{self.cache}, an approximation"

    def apply(self, pipe: DiffusionPipeline) -> None:
        self.blocks = {model: self._blocks_of(pipe, model) for model in required_denoisers(pipe)}
        for model in self.blocks:
            ParallelModel.on(model)

    def begin_call(self, pipe: DiffusionPipeline, mesh: Mesh) -> None:
        self.record = {}

    def _blocks_of(self, pipe: DiffusionPipeline, model: nn.Module) -> list[tuple[nn.Module, Blocks]]:
        plan, policy, name = plan_of(model, pipe), self.cache.policy(), type(model).__name__
        if not plan.blocks:
            raise UnsupportedError(
                f"A step cache skips a transformer's blocks, and the plan for {name} names no `blocks`."
            )
        if getattr(model, "is_cache_enabled", False):
            raise UnsupportedError(f"{name} already has one of diffusers' caches. Call its disable_cache() first.")
        validate_blocks(model, plan)
        refuse_whole_compilation(pipe, model, "a step cache decides")
        blocks = [(block, kind) for path, kind in plan.blocks.items() for block in find(model, path)]
        if policy.first_blocks + policy.last_blocks >= len(blocks):
            raise UsageError(
                f"first_blocks={policy.first_blocks} and last_blocks={policy.last_blocks} leave none of {name}'s "
                f"{len(blocks)} blocks to skip. Lower them."
            )
        return blocks

    @contextmanager
    def around_blocks(self, forward: Forward) -> Iterator[None]:
        history, policy = forward.history, self.cache.policy()
        if forward.model not in self.blocks or history is None:
            yield
            return
        skipping = Skipping(forward, history, self.blocks[forward.model], policy)
        with attached(skipping.hooks()):
            yield
        if forward.assignment.computes:
            self.record[history.branch, forward.step] = len(skipping.blocks), skipping.skipped

    def end_call(self, mesh: Mesh) -> None:
        records = mesh.all_gather_object(self.record)  # Each half knows only its own branch.
        self.record = {key: counts for record in records for key, counts in record.items()}


def enable_cache(pipe: Pipeline, cache: Cache) -> Pipeline:
    """An approximation: skip blocks in this pipeline's calls, in place of any earlier cache.

    Args:
        pipe: A pipeline with a transformer, wrapped or not. Every layout skips what one process skips.
        cache: A `FirstBlockCache`, `DBCache`, `BlockPrune` or `TaylorSeer`.

    Returns:
        `pipe`.

    Raises:
        ArgumentTypeError: `cache` is none of these.
        UsageError: It would leave no block to skip.
        UnsupportedError: The model's plan names no blocks, or it is compiled as a whole, or has a cache of diffusers'.

    Example:
        >>> wrapper.enable_cache(pipe, wrapper.FirstBlockCache(threshold=0.08))
    """
    if not isinstance(cache, Cache):
        raise ArgumentTypeError(
            f"`cache` must be a wrapper.FirstBlockCache(), DBCache(), BlockPrune() or TaylorSeer(), not {cache!r:.80}."
        )
    return add_feature(pipe, _Caching(cache))


def disable_cache(pipe: Pipeline) -> Pipeline:
    """Compute every block again.

    Args:
        pipe: Any pipeline.

    Returns:
        `pipe`.

    Example:
        >>> wrapper.disable_cache(pipe)
    """
    return remove_feature(pipe, _Caching)


def cache_summary(pipe: DiffusionPipeline) -> list[BranchSummary]:
    """What the cache skipped in the last call.

    Args:
        pipe: A pipeline with a step cache.

    Returns:
        A summary for each guidance branch, the conditional one first.

    Raises:
        UsageError: It has no step cache.

    Example:
        >>> wrapper.cache_summary(pipe)[0].skipped_steps
        (5, 6, 8)
    """
    caching = feature_of(pipe, _Caching)
    if caching is None:
        raise UsageError("This pipeline has no step cache. Call wrapper.enable_cache(pipe, cache) first.")
    summaries = []
    for branch in sorted({branch for branch, _ in caching.record}):
        steps = {step: counts for (other, step), counts in sorted(caching.record.items()) if other == branch}
        blocks, skipped = map(sum, zip(*steps.values(), strict=True))
        summaries.append(BranchSummary(len(steps), tuple(step for step in steps if steps[step][1]), blocks, skipped))
    return summaries
