"""AnyFlow. The blocks' output is gathered, because the last norm has a shift for every token."""

from diffusers import AnyFlowTransformer3DModel

from ..plans.language import LOCAL, Attend, Blocks, Gather, Plan, Split
from ..plans.registry import offer_plan

PLAN = Plan(
    inputs={"blocks.*": {"hidden_states": Split("video"), "temb": Split("video")}},
    outputs={"rope": Split("video", dim=2), "blocks.-1": Gather("video")},
    attention={"blocks.*.attn1": Attend("video"), "blocks.*.attn2": LOCAL},
    blocks={"blocks.*": Blocks(("video",))},
)

offer_plan(AnyFlowTransformer3DModel, PLAN)
