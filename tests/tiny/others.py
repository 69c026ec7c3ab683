"""LTX-Video and ChronoEdit, which also have a `_cp_plan` of diffusers'."""

import diffusers
import torch

from harness.tensors import noise
from tests.tiny import wan
from tests.tiny.parts import HEAD_DIM, WIDTH, Case


def ltx(heads=4):
    transformer = diffusers.LTXVideoTransformer3DModel(
        in_channels=4,
        out_channels=4,
        num_attention_heads=heads,
        attention_head_dim=HEAD_DIM,
        cross_attention_dim=heads * HEAD_DIM,
        num_layers=2,
        caption_channels=WIDTH,
    )
    return {"transformer": transformer, "scheduler": diffusers.FlowMatchEulerDiscreteScheduler()}


_LTX = {
    "prompt_embeds": noise(1, 7, WIDTH),
    "negative_prompt_embeds": noise(1, 7, WIDTH, seed=1),
    "prompt_attention_mask": (torch.arange(7) < 5)[None],
    "negative_prompt_attention_mask": (torch.arange(7) < 2)[None],
    "height": 96,
    "width": 160,
    "num_frames": 33,
}

CASES = {
    "ltx": Case("LTXPipeline", ltx, _LTX),
    "chronoedit": Case(
        "ChronoEditPipeline",
        wan.wan,
        wan.CASES["wan-i2v"].arguments,
        {**wan.CASES["wan-i2v"].settings, "model": diffusers.ChronoEditTransformer3DModel},
    ),
}
