"""SDXL and Stable Diffusion, with their ControlNets. Each rank denoises a band of rows, as in DistriFusion."""

from dataclasses import replace
from typing import Any

import torch
from diffusers import ControlNetModel, ControlNetUnionModel, UNet2DConditionModel
from torch import Tensor

from ..attention import kernels
from ..attention.call import AttentionCall, as_autocast_would, note_modes
from ..compat import function_modes, tree_leaves, tree_map_only
from ..distributed.collectives import all_gather
from ..distributed.layout import Layout
from ..distributed.mesh import current_mesh
from ..errors import UnsupportedError, UsageError
from ..plans.language import LOCAL, Arguments, Batched, Plan, modular_loops
from ..plans.registry import offer_plan
from ..refused import PAG_PROCESSORS
from ..reports import note_fallback
from ..spatial.exchange import BandExchange
from ..spatial.layers import LAYERS
from ..wrapping.division import divide
from ..wrapping.pipeline import Pipeline, add_feature, remove_feature
from .bands import Bands
from .known_layers import refuse_unknown_layers
from .stale import StaleBands

__all__ = ["parallelize_unet"]

MODES = ("full_sync", "corrected_async_gn")


def _cut_bands(
    model: UNet2DConditionModel | ControlNetModel | ControlNetUnionModel, arguments: Arguments, layout: Layout
) -> None:
    options = arguments.get("cross_attention_kwargs") or {}
    refused = {
        "A masked IP-Adapter": options.get("ip_adapter_masks") is not None,
        "FreeU": any(getattr(block, "s1", None) for block in getattr(model, "up_blocks", ())),
        "A ControlNet with global_pool_conditions": model.config.get("global_pool_conditions"),
        "A tensor in cross_attention_kwargs": any(isinstance(leaf, Tensor) for leaf in tree_leaves(options)),
        "A hint picture in added_cond_kwargs": model.config.get("addition_embed_type") == "image_hint",
        "Training": torch.is_grad_enabled(),
    }
    for name, is_asked_for in refused.items():
        if is_asked_for:
            raise UnsupportedError(
                f"{name} needs the whole latent, which is cut into bands. Leave it out, or use cfg_degree=2."
            )
    halvings = sum(block.downsamplers is not None for block in model.down_blocks)
    height, width = arguments["sample"].shape[2:]
    bands = layout.notes["bands"] = Bands(height, width, halvings, layout.grid)
    for residual in tree_leaves([arguments.get(name) for name in _MAPS]):
        if residual is not None and bands.ranks.size > 1 and residual.shape[2:] not in bands.sizes:
            raise UnsupportedError(
                f"A T2I adapter or ControlNet gives a map of {tuple(residual.shape[2:])}, but this UNet's are "
                f"{', '.join(map(str, bands.sizes))}, so it cannot be cut into bands. Use one that was made for it."
            )
    if bands.ranks.size == 1:
        note_fallback("The latent is too small to give each rank a band, so each rank computes all of it.")
    history = layout.history if "is_stale" in layout.notes else None  # Exact steps then keep their transfers too.
    layout.notes["exchange"] = BandExchange(bands.ranks, history, layout.notes.get("is_stale", False))


def _attend(call: AttentionCall) -> Tensor:
    """This band's queries attend to its own keys and values while the other bands' arrive, and then to those."""
    bands, exchange = call.layout.notes["bands"], call.layout.notes["exchange"]
    if bands.ranks.size == 1 or call.has_context:  # With only_cross_attention, this layer too attends to the text.
        return call.locally()
    if call.mask is not None or call.unsupported:
        raise UnsupportedError(
            f"Self-attention with {call.unsupported or 'a mask'} cannot be cut into bands. Leave it out."
        )
    query, key, value = as_autocast_would(call.query, call.key, call.value)
    lengths = bands.tokens(key.shape[1])

    def gathered(item: Tensor) -> Tensor:
        return all_gather(item.transpose(0, 1), lengths, bands.ranks).transpose(0, 1)

    if function_modes():
        note_modes()
        output = kernels.attend(gathered(query), gathered(key), gathered(value), None, call.scale, call.backend)
        return output.split(lengths, 1)[bands.ranks.rank]
    if not kernels.is_native(call.backend):  # Merging needs the log-sum-exp, which only torch's kernels give.
        return kernels.attend(query, gathered(key), gathered(value), None, call.scale, call.backend)
    arriving = [exchange.from_others(tensor.transpose(0, 1), lengths)[0] for tensor in (key, value)]  # tokens first
    own = kernels.attend_partly(query, key, value, None, call.scale)
    key, value = (transfer.wait().transpose(0, 1) for transfer in arriving)
    return kernels.merge(own, kernels.attend_partly(query, key, value, None, call.scale))[0].to(query.dtype)


