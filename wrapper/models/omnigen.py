"""OmniGen. Its one sequence is made whole again before the image is sliced from its end."""

from diffusers import OmniGenTransformer2DModel

from ..plans.language import Attend, Blocks, Gather, Plan, Split
from ..plans.registry import offer_plan

PLAN = Plan(
    inputs={"layers.*": {"hidden_states": Split("joint")}},
    outputs={"rope": Split("joint", dim=-2), "norm": Gather("joint")},
    attention={"layers.*.self_attn": Attend("joint")},
    blocks={"layers.*": Blocks(("joint",))},
)

offer_plan(OmniGenTransformer2DModel, PLAN)
