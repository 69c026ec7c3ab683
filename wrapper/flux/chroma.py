"""Chroma: FLUX.1 with a mask.

Its blocks would form the mask's outer product with itself, of which a rank could only make its own square. So they
get a stub, and the attention rule applies the product without ever forming it.
"""

import torch
from diffusers import ChromaTransformer2DModel
from torch import Tensor
from torch.nn.functional import pad

from ..attention.call import AttentionCall
from ..distributed.layout import Layout
from ..plans.language import Blocks, Gather, Plan, TwoCalls
from ..plans.registry import offer_plan
from . import flux1

_JOINT_ATTENTION = flux1.JointAttention("text", "image")


def _set_mask_aside(mask: Tensor, layout: Layout) -> Tensor:
    layout.notes["mask"] = layout.split(mask, "text", "image")
    return mask[:, :1]


def _attend(call: AttentionCall) -> Tensor:
    if call.mask is None or "mask" not in call.layout.notes:
        return _JOINT_ATTENTION(call)
    mask = call.layout.notes["mask"]  # (batch, this rank's tokens)
    if mask.dtype == torch.bool:  # A masked query sees no key, and gets zeros.
        call.mask = mask[:, None, None, :]
        return _JOINT_ATTENTION(call) * mask[:, :, None, None]

    # The pipelines' mask is floating point, so the product is *added* to the scores. One more feature in the queries
    # and keys adds the same. Kernels want a multiple of 8 features, and as many in the values.
    head_dim = call.query.shape[-1]
    call.mask, call.scale = None, call.scale or head_dim**-0.5
    feature = pad(mask[:, :, None, None], (0, 7)).expand(*call.query.shape[:3], 8)
    call.query = torch.cat([call.query, (feature.float() / call.scale).to(call.query.dtype)], -1)
    call.key = torch.cat([call.key, feature.to(call.key.dtype)], -1)
    call.value = pad(call.value, (0, 8))
    return _JOINT_ATTENTION(call)[..., :head_dim]


PLAN = Plan(
    inputs={"": {**flux1.INPUTS, "attention_mask": _set_mask_aside}},
    outputs={"": Gather("image")},
    attention=dict.fromkeys(flux1.ATTENTION, _attend),
    blocks={"transformer_blocks.*": flux1.TWO_STREAMS, "single_transformer_blocks.*": Blocks(("text", "image"))},
    lanes=flux1.PLAN.lanes,
    guidance=TwoCalls(flux1.output_shape),
    pipelines=("diffusers.pipelines.chroma",),
)

MODELS = (ChromaTransformer2DModel,)
offer_plan(ChromaTransformer2DModel, PLAN)
