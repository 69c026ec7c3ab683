"""Where a diffusers pipeline keeps its models, and how it says that it is guided."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import is_dataclass
from enum import Enum
from typing import Any

import torch
from diffusers import DiffusionPipeline, ModelMixin, ModularPipeline
from diffusers.guiders.guider_utils import BaseGuidance
from diffusers.modular_pipelines import PipelineState
from PIL.Image import Image
from torch import Tensor, nn

from ..compat import INTERRUPT, is_compiled_in_place, looping_blocks, uncompiled
from ..errors import UnsupportedError
from .hooks import Call
from .state import variables_of

DENOISERS = ("transformer", "transformer_2", "transformer_ref", "unconditional_transformer", "unet")
GUIDERS = ("guider", "guider_2", "ocr_guider", "audio_guider")
STEPPING_MODELS = (*DENOISERS, "controlnet")
_CALLBACKS = ("callback_on_step_end", "callback")
_CALLBACK_OPTIONS = ("callback_on_step_end_tensor_inputs", "callback_steps")
_NOT_OF_THE_LOOP = (INTERRUPT, "_current_timestep")


def check_is_pipeline(pipe: object) -> None:
    if not isinstance(pipe, DiffusionPipeline | ModularPipeline):
        raise UnsupportedError(
            f"{type(pipe).__name__} is not a DiffusionPipeline or a ModularPipeline. "
            "For a model with no pipeline, use wrapper.parallelize_model."
        )


def denoisers_of(pipe: DiffusionPipeline) -> list[ModelMixin]:
    return [uncompiled(model) for name in DENOISERS if (model := getattr(pipe, name, None)) is not None]


def required_denoisers(pipe: DiffusionPipeline) -> list[ModelMixin]:
    check_is_pipeline(pipe)
    if not denoisers_of(pipe):
        raise UnsupportedError(
            f"{type(pipe).__name__} has no transformer to divide. Wrap the pipeline that denoises, once it is loaded."
        )
    return denoisers_of(pipe)


def controlnets_of(pipe: DiffusionPipeline) -> list[ModelMixin]:
    controlnet = getattr(pipe, "controlnet", None)
    if controlnet is None:
        return []
    return [uncompiled(model) for model in getattr(controlnet, "nets", [controlnet])]


def stepping_models_of(pipe: DiffusionPipeline) -> list[ModelMixin]:
    """The models that run in each step."""
    return denoisers_of(pipe) + controlnets_of(pipe)


def models_of(pipe: DiffusionPipeline) -> dict[str, nn.Module]:
    return {name: model for name, model in vars(pipe).items() if isinstance(model, nn.Module)}


def is_text_encoder(name: str) -> bool:
    return name.startswith("text_encoder")


def loops_of(stock: type) -> list[type]:
    """The pipeline's class and each base whose `__call__` it may reach through `super()`."""
    owners = [
        base
        for base in stock.__mro__
        if "__call__" in vars(base) and issubclass(base, DiffusionPipeline | ModularPipeline)
    ]
    return [stock, *owners[1:]]


def guiders_of(pipe: DiffusionPipeline) -> dict[str, BaseGuidance]:
    return {name: guider for name in GUIDERS if isinstance(guider := vars(pipe).get(name), BaseGuidance)}


def has_guider_loop(pipe: DiffusionPipeline) -> bool:
    """Whether guidance is a guider's business. In a modular pipeline with none, we cannot know the branches."""
    return isinstance(pipe, ModularPipeline) or bool(guiders_of(pipe))


def homes_of_loop(pipe: DiffusionPipeline, loop: type) -> list[str]:
    """The modules in which the code of the denoising loop is written."""
    if not isinstance(pipe, ModularPipeline):
        return [loop.__call__.__module__]
    return sorted({type(block).__call__.__module__ for block in looping_blocks(pipe)} or {loop.__call__.__module__})


def named_arguments(call: inspect.BoundArguments) -> dict[str, Any]:
    """A call's arguments, with those of `**kwargs` among the others."""
    named: dict[str, Any] = {}
    for name, value in call.arguments.items():
        named |= value if call.signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD else {name: value}
    if isinstance(state := named.get("state"), PipelineState):  # What earlier blocks have left for these.
        named["state"] = state.values
    return named


def decisive_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """With a user's own objects, such as a holder of regional masks, as their public attributes."""
    return {name: _as_data(value) for name, value in arguments.items() if name not in (*_CALLBACKS, *_CALLBACK_OPTIONS)}


def _as_data(value: Any, depth: int = 8) -> Any:
    """`depth` ends a walk through objects that refer to each other."""
    if not depth or callable(value):
        return None
    if isinstance(value, Mapping):
        return {name: _as_data(item, depth - 1) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_data(item, depth - 1) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(str(item) for item in value if isinstance(item, str | int | float))
    if isinstance(value, bytes | range | slice | Enum | torch.dtype):
        return repr(value)
    if isinstance(value, Tensor | Image | torch.Generator | str) or not hasattr(value, "__dict__"):
        return value
    if type(value).__module__.startswith("diffusers.") and not is_dataclass(value):
        return None  # Its caches of keys and values hold shards.
    public = {name: item for name, item in vars(value).items() if not name.startswith("_")}
    return {"class": type(value).__name__, **_as_data(public, max(1, depth - 2))}


def has_callback(arguments: Mapping[str, Any]) -> bool:
    return any(arguments.get(name) is not None for name in _CALLBACKS)


def replace_callbacks(call: inspect.BoundArguments, stand_in: Callable[[Call], Call]) -> None:
    parameters = call.signature.parameters.values()
    extra = [call.arguments[item.name] for item in parameters if item.kind is item.VAR_KEYWORD]
    for arguments in (call.arguments, *extra):
        arguments.update({name: stand_in(arguments[name]) for name in _CALLBACKS if arguments.get(name) is not None})


def loop_settings(pipe: DiffusionPipeline) -> dict[str, object]:
    """What a loop reads from its pipeline in each step, such as the guidance scale. Users' own notes are left out."""
    variables = variables_of(pipe).items()
    return {
        name: value
        for name, value in variables
        if name not in _NOT_OF_THE_LOOP and name[0] == "_" and hasattr(type(pipe), name[1:])
    }


def step_count(pipe: DiffusionPipeline) -> int:
    """Of the call that is running. Image-to-image leaves out the scheduler's first steps."""
    scheduler = vars(pipe)["scheduler"]
    return len(scheduler.timesteps) - (getattr(scheduler, "begin_index", None) or 0)


def is_guided(pipe: DiffusionPipeline, arguments: Mapping[str, Any]) -> bool:
    """Predict, by diffusers' conventions, whether the present step is guided. Being wrong costs only time."""
    if isinstance(pipe, ModularPipeline):
        return False
    if hasattr(pipe, "do_classifier_free_guidance"):
        return bool(pipe.do_classifier_free_guidance)
    if "true_cfg_scale" not in arguments:
        return "negative_prompt" in arguments and (arguments.get("guidance_scale") or 0) > 1
    negatives = (arguments.get(name) for name in ("negative_prompt", "negative_prompt_embeds"))
    return any(negative is not None for negative in negatives) and arguments["true_cfg_scale"] > 1


def refuse_whole_compilation(pipe: DiffusionPipeline, model: nn.Module, reason: str) -> None:
    is_replaced = any(item is not model and uncompiled(item) is model for item in models_of(pipe).values())
    if is_replaced or is_compiled_in_place(model):
        raise UnsupportedError(
            f"{type(model).__name__} is compiled as a whole, but {reason} between its blocks. "
            "Use its compile_repeated_blocks() instead."
        )
