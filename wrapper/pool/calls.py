"""The tasks that a `Pool` gives its ranks. The caller only names these, so the heavy imports are within them."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

if TYPE_CHECKING:
    from .worker import Worker


class GeneratorState(NamedTuple):
    """A generator that names no card, since each rank has another."""

    kind: str
    state: Tensor


class Call:
    """One call of the pipeline. It returns the result, and the states that the call's generators end in."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        # Where no generator is given, torch.manual_seed in the caller still decides, and replicas still differ.
        self.seed = int(torch.randint(2**62, (), device="cpu"))
        generators = generators_in(args, kwargs)
        self.states = [GeneratorState(item.device.type, item.get_state()) for item in generators]
        self.arguments = tree_map_only(torch.Generator, lambda item: _Place(generators.index(item)), (args, kwargs))

    def __call__(self, worker: "Worker") -> tuple[Any, list[Tensor]]:
        from ..runtime.watching import watching_steps
        from ..wrapping.pipeline import take_over_calls

        device, pipe = worker.world.device, worker.subject
        generators = [
            torch.Generator(device if kind == "cuda" else kind).set_state(state) for kind, state in self.states
        ]
        arguments = tree_map_only(Tensor, lambda tensor: tensor.to(device), self.arguments)
        args, kwargs = tree_map_only(_Place, lambda place: generators[place.index], arguments)
        torch.manual_seed(self.seed)
        take_over_calls(pipe)  # On one rank nothing else has, and `apply` may have restored it.
        with watching_steps(worker.after_step):
            return pipe(*args, **kwargs), [generator.get_state() for generator in generators]


class _Place:
    def __init__(self, index: int) -> None:
        self.index = index


def generators_in(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Generator]:
    return list(dict.fromkeys(leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Generator)))


def load(source: str | Callable[[], Any], revision: str | None, dtype: torch.dtype, worker: "Worker") -> None:
    from ..compat import is_offloaded
    from ..distributed.mesh import current_mesh
    from ..families import parallelize
    from ..memory.loading import hide_progress_bars, load_stock_pipeline
    from ..runtime.adapter import check_is_pipeline, models_of

    hide_progress_bars(keep_loading=worker.world.rank == 0)
    pipe = source() if callable(source) else load_stock_pipeline(source, dtype, revision=revision)
    check_is_pipeline(pipe)
    if not any(map(is_offloaded, models_of(pipe).values())):
        pipe.to(worker.world.device)
    hide_progress_bars(pipe)
    worker.subject = parallelize(pipe) if current_mesh().size > 1 else pipe


def apply(function: Callable[[Any], object], seed: int, worker: "Worker") -> object:
    torch.manual_seed(seed)  # So that it draws the same on each rank, and again after a restart.
    result = function(worker.subject)
    # Many functions return the pipeline or the model that they have changed, which would bring all of its weights.
    return None if result is worker.subject or isinstance(result, torch.nn.Module) else result
