"""CogVideoX and Mochi."""

import diffusers

from tests.tiny import parts
from tests.tiny.parts import HEAD_DIM, WIDTH, Case, picture


def _text():
    return {"text_encoder": parts.t5_encoder(), "tokenizer": parts.tokenizer()}


def cogvideox(heads=4, **changes):
    shape = {
        "num_attention_heads": heads, "attention_head_dim": 16, "in_channels": 4, "out_channels": 4, "num_layers": 2,
        "time_embed_dim": 8, "text_embed_dim": WIDTH, "sample_height": 10, "sample_width": 6, "sample_frames": 9,
        "max_text_seq_length": 7, "use_rotary_positional_embeddings": True,
    }  # fmt: skip
    vae = {"block_out_channels": (4,) * 4, "latent_channels": 4, "layers_per_block": 1, "norm_num_groups": 2}
    return {
        "transformer": diffusers.CogVideoXTransformer3DModel(**shape | changes),
        "scheduler": diffusers.CogVideoXDDIMScheduler(prediction_type="v_prediction", clip_sample=False),
        "vae": diffusers.AutoencoderKLCogVideoX(**vae),
        **_text(),
    }


def mochi(heads=4):
    transformer = diffusers.MochiTransformer3DModel(
        num_attention_heads=heads, attention_head_dim=HEAD_DIM, num_layers=2, pooled_projection_dim=16,
        text_embed_dim=WIDTH, time_embed_dim=8,
    )  # fmt: skip
    widths = dict.fromkeys(("encoder_block_out_channels", "decoder_block_out_channels"), (32,) * 4)
    return {
        "transformer": transformer,
        "scheduler": diffusers.FlowMatchEulerDiscreteScheduler(invert_sigmas=True),
        "vae": diffusers.AutoencoderKLMochi(**widths, layers_per_block=(1,) * 5),
        **_text(),
    }


def _video(height, width):
    return [picture(height, width, seed) for seed in range(9)]


_TEXT = {"prompt": "a cat", "negative_prompt": "dull", "max_sequence_length": 7, "num_frames": 9, "guidance_scale": 4.0}
_INPUTS = {**_TEXT, "image": picture, "video": _video, "control_video": _video, "strength": 1.0}
_LEARNED = {"in_channels": 8, "use_learned_positional_embeddings": True}

CASES = {
    "cogvideox": Case("CogVideoXPipeline", cogvideox, _TEXT),
    "cogvideox-2b": Case("CogVideoXPipeline", cogvideox, _TEXT, {"use_rotary_positional_embeddings": False}),
    "cogvideox-i2v": Case("CogVideoXImageToVideoPipeline", cogvideox, _INPUTS, _LEARNED),
    "cogvideox-1.5-i2v": Case(
        "CogVideoXImageToVideoPipeline",
        cogvideox,
        _INPUTS,
        {"in_channels": 8, "patch_size_t": 2, "ofs_embed_dim": 8},
    ),
    "cogvideox-v2v": Case("CogVideoXVideoToVideoPipeline", cogvideox, _INPUTS),
    "cogvideox-control": Case("CogVideoXFunControlPipeline", cogvideox, _INPUTS, {"in_channels": 8}),
    "mochi": Case("MochiPipeline", mochi, {**_TEXT, "num_frames": 13}),
}
