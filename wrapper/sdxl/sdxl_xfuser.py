"""SDXL and Stable Diffusion, with their ControlNets. Each rank denoises a band of rows, as in DistriFusion."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from diffusers import ControlNetModel, UNet2DConditionModel
from torch import Tensor
from torch.utils._pytree import tree_map_only

from wrapper.attention import kernels
from wrapper.attention.call import AttentionCall, as_autocast_would
from wrapper.distributed.layout import Layout
from wrapper.patching.components import controlnets_of, required_denoisers
from wrapper.patching.division import divide
from wrapper.patching.pipeline import Pipeline
from wrapper.patching.plan import LOCAL, Arguments, Batched, Plan
from wrapper.patching.registry import register_plan
from wrapper.sdxl.bands import Bands
from wrapper.spatial.layers import LAYERS
from wrapper.spatial.sharing import Sharing

__all__ = ["parallelize_unet"]

MODES = ("full_sync", "corrected_async_gn")


def _cut_bands(model: Any, arguments: Arguments, layout: Layout, exact_steps: int | None = None) -> None:
    options = arguments.get("cross_attention_kwargs") or {}
    refused = {
        "A masked IP-Adapter": options.get("ip_adapter_masks") is not None,
        "FreeU": any(getattr(block, "s1", None) for block in getattr(model, "up_blocks", ())),
        "A ControlNet with global_pool_conditions": model.config.get("global_pool_conditions"),
        "Training": torch.is_grad_enabled(),
    }
    for name in filter(refused.get, refused):
        raise ValueError(f"{name} needs the whole latent, which is cut into bands. Leave it out, or use cfg_degree=2.")
    halvings = sum(block.downsamplers is not None for block in model.down_blocks)
    height, width = arguments["sample"].shape[2:]
    bands = layout.notes["bands"] = Bands(height, width, halvings, layout.grid.ranks)
    history = None if exact_steps is None else layout.history
    is_stale = exact_steps is not None and history is not None and history.age >= exact_steps
    layout.notes["sharing"] = Sharing(bands.ranks, history, is_stale)


def _attend(call: AttentionCall) -> Tensor:
    """This band's queries attend to its own keys and values while the other bands' arrive, and then to those."""
    bands, sharing = call.layout.notes["bands"], call.layout.notes["sharing"]
    if bands.ranks.size == 1:
        return call.locally()
    if call.mask is not None or call.unsupported:
        raise ValueError(f"Self-attention with {call.unsupported or 'a mask'} cannot be cut into bands. Leave it out.")
    query, key, value = (as_autocast_would(tensor) for tensor in (call.query, call.key, call.value))
    lengths = bands.tokens(key.shape[1])
    arriving = [sharing.from_others(tensor.transpose(0, 1), lengths)[0] for tensor in (key, value)]  # tokens first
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
_PIPELINES = ("stable_diffusion", "stable_diffusion_xl", "controlnet")
_NO_PAG = "Perturbed-attention guidance is not supported. Use the pipeline without PAG."

PLAN = Plan(
    prepare=_cut_bands,
    reads=("cross_attention_kwargs",),
    inputs={"": dict.fromkeys(("sample", *_MAPS), _split)},
    outputs={"": _gather},
    layers=LAYERS,
    attention={"**.attn1": _attend, "**.attn2": LOCAL},
    guidance=Batched("sample", *_CONDITIONS, *_TEXT, *_MAPS, "encoder_attention_mask"),
    pipelines=tuple(f"diffusers.pipelines.{name}" for name in _PIPELINES),
    refused_processors={"PAGIdentitySelfAttnProcessor2_0": _NO_PAG, "PAGCFGIdentitySelfAttnProcessor2_0": _NO_PAG},
)
# Its residuals are made whole, because in guess mode the pipeline adds zeros to their batch.
CONTROLNET_PLAN = replace(
    PLAN,
    inputs={"": {"sample": _split, "controlnet_cond": _split}},
    guidance=Batched("sample", *_CONDITIONS, *_TEXT, "controlnet_cond"),
)

MODELS = (UNet2DConditionModel,)
register_plan(UNet2DConditionModel, PLAN)
register_plan(ControlNetModel, CONTROLNET_PLAN)


def parallelize_unet(pipe: Pipeline, mode: str = "full_sync", warmup_steps: int = 5) -> Pipeline:
    """Make an SDXL or Stable Diffusion pipeline run on all ranks of this replica, in place.

    "full_sync" is exact. "corrected_async_gn" is an approximation: after `warmup_steps` exact steps, layers use the
    other bands' activations from the step before, and send their own in the background.
    """
    if mode not in MODES:
        raise ValueError(f"mode must be one of {', '.join(MODES)}, not {mode!r}.")
    if type(warmup_steps) is not int or warmup_steps < 1:
        raise ValueError(f"warmup_steps must be at least 1, as the first step has none before it: {warmup_steps!r}.")
    prepare = partial(_cut_bands, exact_steps=None if mode == "full_sync" else warmup_steps)
    plans = dict.fromkeys(required_denoisers(pipe), PLAN)
    plans |= {net: CONTROLNET_PLAN for net in controlnets_of(pipe) if isinstance(net, ControlNetModel)}
    return divide(pipe, MODELS, {model: replace(plan, prepare=prepare) for model, plan in plans.items()})
