"""HunyuanImage and its refiner."""

from diffusers import HunyuanImageTransformer2DModel

from ..plans.language import LOCAL, Attend, Blocks, Gather, Plan, Split
from ..plans.registry import offer_plan

_BLOCKS = ("transformer_blocks.*", "single_transformer_blocks.*")

PLAN = Plan(
    inputs={blocks: {"hidden_states": Split("image"), "encoder_hidden_states": Split("text")} for blocks in _BLOCKS},
    outputs={"rope": Split("image", dim=0), "proj_out": Gather("image")},
    attention={**{f"{blocks}.attn": Attend("image", "text") for blocks in _BLOCKS}, "context_embedder.**.attn": LOCAL},
    blocks=dict.fromkeys(_BLOCKS, Blocks(("image",), returns=("hidden_states", "encoder_hidden_states"))),
    pipelines=("diffusers.pipelines.hunyuan_image",),
)

offer_plan(HunyuanImageTransformer2DModel, PLAN)
