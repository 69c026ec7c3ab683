"""Finding a pipeline's models."""

from typing import Any

from diffusers import DiffusionPipeline
from torch import nn

from wrapper.patching.patches import uncompiled

DENOISERS = ("transformer", "transformer_2", "unet")


def check_is_pipeline(pipe: Any) -> None:
    if not isinstance(pipe, DiffusionPipeline):
        raise ValueError(
            f"{type(pipe).__name__} is not a DiffusionPipeline. Pass the model's standard pipeline: "
            "modular pipelines run guidance and denoising in their own way, and are not supported."
        )


def denoisers_of(pipe: Any) -> list[Any]:
    return [uncompiled(model) for name in DENOISERS if (model := getattr(pipe, name, None)) is not None]


def required_denoisers(pipe: Any) -> list[nn.Module]:
    check_is_pipeline(pipe)
    if not denoisers_of(pipe):
        raise ValueError(f"{type(pipe).__name__} has no transformer to divide. Wrap the pipeline that denoises.")
    return denoisers_of(pipe)


def controlnets_of(pipe: Any) -> list[Any]:
    controlnet = getattr(pipe, "controlnet", None)
    return [] if controlnet is None else [uncompiled(model) for model in getattr(controlnet, "nets", [controlnet])]


def models_of(pipe: Any) -> dict[str, nn.Module]:
    return {name: model for name, model in vars(pipe).items() if isinstance(model, nn.Module)}


def refuse_whole_compilation(pipe: Any, model: nn.Module, reason: str) -> None:
    is_replaced = any(item is not model and uncompiled(item) is model for item in models_of(pipe).values())
    if is_replaced or model._compiled_call_impl is not None:
        raise ValueError(
            f"{type(model).__name__} is compiled as a whole, but {reason} between its blocks. "
            "Use its compile_repeated_blocks() instead."
        )
