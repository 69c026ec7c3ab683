"""Where a diffusers pipeline keeps its models, and how it says that it is guided."""

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

from diffusers import ClassifierFreeGuidance, DiffusionPipeline, ModelMixin, ModularPipeline
from diffusers.guiders.guider_utils import BaseGuidance
from diffusers.modular_pipelines import PipelineState
from torch import nn

from ..compat import guider_switches, is_compiled_in_place, looping_blocks, uncompiled
from ..errors import UnsupportedError
from .hooks import Call

DENOISERS = ("transformer", "transformer_2", "transformer_ref", "unconditional_transformer", "unet")
GUIDERS = ("guider", "guider_2", "ocr_guider", "audio_guider")
STEPPING_MODELS = (*DENOISERS, "controlnet")
CALLBACKS = ("callback_on_step_end", "callback")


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


def has_the_same_branches_in_each_step(guider: BaseGuidance) -> bool:
    return type(guider) is ClassifierFreeGuidance and guider_switches(guider)[1:] == (0, 1)


def unknown_part_of_loop(pipe: DiffusionPipeline, loop: type, known: Collection[str]) -> str:
    """The name of denoising code that is in none of the `known` packages, modules and classes, if there is any."""
    blocks = looping_blocks(pipe) if isinstance(pipe, ModularPipeline) else []
    for call in [type(block).__call__ for block in blocks] or [loop.__call__]:
        module = call.__module__
        name = f"{module}.{call.__qualname__.partition('.')[0]}"
        # A block that asks no guider for branches sees only whole values, so it may stand beside a known one.
        is_beside = blocks and not _runs_branches(call) and any(each.startswith(f"{module}.") for each in known)
        if not is_beside and {name, module, module.rpartition(".")[0]}.isdisjoint(known):
            return name
    return ""


def _runs_branches(call: Call) -> bool:
    return any(name.startswith("prepare_inputs") for name in inspect.unwrap(call).__code__.co_names)


def named_arguments(call: inspect.BoundArguments) -> dict[str, Any]:
    """A call's arguments, with those of `**kwargs` among the others."""
    named: dict[str, Any] = {}
    for name, value in call.arguments.items():
        named |= value if call.signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD else {name: value}
    if isinstance(state := named.get("state"), PipelineState):  # What earlier blocks have left for these.
        named["state"] = state.values
    return named


def has_callback(arguments: Mapping[str, Any]) -> bool:
    return any(arguments.get(name) is not None for name in CALLBACKS)


def replace_callbacks(call: inspect.BoundArguments, stand_in: Callable[[Call], Call]) -> None:
    parameters = call.signature.parameters.values()
    extra = [call.arguments[item.name] for item in parameters if item.kind is item.VAR_KEYWORD]
    for arguments in (call.arguments, *extra):
        arguments.update({name: stand_in(arguments[name]) for name in CALLBACKS if arguments.get(name) is not None})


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


def is_compiled_whole(pipe: DiffusionPipeline, model: nn.Module) -> bool:
    is_replaced = any(item is not model and uncompiled(item) is model for item in models_of(pipe).values())
    return is_replaced or is_compiled_in_place(model)


def refuse_whole_compilation(pipe: DiffusionPipeline, model: nn.Module, reason: str) -> None:
    if is_compiled_whole(pipe, model):
        raise UnsupportedError(
            f"{type(model).__name__} is compiled as a whole, but {reason} between its blocks. "
            "Use its compile_repeated_blocks() instead."
        )
