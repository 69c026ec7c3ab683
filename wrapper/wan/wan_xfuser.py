"""Wan 2.1 and 2.2, with VACE and Animate.

Only the video is divided. Text and image context stay whole, so cross-attention sends nothing.
"""

from dataclasses import replace
from math import prod

from diffusers import WanAnimateTransformer3DModel, WanTransformer3DModel, WanVACETransformer3DModel
from diffusers.models.autoencoders.autoencoder_kl_wan import AutoencoderKLWan, WanAttentionBlock
from diffusers.models.transformers import transformer_wan, transformer_wan_animate

from ..distributed.layout import Layout
from ..memory.vae import register_vae
from ..plans.language import (
    LOCAL,
    Arguments,
    Attend,
    Blocks,
    Gather,
    Plan,
    Split,
    TwoCalls,
    modular_loops,
    split_if_per_token,
)
from ..plans.registry import offer_plan
from ..wrapping.division import divide
from ..wrapping.pipeline import Pipeline

__all__ = ["parallelize_transformer"]


def _token_grid(model: WanTransformer3DModel, arguments: Arguments) -> list[int]:
    """Frames, rows and columns."""
    sizes = zip(arguments["hidden_states"].shape[2:], model.config.patch_size, strict=True)
    return [size // patch for size, patch in sizes]


def _output_shape(model: WanTransformer3DModel, arguments: Arguments) -> tuple[int, ...]:
    sizes = [count * patch for count, patch in zip(_token_grid(model, arguments), model.config.patch_size, strict=True)]
    return len(arguments["hidden_states"]), model.proj_out.out_features // prod(model.config.patch_size), *sizes


def _count_tokens(model: WanTransformer3DModel, arguments: Arguments) -> tuple[int, int]:
    return len(arguments["hidden_states"]), prod(_token_grid(model, arguments))


def _split_every_frame(model: WanTransformer3DModel, arguments: Arguments, layout: Layout) -> None:
    """Animate's face adapter folds tokens into frames, so a rank needs the same part of each frame."""
    grid = _token_grid(model, arguments)
    layout.define("video", prod(grid), rows=grid[0])


_VIDEO = Split("video")
_SELF_ATTENTION = Attend(
    "video", early_values=(transformer_wan.WanAttnProcessor, transformer_wan_animate.WanAttnProcessor)
)

# Rope comes from the shape of the latent, which therefore stays whole until the blocks.
# TI2V gives each token a timestep of its own.
PLAN = Plan(
    inputs={"": {"timestep": split_if_per_token("video")}, "blocks.*": {"hidden_states": _VIDEO}},
    outputs={"rope": _VIDEO, "proj_out": Gather("video")},
    attention={"blocks.*.attn1": _SELF_ATTENTION, "blocks.*.attn2": LOCAL},
    blocks={"blocks.*": Blocks(("video",))},
    lanes=_count_tokens,
    guidance=TwoCalls(_output_shape),
    pipelines=("diffusers.pipelines.wan", *modular_loops("wan", "Wan", "Wan22")),
)
VACE_PLAN = replace(
    PLAN,
    inputs={**PLAN.inputs, "vace_blocks.*": {"hidden_states": _VIDEO, "control_hidden_states": _VIDEO}},
    attention={**PLAN.attention, "vace_blocks.*.attn1": _SELF_ATTENTION, "vace_blocks.*.attn2": LOCAL},
)
ANIMATE_PLAN = replace(PLAN, prepare=_split_every_frame, attention={**PLAN.attention, "face_adapter.*": LOCAL})

MODELS = (WanTransformer3DModel, WanVACETransformer3DModel, WanAnimateTransformer3DModel)
offer_plan(WanTransformer3DModel, PLAN)
offer_plan(WanVACETransformer3DModel, VACE_PLAN)
offer_plan(WanAnimateTransformer3DModel, ANIMATE_PLAN)
register_vae(AutoencoderKLWan, WanAttentionBlock)


def parallelize_transformer(pipe: Pipeline) -> Pipeline:
    """Make a Wan pipeline, with one expert or two, run on all ranks of this replica, in place.

    Args:
        pipe: The pipeline. From now on, every rank of the replica must make the same calls of it.

    Returns:
        `pipe`.

    Raises:
        UsageError: It is of another family.
        StateError: `wrapper.initialize` has not been called.
        UnsupportedError: One of its processors or hooks cannot be divided exactly.

    Example:
        >>> parallelize_transformer(pipe)
    """
    return divide(pipe, MODELS)
