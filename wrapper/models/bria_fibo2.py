"""Bria FIBO 2. Where its text goes depends on the mask, so the image is made whole before it is joined or sliced."""

from diffusers import BriaFibo2Transformer2DModel

from ..plans.language import LOCAL, Attend, Blocks, Gather, Plan, Split
from ..plans.registry import offer_plan

_STAGES = {"noise_refiner": "image", "layers": "joint"}

PLAN = Plan(
    inputs={
        f"{blocks}.*": dict.fromkeys(("x", "freqs_cis", "noise_mask"), Split(name)) for blocks, name in _STAGES.items()
    },
    outputs={f"{blocks}.-1": Gather(name) for blocks, name in _STAGES.items()},
    attention={
        **{f"{blocks}.*.attention": Attend(name) for blocks, name in _STAGES.items()},
        "**.cross_attention": LOCAL,
        "perceiver.**.self_attention": LOCAL,
    },
    blocks={"layers.*": Blocks(("joint",), returns=("x",), mask="attn_mask")},
)
offer_plan(BriaFibo2Transformer2DModel, PLAN)
