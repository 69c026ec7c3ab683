"""The tasks that a `Pool` gives its ranks. The caller only names these, so the heavy imports are within them."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from ..costs import Hardware
from ..degrees import Degrees, Workload

if TYPE_CHECKING:
    from ..memory.quantising import Quantisation
    from ..pool.worker import Worker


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


def choose_layout(model: Any, flags: dict[str, Any], hardware: Hardware, worker: "Worker") -> tuple[Workload, Degrees]:
    """As the command would, for one call with the pipeline's defaults."""
    from ..engine.config import EngineConfig
    from ..engine.layouts import Layouts
    from ..engine.pipeline_spec import PipelineSpec

    spec = PipelineSpec(EngineConfig(model, **flags))
    layouts = Layouts(spec, spec.defaults(()), prompts=1)
    return layouts.workload, layouts.best(hardware)


def load(
    source: str | Callable[[], Any],
    revision: str | None,
    dtype: torch.dtype,
    memory_limit: float | None,
    quantize: "Quantisation | None",
    worker: "Worker",
) -> None:
    from ..distributed.mesh import current_mesh
    from ..families import parallelize
    from ..memory.fitting import fit, limits_with
    from ..memory.loading import load_pipeline
    from ..memory.placement import placing_of
    from ..memory.stock import hide_progress_bars
    from ..memory.vae import divide_vae_in_calls
    from ..runtime.adapter import check_is_pipeline, denoisers_of, models_of

    hide_progress_bars(keep_downloads=worker.world.rank == 0)
    if callable(source):
        check_is_pipeline(pipe := source())
    else:
        limit = int(memory_limit) if memory_limit else "auto"
        pipe = load_pipeline(source, dtype=dtype, revision=revision, memory_limit=limit, quantize=quantize)
    hide_progress_bars(pipe)
    mesh = current_mesh()
    worker.subject = parallelize(pipe) if mesh.size > 1 else pipe
    if mesh.size > 1:
        divide_vae_in_calls(pipe, where_it_pays=True)
    if not denoisers_of(pipe):
        pipe.to(worker.world.device)
    elif placing_of(pipe) is None:
        fit(pipe, limits_with(models_of(pipe).values(), memory_limit, mesh), mesh)


def apply(function: Callable[[Any], object], seed: int, worker: "Worker") -> object:
    from ..wrapping.repeating import only_once

    torch.manual_seed(seed)  # So that it draws the same on each rank, and again after a restart.
    with only_once():
        result = function(worker.subject)
    # Many functions return the pipeline or the model that they have changed, which would bring all of its weights.
    return None if result is worker.subject or isinstance(result, torch.nn.Module) else result
