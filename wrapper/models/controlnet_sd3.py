"""The ControlNets of Stable Diffusion 3 and 3.5. Those of 3.5 Large have no text."""

from typing import Any

from diffusers import SD3ControlNetModel
from torch import Tensor

from ..attention.call import AttentionCall
from ..distributed.layout import Layout
from ..plans.language import Attend, Batched, Gather, Plan, Split
from ..plans.registry import offer_plan
from . import sd3


def _split_text(text: Any, layout: Layout) -> Any:
    """A block with no text has the time's embedding, (batch, width), in its place."""
    return layout.split(text, "text") if text.ndim == 3 else text


def _attend(call: AttentionCall) -> Tensor:
    return call.across("image", "text") if call.has_context else call.across("image")


PLAN = Plan(
    inputs={"transformer_blocks.*": {0: Split("image"), 1: _split_text}},
    outputs={"": Gather("image")},
    attention={"transformer_blocks.*.attn": _attend, "transformer_blocks.**.attn2": Attend("image")},
    guidance=Batched("hidden_states", "controlnet_cond", "encoder_hidden_states", "pooled_projections", "timestep"),
    pipelines=sd3.PLAN.pipelines,
)
offer_plan(SD3ControlNetModel, PLAN)