def _split(value: Any, layout: Layout) -> Any:
    return tree_map_only(Tensor, layout.notes["bands"].take, value)


def _gather(value: Any, layout: Layout) -> Any:
    return tree_map_only(Tensor, layout.notes["bands"].gather, value)


_CONDITIONS = ("timestep", "timestep_cond", "class_labels", "added_cond_kwargs")
_TEXT = ("encoder_hidden_states", "attention_mask")
_MAPS = ("down_block_additional_residuals", "mid_block_additional_residual", "down_intrablock_additional_residuals")
_PIPELINES = tuple(f"diffusers.pipelines.{name}" for name in ("stable_diffusion", "stable_diffusion_xl", "controlnet"))
# The second is in every automatic pipeline, but runs only with a ControlNet, whose plan does not list it.
_MODULAR_LOOPS = modular_loops("stable_diffusion_xl", "StableDiffusionXL", "StableDiffusionXLControlNet")

PLAN = Plan(
    check=refuse_unknown_layers,
    prepare=_cut_bands,
    reads=("cross_attention_kwargs",),
    inputs={"": dict.fromkeys(("sample", *_MAPS), _split)},
    outputs={"": _gather},
    layers=LAYERS,
    attention={"**.attn1": _attend, "**.attn2": LOCAL},
    guidance=Batched("sample", *_CONDITIONS, *_TEXT, *_MAPS, "encoder_attention_mask"),
    pipelines=_PIPELINES + _MODULAR_LOOPS,
    refused_processors=PAG_PROCESSORS,
)
# Its residuals are made whole, because in guess mode the pipeline adds zeros to their batch.
CONTROLNET_PLAN = replace(
    PLAN,
    inputs={"": {"sample": _split, "controlnet_cond": _split}},
    guidance=Batched("sample", *_CONDITIONS, *_TEXT, "controlnet_cond"),
    pipelines=_PIPELINES,  # In guess mode, the modular loop runs it for one branch only.
)
# It takes the means of its first maps, so those are made whole, and their sum is cut again.
UNION_PLAN = replace(
    CONTROLNET_PLAN,
    inputs={
        **CONTROLNET_PLAN.inputs,
        "down_blocks.0": {"hidden_states": _split},
        "controlnet_down_blocks.0": {"input": _split},
    },
    outputs=dict.fromkeys(("conv_in", "controlnet_cond_embedding", ""), _gather),
    guidance=Batched("sample", *_CONDITIONS, *_TEXT, "controlnet_cond", "control_type"),
)

MODELS = (UNet2DConditionModel,)
offer_plan(UNet2DConditionModel, PLAN)
offer_plan(ControlNetModel, CONTROLNET_PLAN)
offer_plan(ControlNetUnionModel, UNION_PLAN)


def parallelize_unet(pipe: Pipeline, mode: str = "full_sync", warmup_steps: int = 5) -> Pipeline:
    """Make an SDXL or Stable Diffusion pipeline run on all ranks of this replica, in place.

    Args:
        pipe: The pipeline. From now on, every rank of the replica must make the same calls of it.
        mode: "full_sync" is exact. "corrected_async_gn" is an approximation for this pipeline's calls: layers use the
            other bands' activations from the step before, and send their own in the background.
        warmup_steps: How many exact steps come before that.

    Returns:
        `pipe`.

    Raises:
        UsageError: It has no UNet, or an argument makes no sense.
        StateError: `wrapper.initialize` has not been called.
        UnsupportedError: One of its layers or processors cannot be cut into bands.

    Example:
        >>> parallelize_unet(pipe, "corrected_async_gn", warmup_steps=4)
    """
    if mode not in MODES:
        raise UsageError(f"mode must be one of {', '.join(MODES)}, not {mode!r}.")
    if type(warmup_steps) is not int or warmup_steps < 1:
        raise UsageError(f"warmup_steps must be at least 1, as the first step has none before it: {warmup_steps!r}.")
    divide(pipe, MODELS)
    if mode == "full_sync" or current_mesh().size == 1:
        return remove_feature(pipe, StaleBands)
    return add_feature(pipe, StaleBands(warmup_steps))
