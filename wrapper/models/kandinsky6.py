"""Kandinsky 6. The audio is short, and stays whole."""

from diffusers import Kandinsky6Transformer3DModel
from torch import Tensor

from ..attention.call import AttentionCall
from ..distributed.layout import Layout
from ..plans.language import LOCAL, Attend, Gather, Plan, Split
from ..plans.registry import offer_plan


def _keep_whole(audio: Tensor | None, layout: Layout) -> Tensor | None:
    if audio is not None and "audio" not in layout.segments:
        layout.define("audio", audio.shape[1], whole=True)
    return audio


def _audio_attends_to_video(call: AttentionCall) -> Tensor:
    return call.across("video", queries=("audio",))


_BLOCKS = "visual_transformer_blocks.*"

PLAN = Plan(
    inputs={_BLOCKS: {"vis": Split("video"), "aud": _keep_whole, "vis_rope": Split("video", dim=0)}},
    outputs={"visual_transformer_blocks.-1": (Gather("video"), _keep_whole)},
    attention={
        f"{_BLOCKS}.video_dec_block.self_attention": Attend("video"),
        f"{_BLOCKS}.audio_dec_block.self_attention": Attend("audio"),
        f"{_BLOCKS}.av_cross_attention": _audio_attends_to_video,
        f"{_BLOCKS}.va_cross_attention": LOCAL,
        f"{_BLOCKS}.**.cross_attention": LOCAL,
        **{f"{kind}_text_transformer_blocks.*.attn": LOCAL for kind in ("video", "audio")},
    },
)
offer_plan(Kandinsky6Transformer3DModel, PLAN)
