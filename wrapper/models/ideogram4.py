"""Ideogram 4. The ids of its segments stay whole, and so does the mask that is made of them."""

from diffusers import Ideogram4Transformer2DModel

from ..plans.language import Attend, Blocks, Gather, Plan, Split, split_if_per_token
from ..plans.registry import offer_plan

_TOKENS = dict.fromkeys(("hidden_states", "encoder_hidden_states", "position_ids", "indicator"), Split("joint"))

PLAN = Plan(
    inputs={"": {**_TOKENS, "timestep": split_if_per_token("joint")}},
    outputs={"": Gather("joint")},
    attention={"layers.*.attention": Attend("joint")},
    blocks={"layers.*": Blocks(("joint",))},
)

offer_plan(Ideogram4Transformer2DModel, PLAN)
