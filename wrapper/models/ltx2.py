"""LTX-2 and its later versions. The audio is short, and stays whole."""

from functools import partial

from diffusers import AutoencoderKLLTX2Video, LTX2VideoTransformer3DModel
from diffusers.models.transformers.transformer_ltx2 import LTX2PerturbedAttnProcessor
from torch import Tensor

from ..attention.call import AttentionCall
from ..costs import is_worth_sending
from ..distributed.layout import Layout
from ..memory.vae import register_vae
from ..plans.language import (
    LOCAL,
    Arguments,
    Attend,
    Batched,
    Blocks,
    Gather,
    Plan,
    Split,
    modular_loops,
    split_if_per_token,
)
from ..plans.registry import offer_plan


def _prepare(model: LTX2VideoTransformer3DModel, arguments: Arguments, layout: Layout) -> None:
    layout.define("audio", arguments["audio_hidden_states"].shape[1], whole=True)
    # Projecting the long text in every block is a sixth of a rank's work on eight. Sharing it pays on a fast link.
    is_slow = not is_worth_sending(model.config.cross_attention_dim, layout.grid.link, layout.grid.speeds)
    for name, prefix in (("text", ""), ("audio text", "audio_")):
        layout.define(name, arguments[f"{prefix}encoder_hidden_states"].shape[1], whole=is_slow)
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


def _split_text_mask(segment: str, mask: Tensor, layout: Layout) -> Tensor:
    """(batch, keys), or a bias (batch, 1, keys)."""
    return layout.split(mask.transpose(1, -1), segment).transpose(1, -1)


def _attend_to_text(segment: str, call: AttentionCall) -> Tensor:
    return call.to_gathered(segment)


_VIDEO, _ROPE = Split("video"), Split("video", dim=-2)
_PERTURBED = (LTX2PerturbedAttnProcessor,)
_FOR_BOTH = ("hidden_states", "encoder_hidden_states", "encoder_attention_mask", "timestep", "sigma")
_FOR_ONE = ("video_coords", "audio_coords", "video_self_attention_mask", "video_keyframes_mask", "perturbation_mask")

PLAN = Plan(
    prepare=_prepare,
    reads=("video_self_attention_mask",),
    inputs={
        "": {
            "hidden_states": _VIDEO,
            "timestep": split_if_per_token("video"),
            "video_keyframes_mask": _VIDEO,
            "encoder_hidden_states": Split("text"),
            "encoder_attention_mask": partial(_split_text_mask, "text"),
            "audio_encoder_hidden_states": Split("audio text"),
            "audio_encoder_attention_mask": partial(_split_text_mask, "audio text"),
        }
    },
    outputs={"rope": _ROPE, "cross_attn_rope": _ROPE, "proj_out": Gather("video")},
    attention={
        "transformer_blocks.*.attn1": _VideoAttention("video", may_skip=_PERTURBED),
        "transformer_blocks.*.audio_attn1": Attend("audio", may_skip=_PERTURBED),
        "transformer_blocks.*.video_to_audio_attn": _audio_attends_to_video,
        "transformer_blocks.*.audio_to_video_attn": LOCAL,
        "transformer_blocks.*.attn2": partial(_attend_to_text, "text"),
        "transformer_blocks.*.audio_attn2": partial(_attend_to_text, "audio text"),
    },
    blocks={"transformer_blocks.*": Blocks(("video",), returns=("hidden_states", "audio_hidden_states"))},
    guidance=Batched(*_FOR_BOTH, *(f"audio_{name}" for name in _FOR_BOTH), *_FOR_ONE),
    pipelines=("diffusers.pipelines.ltx2", *modular_loops("ltx2", "LTX2")),
)

offer_plan(LTX2VideoTransformer3DModel, PLAN)
register_vae(AutoencoderKLLTX2Video)
