"""Ideogram 4.6. Its text and references are added to the start of one sequence, which is divided only after that."""

from diffusers import Ideogram46Transformer2DModel

from ..plans.language import Attend, Blocks, Gather, Plan, Split, split_if_per_token
from ..plans.registry import offer_plan

PLAN = Plan(
    inputs={
        "": {"position_ids": Split("joint"), "timestep": split_if_per_token("joint")},
        "layers.*": {"hidden_states": Split("joint")},
    },
    outputs={"final_layer": Gather("joint")},
    attention={"layers.*.attention": Attend("joint")},
    blocks={"layers.*": Blocks(("joint",))},
)

offer_plan(Ideogram46Transformer2DModel, PLAN)
