"""HunyuanVideo 1.5."""

from diffusers import HunyuanVideo15Transformer3DModel
from torch import Tensor

from ..attention.call import AttentionCall
from ..plans.language import LOCAL, Blocks, Gather, Plan, Split, modular_loops
from ..plans.registry import offer_plan


def _attend(call: AttentionCall) -> Tensor:
    """The processor squares this rank's mask over keys. That hides padded queries too, which nothing reads."""
    if call.mask is not None:
        call.mask = call.mask.diagonal(dim1=2, dim2=3)[:, :, None]
    return call.across("video", "text")


_INPUTS = {"hidden_states": Split("video"), "encoder_hidden_states": Split("text"), "attention_mask": Split("text")}

PLAN = Plan(
    inputs={"transformer_blocks.*": _INPUTS},
    outputs={"rope": Split("video", dim=0), "proj_out": Gather("video")},
    attention={"transformer_blocks.*.attn": _attend, "context_embedder.**.attn": LOCAL},
    blocks={"transformer_blocks.*": Blocks(("video",), returns=("hidden_states", "encoder_hidden_states"))},
    pipelines=(
        "diffusers.pipelines.hunyuan_video1_5",
        *modular_loops("hunyuan_video1_5", "HunyuanVideo15", "HunyuanVideo15Image2Video"),
    ),
    gathers_for_layers=False,  # Its masked text tokens hold other values than on one rank.
)

offer_plan(HunyuanVideo15Transformer3DModel, PLAN)
