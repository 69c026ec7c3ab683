"""What a model's configuration and the options say of a run, before any weight is read."""

import inspect
import os
from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import diffusers
import torch
import transformers
from diffusers import DiffusionPipeline
from diffusers.models.attention_processor import Attention
from torch import nn

import wrapper.families  # noqa: F401 (registers the plans)

from ..degrees import Degrees, Workload
from ..errors import UsageError
from ..plans.language import LOCAL
from ..plans.paths import find
from ..runtime.adapter import DENOISERS, denoisers_of, is_guided
from ..runtime.division import plan_of
from .prompts import Prompt

_CALL_FLAGS = (
    "height", "width", "num_frames", "num_inference_steps", "max_sequence_length", "guidance_scale",
    "guidance_scale_2", "true_cfg_scale",
)  # fmt: skip
_VARIANTS = ("", "Img2Img", "ImageToVideo", "VideoToVideo", "Inpaint")
_FRAMES_PER_LATENT = ("vae_scale_factor_temporal", "vae_temporal_scale_factor", "vae_temporal_compression_ratio")


@dataclass(frozen=True)
class Outline:
    pipe: DiffusionPipeline  # with its denoisers and VAE on the meta device, and no other model
    arguments: dict[str, Any]  # of each call, but for the prompt and the input files
    workload: Workload

    @staticmethod
    def of(options: Namespace, prompts: list[Prompt]) -> "Outline":
        index = diffusers.DiffusionPipeline.load_config(options.model)
        pipeline_class = _pipeline_class(options, index["_class_name"])
        arguments = _call_arguments(options, pipeline_class)
        negative = next((row.negative_prompt for row in prompts if row.negative_prompt is not None), None)
        given = {**options.inputs, **arguments} | ({} if negative is None else {"negative_prompt": negative})
        defaults = _defaults(pipeline_class.__call__)
        if unknown := sorted(given.keys() - defaults.keys()):
            raise UsageError(
                f"{pipeline_class.__name__} takes no `{unknown[0]}`. Leave it out, or give another --pipeline."
            )

        pipe, call = _empty_pipeline(pipeline_class, options.model, index), defaults | given
        if not denoisers_of(pipe):
            raise UsageError(f"{pipeline_class.__name__} has no transformer or UNet to divide.")
        plan = plan_of(denoisers_of(pipe)[0])
        pipe._guidance_scale = call.get("guidance_scale")
        guided = plan.guidance is not None and is_guided(pipe, call)
        # Bands of a UNet trade no heads.
        heads = 1 if plan.layers else head_count(self_attention(denoisers_of(pipe)[0])[0])
        return Outline(pipe, arguments, Workload(heads, _tokens(pipe, call), guided, len(prompts)))

    def degrees(self, options: Namespace, ranks: int | None = None) -> Degrees:
        degrees = options.degrees or self.workload.layouts(ranks or int(os.environ["WORLD_SIZE"]))[0]
        replica = degrees.ranks // degrees.data_parallel_degree
        if options.fully_shard_degree not in (None, 1, replica):
            raise UsageError(f"Weights are sharded over a replica, so --fully_shard_degree must be {replica}.")
        return degrees


def self_attention(model: nn.Module) -> list[Attention]:
    """The attention layers that communicate."""
    paths = [path for path, rule in plan_of(model).attention.items() if rule is not LOCAL]
    layers = [layer for path in paths for layer in find(model, path)]
    return [layer for layer in layers if not getattr(layer, "is_cross_attention", False)]


def head_count(layer: Attention) -> int:
    return layer.heads if hasattr(layer, "heads") else layer.num_heads


def _defaults(function: Callable[..., object]) -> dict[str, Any]:
    parameters = list(inspect.signature(function).parameters.values())[1:]
    named = [item for item in parameters if item.kind is not item.VAR_KEYWORD]
    return {item.name: None if item.default is item.empty else item.default for item in named}


def _pipeline_class(options: Namespace, saved_name: str) -> type[DiffusionPipeline]:
    """The first of the saved class and its variants that takes all the inputs."""
    stem = saved_name.removesuffix("Pipeline") + ("ControlNet" if options.controlnet else "")
    names = [options.pipeline] if options.pipeline else [f"{stem}{variant}Pipeline" for variant in _VARIANTS]
    classes = [getattr(diffusers, name) for name in names if hasattr(diffusers, name)]
    if not classes:
        raise UsageError(f"diffusers {diffusers.__version__} has no {names[0]}. Name its pipeline with --pipeline.")
    return next((each for each in classes if options.inputs.keys() <= _defaults(each.__call__).keys()), classes[0])


def _call_arguments(options: Namespace, pipeline_class: type[DiffusionPipeline]) -> dict[str, Any]:
    arguments = {name: getattr(options, name) for name in _CALL_FLAGS if getattr(options, name) is not None}
    defaults = _defaults(pipeline_class.__call__)
    # As in xDiT: where a pipeline has only true guidance, --guidance_scale means that.
    if "guidance_scale" in arguments and "true_cfg_scale" in defaults and defaults.get("guidance_scale") is None:
        arguments.setdefault("true_cfg_scale", arguments.pop("guidance_scale"))
    if options.resize_input_images and "height" not in defaults:  # The inputs carry the size.
        del arguments["height"], arguments["width"]
    return arguments | (options.pipeline_arguments or {})


def _empty_pipeline(pipeline_class: type[DiffusionPipeline], model: str, index: dict[str, Any]) -> DiffusionPipeline:
    parts = _defaults(pipeline_class.__init__)
    parts |= {name: index[name] for name in parts.keys() & index.keys() if not isinstance(index[name], list)}
    for name in {*DENOISERS, "vae"} & parts.keys():
        if class_name := index.get(name, [None, None])[1]:
            model_class = getattr(diffusers, class_name)
            with torch.device("meta"):
                parts[name] = model_class.from_config(model_class.load_config(model, subfolder=name))
    if "processor" in parts and index.get("processor", [None])[0]:  # It has no weights, and pipelines may try it out.
        parts["processor"] = transformers.AutoProcessor.from_pretrained(model, subfolder="processor")
    return pipeline_class(**parts)


def _tokens(pipe: DiffusionPipeline, call: dict[str, Any]) -> int:
    """Those of the image or video that is made. The text's and the inputs' are not known yet."""
    height, width = (call.get(side) or 1024 for side in ("height", "width"))
    if not hasattr(pipe, "video_processor"):
        side = pipe.image_processor.config.vae_scale_factor
        return max(1, height // side) * max(1, width // side)
    patch = int(torch.tensor(denoisers_of(pipe)[0].config.patch_size).max())
    side = pipe.video_processor.config.vae_scale_factor * patch
    stride = next((getattr(pipe, name) for name in _FRAMES_PER_LATENT if hasattr(pipe, name)), 4)
    return (((call.get("num_frames") or 49) - 1) // stride + 1) * max(1, height // side) * max(1, width // side)
