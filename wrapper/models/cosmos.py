"""Cosmos 1 to 2.5, and Anima."""

from diffusers import CosmosTransformer3DModel
from torch import Tensor

from ..distributed.layout import Layout
from ..plans.language import LOCAL, Attend, Blocks, Gather, Plan, Split, TwoCalls, modular_loops, with_output_channels
from ..plans.registry import offer_plan


def _split_time(embedding: Tensor, layout: Layout) -> Tensor:
    """With a timestep for each frame, there is an embedding for each token."""
    return layout.split(embedding, "video") if embedding.ndim == 3 else embedding


_TIME = {"embedded_timestep": _split_time, "temb": _split_time}
_LOOPS = ("_text2world", "_video2world", "2_text2image", "2_video2world", "2_5_predict")
_TOKENS = dict.fromkeys(("hidden_states", "extra_pos_emb", "controlnet_residual"), Split("video"))

PLAN = Plan(
    inputs={"transformer_blocks.*": {**_TOKENS, **_TIME}, "norm_out": _TIME},
    outputs={"rope": Split("video", dim=0), "proj_out": Gather("video")},
    attention={"transformer_blocks.*.attn1": Attend("video"), "transformer_blocks.*.attn2": LOCAL},
    blocks={"transformer_blocks.*": Blocks(("video",))},
    guidance=TwoCalls(with_output_channels),
    pipelines=(
        *(f"diffusers.pipelines.cosmos.pipeline_cosmos{name}" for name in _LOOPS),
        *modular_loops("anima", "Anima"),
    ),
)

offer_plan(CosmosTransformer3DModel, PLAN)
