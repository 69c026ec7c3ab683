"""LTX-2 and its later versions. The audio is short, and stays whole."""

from diffusers import LTX2VideoTransformer3DModel
from diffusers.models.transformers.transformer_ltx2 import LTX2PerturbedAttnProcessor
from torch import Tensor

from wrapper.attention.call import AttentionCall
from wrapper.distributed.layout import Layout
from wrapper.plans.language import LOCAL, Arguments, Attend, Blocks, Gather, Plan, Split, split_if_per_token
from wrapper.plans.registry import offer_plan


def _keep_audio_whole(model: LTX2VideoTransformer3DModel, arguments: Arguments, layout: Layout) -> None:
    layout.define("audio", arguments["audio_hidden_states"].shape[1], whole=True)
    # The processor would pad this mask to one rank's length, so it goes to attention by another way.
    if (mask := arguments.get("video_self_attention_mask")) is not None:
        arguments["video_self_attention_mask"] = None
        layout.notes["bias"] = (1 - mask[:, None].to(arguments["hidden_states"].dtype)) * -10000.0


class _VideoAttention(Attend):
    def __call__(self, call: AttentionCall) -> Tensor:
        call.mask = call.layout.notes.get("bias")
        return super().__call__(call)


def _audio_attends_to_video(call: AttentionCall) -> Tensor:
    return call.across("video", queries=("audio",))


_VIDEO, _ROPE = Split("video"), Split("video", dim=-2)
_PERTURBED = (LTX2PerturbedAttnProcessor,)

PLAN = Plan(
    prepare=_keep_audio_whole,
    reads=("video_self_attention_mask",),
    inputs={"": {"hidden_states": _VIDEO, "timestep": split_if_per_token("video"), "video_keyframes_mask": _VIDEO}},
    outputs={"rope": _ROPE, "cross_attn_rope": _ROPE, "proj_out": Gather("video")},
    attention={
        "transformer_blocks.*.attn1": _VideoAttention("video", may_skip=_PERTURBED),
        "transformer_blocks.*.audio_attn1": Attend("audio", may_skip=_PERTURBED),
        "transformer_blocks.*.video_to_audio_attn": _audio_attends_to_video,
        **{f"transformer_blocks.*.{name}": LOCAL for name in ("attn2", "audio_attn2", "audio_to_video_attn")},
    },
    blocks={"transformer_blocks.*": Blocks(("video",), returns=("hidden_states", "audio_hidden_states"))},
)

offer_plan(LTX2VideoTransformer3DModel, PLAN)
