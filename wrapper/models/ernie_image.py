"""ERNIE-Image. Image and text are one sequence, which lies along the first axis."""

from diffusers import ErnieImageTransformer2DModel

from ..plans.language import Attend, Batched, Blocks, Gather, Plan, Split, modular_loops
from ..plans.registry import offer_plan

PLAN = Plan(
    inputs={"layers.*": {"x": Split("joint", dim=0), "temb": Split("joint", dim=0)}},
    outputs={"pos_embed": Split("joint"), "final_linear": Gather("joint", dim=0)},
    attention={"layers.*.self_attention": Attend("joint")},
    blocks={"layers.*": Blocks(("joint",), returns=("x",), dim=0)},
    guidance=Batched("hidden_states", "timestep", "text_bth", "text_lens"),
    pipelines=("diffusers.pipelines.ernie_image", *modular_loops("ernie_image", "ErnieImage")),
)

offer_plan(ErnieImageTransformer2DModel, PLAN)
