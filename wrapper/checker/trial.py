"""One forward of a model, whole and divided, and the search for the first module in which the two part."""

import copy
import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..compat import tree_leaves, tree_map_only
from ..costs import Exchange
from ..degrees import Degrees
from ..distributed.layout import Layout
from ..distributed.mesh import Mesh
from ..plans.language import Arguments, Plan
from ..plans.paths import unbind
from ..runtime.binding import Binding
from ..runtime.forward import Forward
from ..runtime.guidance.base import Assignment
from .threads import on_threads

TOLERANCE = 1e-4  # in fp32. A mask that is left out moves a result by some thousandths.
_DEEPEST_MODULE = 3  # A block's children, such as "blocks.0.attn". Deeper outputs would take too much memory.
_MOST_SEGMENTS = 3

Place = tuple[str, int]  # a module's path, and how often it has run before
Watcher = Callable[[Place, list[Tensor]], None]


@dataclass
class Trial:
    model: nn.Module
    plan: Plan
    arguments: Arguments
    positional: int  # how many of the arguments are passed by position

    @torch.no_grad()
    def whole(self, watcher: Watcher | None = None) -> list[Tensor]:
        args, kwargs = unbind(self._fresh_arguments(), self.positional)
        with _watching(self.model, watcher):
            return _tensors(self.model(*args, **kwargs))

    def divided(
        self, degrees: Degrees, exchange: Exchange, watcher: Callable[[Layout, Place, list[Tensor]], None] | None = None
    ) -> list[list[Tensor]]:
        """Each rank's output. Hooks go on a model's instance, so each rank has a copy that shares the weights."""
        weights = {id(tensor): tensor for tensor in (*self.model.parameters(), *self.model.buffers())}
        models = [copy.deepcopy(self.model, dict(weights)) for _ in range(degrees.ranks)]
        bindings = [Binding(model, self.plan) for model in models]

        def run(mesh: Mesh) -> list[Tensor]:
            model, binding = models[mesh.replica_grid.ranks.rank], bindings[mesh.replica_grid.ranks.rank]
            assignment = Assignment(mesh.replica_grid)
            forward = Forward(model, self._fresh_arguments(), self.positional, mesh, assignment, binding)
            with ExitStack() as hooks:
                forward.attach(hooks)
                hooks.enter_context(_watching(model, watcher and partial(watcher, forward.layout)))
                args, kwargs = unbind(forward.arguments, self.positional)
                return _tensors(forward.gather(model(*args, **kwargs)))

        return on_threads(degrees, exchange, run)

    def first_difference(self, degrees: Degrees, exchange: Exchange) -> tuple[str, float] | None:
        """The first module to return, on any rank, something other than its part of the whole model's value."""
        expected: dict[Place, list[Tensor]] = {}
        distances: dict[Place, float] = {}

        def compare(layout: Layout, place: Place, outputs: list[Tensor]) -> None:
            for output, whole in zip(outputs, expected.get(place, ()), strict=False):
                nearest = min((distance([output], [part]) for part in _parts_like(output, whole, layout)), default=0)
                distances[place] = max(nearest, distances.get(place, 0))

        self.whole(lambda place, outputs: expected.update({place: [item.to("cpu", copy=True) for item in outputs]}))
        self.divided(degrees, exchange, compare)
        return next(((place[0], distances[place]) for place in expected if distances.get(place, 0) > TOLERANCE), None)

    def _fresh_arguments(self) -> Arguments:
        return tree_map_only(Tensor, torch.clone, self.arguments)


def distance(actual: list[Tensor], expected: list[Tensor]) -> float:
    """Relative L2. Infinite for NaN, and for a different shape."""
    if [item.shape for item in actual] != [item.shape for item in expected]:
        return torch.inf
    ours, theirs = (torch.cat([item.flatten().cpu().double() for item in items]) for items in (actual, expected))
    return float(((ours - theirs).norm() / theirs.norm().clamp_min(1e-30)).nan_to_num(torch.inf, torch.inf))


def _tensors(value: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor) and leaf.is_floating_point()]


def _parts_like(output: Tensor, whole: Tensor, layout: Layout) -> Iterator[Tensor]:
    """What this rank would have of `whole`, for each order of segments that gives the shape of `output`."""
    axes = [axis for axis in range(whole.ndim) if output.ndim == whole.ndim and output.shape[axis] != whole.shape[axis]]
    if output.shape == whole.shape:
        yield whole
    if len(axes) != 1:
        return
    for count in range(1, _MOST_SEGMENTS + 1):
        for names in itertools.permutations(layout.segments, count):
            tokens, held = layout.shard(names)
            if (tokens.length, held) == (whole.shape[axes[0]], output.shape[axes[0]]):
                yield tokens.take_held(whole, axes[0], layout.grid.ranks.rank)


@contextmanager
def _watching(model: nn.Module, watcher: Watcher | None) -> Iterator[None]:
    runs: Counter[str] = Counter()

    def note(watcher: Watcher, path: str, module: nn.Module, args: object, output: Any) -> None:
        watcher((path, runs[path]), _tensors(output))
        runs[path] += 1

    with ExitStack() as hooks:
        for path, module in model.named_modules():
            if watcher is not None and path and (path.count(".") < _DEEPEST_MODULE or hasattr(module, "processor")):
                hooks.enter_context(module.register_forward_hook(partial(note, watcher, path)))
        yield
