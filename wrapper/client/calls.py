"""The tasks that a `Pool` gives its ranks. The caller only names these, so the heavy imports are within them."""

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from ..costs import Hardware
from ..degrees import Degrees, Workload
from ..screen import say
from .choices import Choices
from .records import Origin, add_records

if TYPE_CHECKING:
    from ..memory.quantising import Quantisation
    from ..pool.worker import Worker
    from ..runtime.watching import Step


class GeneratorState(NamedTuple):
    """A generator that names no card, since each rank has another."""

    kind: str
    state: Tensor


class Preview(NamedTuple):
    output: Any  # like the pipeline's


class Call:
    """One call of the pipeline. It returns the result, and the states that the call's generators end in."""

    def __init__(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], choices: Choices, origin: Origin, previews: int
    ) -> None:
        self.choices, self.origin, self.previews = choices, origin, previews
        # Where no generator is given, torch.manual_seed in the caller still decides, and replicas still differ.
        self.seed = int(torch.randint(2**62, (), device="cpu"))
        generators = generators_in(args, kwargs)
        self.own_seed = _seed_of(generators[0]) if len(generators) == 1 else None
        self.states = [GeneratorState(item.device.type, item.get_state()) for item in generators]
        self.arguments = tree_map_only(torch.Generator, lambda item: _Place(generators.index(item)), (args, kwargs))

    def __call__(self, worker: "Worker") -> tuple[Any, list[Tensor]]:
        from ..engine.previews import is_due, preview
        from ..engine.variants import defaults_of
        from ..memory.placement import moves_weights
        from ..runtime.watching import watching_steps

        def show(step: "Step") -> None:
            if is_due(step, self.previews) and not moves_weights(pipe):
                worker.tell(Preview(preview(pipe, named, step, "strength" in defaults)))

        device = worker.world.device
        generators = [
            torch.Generator(kind if kind == "cpu" else device).set_state(state) for kind, state in self.states
        ]
        arguments = tree_map_only(Tensor, lambda tensor: tensor.to(device), self.arguments)
        args, kwargs = tree_map_only(_Place, lambda place: generators[place.index], arguments)
        with worker.subject.for_call(self.choices, kwargs) as pipe, watching_steps(worker.after_step, show):
            defaults = defaults_of(type(pipe).__call__)
            named = dict(zip(defaults, args, strict=False)) | kwargs
            torch.manual_seed(self.seed)
            with worker.subject.remembering_text(pipe, self.choices, named):
                output = pipe(*args, **kwargs)
        add_records(output, self.origin, self.choices, named, defaults, self.own_seed)
        return output, [generator.get_state() for generator in generators]


def _seed_of(generator: torch.Generator) -> int | None:
    """If that is all that the command would need to draw the same noise."""
    seed = generator.initial_seed()
    is_fresh = generator.device.type == "cpu" and generator.get_state().equal(
        torch.Generator().manual_seed(seed).get_state()
    )
    return seed if is_fresh else None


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
    from ..distributed.world import devices_in_words
    from ..families import parallelize
    from ..memory.fitting import fit, limits_with
    from ..memory.loading import load_pipeline
    from ..memory.placement import placing_of
    from ..memory.stock import hide_progress_bars
    from ..memory.vae import divide_vae_in_calls
    from ..runtime.adapter import check_is_pipeline, denoisers_of, models_of
    from .served import Served

    say(f"Loading {'the pipeline' if callable(source) else source} on {devices_in_words()}", sys.stderr)
    hide_progress_bars(keep_downloads=worker.world.rank == 0)
    if callable(source):
        check_is_pipeline(pipe := source())
    else:
        limit = int(memory_limit) if memory_limit else "auto"
        pipe = load_pipeline(source, dtype=dtype, revision=revision, memory_limit=limit, quantize=quantize)
    hide_progress_bars(pipe)
    mesh = current_mesh()
    worker.subject = Served(pipe, is_stock=not callable(source))
    if mesh.size > 1:
        divide_vae_in_calls(parallelize(pipe), where_it_pays=True)
    if not denoisers_of(pipe):
        pipe.to(worker.world.device)
    elif placing_of(pipe) is None:
        fit(pipe, limits_with(models_of(pipe).values(), memory_limit, mesh), mesh)


def apply(function: Callable[[Any], object], seed: int, worker: "Worker") -> object:
    from ..wrapping.repeating import only_once

    torch.manual_seed(seed)  # So that it draws the same on each rank, and again after a restart.
    with only_once():
        result = function(pipe := worker.subject.plain())
    # Many functions return the pipeline or the model that they have changed, which would bring all of its weights.
    return None if result is pipe or isinstance(result, torch.nn.Module) else result
