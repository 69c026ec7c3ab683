"""Krea 2. Text and image are one sequence, which is made whole again before the text is sliced off."""

from diffusers import Krea2Transformer2DModel

from wrapper.plans.language import LOCAL, Arguments, Attend, Blocks, Gather, Plan, Split, TwoCalls
from wrapper.plans.registry import offer_plan


def _output_shape(model: Krea2Transformer2DModel, arguments: Arguments) -> tuple[int, ...]:
    return arguments["hidden_states"].shape


PLAN = Plan(
    inputs={"transformer_blocks.*": {"hidden_states": Split("joint")}},
    outputs={"rotary_emb": Split("joint", dim=0), "transformer_blocks.-1": Gather("joint")},
    attention={"transformer_blocks.*.attn": Attend("joint"), "text_fusion.**.attn": LOCAL},
    blocks={"transformer_blocks.*": Blocks(("joint",))},
    guidance=TwoCalls(_output_shape),
    pipelines=("diffusers.pipelines.krea2",),
)

offer_plan(Krea2Transformer2DModel, PLAN)
