"""FLUX.3. Text, image and references first attend apart, and then together."""

from diffusers import Flux3Transformer2DModel

from ..distributed.layout import Layout
from ..flux import flux1
from ..plans.language import Arguments, Attend, Blocks, Gather, Plan, Split, modular_loops
from ..plans.registry import offer_plan


def _measure_references(model: Flux3Transformer2DModel, arguments: Arguments, layout: Layout) -> None:
    references = arguments.get("image_cond_hidden_states")
    layout.define("reference", 0 if references is None else references.shape[1])


_REFERENCES = {"image_cond_hidden_states": Split("reference"), "image_cond_ids": Split("reference", dim=-2)}

PLAN = Plan(
    prepare=_measure_references,
    inputs={"": {**flux1.TOKENS, **_REFERENCES}},
    outputs={"": Gather("image")},
    attention={
        "txt_mode_blocks.*.attn": Attend("text"),
        "mode_blocks.image.*.attn": Attend("image"),
        "mode_blocks.image_cond.*.attn": Attend("reference"),
        "single_transformer_blocks.*.attn": Attend("text", "image", "reference"),
    },
    blocks={"single_transformer_blocks.*": Blocks(("image", "reference"), flux1.TWO_STREAMS.returns)},
    pipelines=modular_loops("flux3", "Flux3"),
)

offer_plan(Flux3Transformer2DModel, PLAN)
