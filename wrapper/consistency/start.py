"""Comparing all that a call starts from: its arguments, its settings and its models."""

from collections.abc import Iterable
from typing import NamedTuple

from diffusers import DiffusionPipeline
from diffusers.guiders.guider_utils import BaseGuidance
from torch import nn

from ..compat import guider_switches, is_learning_to_prefetch, uncompiled
from ..distributed.agreement import check_agreement
from ..distributed.mesh import Mesh
from ..plans.language import Arguments
from ..runtime import adapter
from ..runtime.events import Listener
from ..runtime.features import setup_of
from ..runtime.planned_forward import PlannedForward
from .arguments import decisive_arguments
from .models import ModelState
from .settings import ambient_settings, settings_in

_REMEDY = (
    "Make the same changes and calls, in the same order, on every rank of a replica. "
    "For different prompts at once, use data_parallel_degree."
)
_DIRECT_CALL_REMEDY = (
    "Give the model the same weights and inputs on every rank of a replica. Seed the generator alike, "
    "or wrap the pipeline that calls it, which shares one random state."
)
_CALLBACK_REMEDY = "The step callback has changed it, and must do the same on every rank of a replica."


class OnAnyRank(NamedTuple):
    """What a rank may have that others do not, and all must allow for."""

    has_callback: bool
    learning: set[nn.Module]  # the models whose offloading must still see a whole forward


def compare_pipeline_call(pipe: DiffusionPipeline, arguments: Arguments, mesh: Mesh) -> OnAnyRank:
    models, scheduler = adapter.stepping_models_of(pipe), vars(pipe).get("scheduler")
    values = {
        **decisive_arguments(arguments),
        "pipeline": type(pipe).__name__,
        "features": sorted(map(str, setup_of(pipe).features.values())),
        "exchange": mesh.replica_grid.exchange,
        "shares": mesh.replica_grid.shares.weights,
        "torch's settings": ambient_settings(),
        "scheduler": {"class": type(scheduler).__name__, **settings_in(getattr(scheduler, "config", {}))},
        **{name: _guider_settings(guider) for name, guider in adapter.guiders_of(pipe).items()},
        "models": [type(model).__name__ for model in models],
        **_model_states(pipe),
    }
    own = adapter.has_callback(arguments), [is_learning_to_prefetch(model) for model in models]
    callbacks, learning = zip(*check_agreement(values, mesh, _REMEDY, own), strict=True)
    _note_agreement(models)
    return OnAnyRank(any(callbacks), {model for model, *ranks in zip(models, *learning, strict=True) if any(ranks)})


def compare_direct_call(model: nn.Module, arguments: Arguments, mesh: Mesh) -> None:
    values = {
        "model": type(model).__name__,
        "exchange": mesh.replica_grid.exchange,
        "shares": mesh.replica_grid.shares.weights,
        "torch's settings": ambient_settings(),
        "its state": ModelState(model),
    }
    check_agreement(values | arguments, mesh, _DIRECT_CALL_REMEDY)
    _note_agreement([model])


class ModelsCheck(Listener):
    """For a call with a callback, which may change any weight."""

    def __init__(self, pipe: DiffusionPipeline) -> None:
        self._pipe = pipe

    def end_call(self, mesh: Mesh) -> None:
        check_agreement(_model_states(self._pipe), mesh, _CALLBACK_REMEDY)


def _guider_settings(guider: BaseGuidance) -> dict[str, object]:
    return {"class": type(guider).__name__, "enabled, start and stop": guider_switches(guider), **settings_in(guider)}


def _model_states(pipe: DiffusionPipeline) -> dict[str, ModelState]:
    """Of the models whose forwards join the ranks' tokens. What the others make is compared in the first step."""
    models = adapter.models_of(pipe).items()
    return {name: ModelState(uncompiled(model)) for name, model in models if name in adapter.STEPPING_MODELS}


def _note_agreement(models: Iterable[nn.Module]) -> None:
    for planned in map(PlannedForward.of, models):
        if planned is not None and planned.weights is not None:
            planned.weights.note_agreement()
