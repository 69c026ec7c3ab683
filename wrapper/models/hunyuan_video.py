"""HunyuanVideo.

One image-to-video variant tells the first frame's tokens by their count, so a rank gets the same part of each frame.
"""

from diffusers import HunyuanVideoTransformer3DModel

from ..distributed.layout import Layout
from ..plans.language import (
    LOCAL,
    Arguments,
    Attend,
    Blocks,
    Gather,
    Plan,
    Rule,
    Split,
    TwoCalls,
    with_output_channels,
)
from ..plans.registry import offer_plan


def _split_every_frame(model: HunyuanVideoTransformer3DModel, arguments: Arguments, layout: Layout) -> None:
    (frames, height, width), patch = arguments["hidden_states"].shape[2:], model.config.patch_size
    frames //= model.config.patch_size_t
    rows = frames if model.config.image_condition_type == "token_replace" else 1
    layout.define("video", frames * (height // patch) * (width // patch), rows=rows)
    layout.notes["frames"] = frames


def _first_frame_tokens(count: int, layout: Layout) -> int:
    return layout.held("video") // layout.notes["frames"]


_TOKEN_COUNT = 6  # Its position among a block's arguments. The other variants take it into `*args`.
_BLOCKS = ("transformer_blocks.*", "single_transformer_blocks.*")
_INPUTS: dict[str | int, Rule] = {
    "hidden_states": Split("video"),
    "encoder_hidden_states": Split("text"),
    _TOKEN_COUNT: _first_frame_tokens,
}

PLAN = Plan(
    prepare=_split_every_frame,
    inputs=dict.fromkeys(_BLOCKS, _INPUTS),
    outputs={"rope": Split("video", dim=0), "proj_out": Gather("video")},
    attention={**{f"{blocks}.attn": Attend("video", "text") for blocks in _BLOCKS}, "context_embedder.**.attn": LOCAL},
    blocks=dict.fromkeys(_BLOCKS, Blocks(("video",), returns=("hidden_states", "encoder_hidden_states"))),
    guidance=TwoCalls(with_output_channels),
    pipelines=tuple(f"diffusers.pipelines.hunyuan_video.pipeline_hunyuan_video{name}" for name in ("", "_image2video")),
)

offer_plan(HunyuanVideoTransformer3DModel, PLAN)
