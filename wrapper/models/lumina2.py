"""Lumina 2. Image and text are joined sample by sample, so the image is made whole after its refiner."""

from diffusers import Lumina2Transformer2DModel

from ..plans.language import LOCAL, Attend, Blocks, Gather, Plan, Split
from ..plans.registry import offer_plan

_STAGES = {"noise_refiner.*": "image", "layers.*": "joint"}

PLAN = Plan(
    inputs={
        blocks: dict.fromkeys(("hidden_states", "image_rotary_emb"), Split(name)) for blocks, name in _STAGES.items()
    },
    outputs={"noise_refiner.-1": Gather("image"), "norm_out": Gather("joint")},
    attention={**{f"{blocks}.attn": Attend(name) for blocks, name in _STAGES.items()}, "context_refiner.*.attn": LOCAL},
    blocks={"layers.*": Blocks(("joint",), mask="attention_mask")},
)

offer_plan(Lumina2Transformer2DModel, PLAN)
