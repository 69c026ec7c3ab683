"""SkyReels V2. The blocks' output is gathered, because the last norm may have a shift for every token."""

from diffusers import SkyReelsV2Transformer3DModel
from torch import Tensor

from ..distributed.layout import Layout
from ..plans.language import LOCAL, Attend, Blocks, Gather, Plan, Split, TwoCalls, with_output_channels
from ..plans.registry import offer_plan


def _split_time(embedding: Tensor, layout: Layout) -> Tensor:
    """Diffusion forcing makes it (batch, 6, tokens, width)."""
    return layout.split(embedding, "video", dim=2) if embedding.ndim == 4 else embedding


PLAN = Plan(
    inputs={"blocks.*": {"hidden_states": Split("video"), "temb": _split_time}},
    outputs={"rope": Split("video"), "blocks.-1": Gather("video")},
    attention={"blocks.*.attn1": Attend("video"), "blocks.*.attn2": LOCAL},
    blocks={"blocks.*": Blocks(("video",))},
    guidance=TwoCalls(with_output_channels),
    pipelines=("diffusers.pipelines.skyreels_v2.pipeline_skyreels_v2",),
)

offer_plan(SkyReelsV2Transformer3DModel, PLAN)
