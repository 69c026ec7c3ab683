"""Counts the busiest of eight ranks' FLOPs for the further models, at their real sizes, on the meta device."""

from contextlib import contextmanager, nullcontext
from unittest.mock import patch

import diffusers
import torch
from torch.fx.experimental import _config
from torch.utils.flop_counter import FlopCounterMode

import wrapper
from benchmarks import saved
from harness.simulation import fake_mesh, fake_ranks

RANKS = 8


def blank(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def places(*shape):
    return blank(*shape, dtype=torch.long)


def latent(config, *size, text, width):
    return {
        "hidden_states": blank(1, config.in_channels, *size),
        "encoder_hidden_states": blank(1, text, width),
        "timestep": blank(1),
    }


def minimax_h3(config):
    video, audio, text = 37 * 24 * 42, 414, 512
    total = video + audio + text
    return {
        "hidden_states": blank(1, video, 4 * config.in_channels),
        "audio_hidden_states": blank(1, audio, config.audio_in_channels),
        "encoder_hidden_states": blank(1, text, config.text_dim),
        "timestep": blank(2),
        **{"timestep_indices": places(total), "token_tags": places(total), "position_ids": blank(total, 3)},
        **{"video_indices": places(video), "audio_indices": places(audio), "text_indices": places(text)},
    }


def ltx2(config):
    size = {"num_frames": 16, "height": 16, "width": 24, "audio_num_frames": 126}
    return {
        "hidden_states": blank(1, 16 * 16 * 24, config.in_channels),
        "audio_hidden_states": blank(1, 126, config.audio_in_channels),
        "encoder_hidden_states": blank(1, 1024, config.caption_channels),
        "audio_encoder_hidden_states": blank(1, 1024, config.caption_channels),
        "timestep": blank(1),
        **size,
    }


def krea2(config):
    return {
        "hidden_states": blank(1, 4096, config.in_channels),
        "encoder_hidden_states": blank(1, 512, config.num_text_layers, config.text_hidden_dim),
        "timestep": blank(1),
        "position_ids": blank(4608, 3),
    }


def flux3(config):
    return {
        "hidden_states": blank(1, 4096, config.in_channels),
        "encoder_hidden_states": blank(1, 512, config.joint_attention_dim),
        **{"timestep": blank(1), "img_ids": blank(4096, 4), "txt_ids": blank(512, 4)},
    }


def hunyuan_video(config):
    conditions = {"pooled_projections": blank(1, config.pooled_projection_dim), "guidance": blank(1)}
    arguments = latent(config, 33, 90, 160, text=256, width=config.text_embed_dim)
    return {**arguments, **conditions, "encoder_attention_mask": blank(1, 256)}


def _second_text(config):
    return {
        "encoder_attention_mask": blank(1, 1000),
        "encoder_hidden_states_2": blank(1, 128, config.text_embed_2_dim),
        "encoder_attention_mask_2": blank(1, 128),
    }


def hunyuan_video15(config):
    arguments = latent(config, 31, 45, 80, text=1000, width=config.text_embed_dim)
    return {**arguments, **_second_text(config), "image_embeds": blank(1, 729, config.image_embed_dim)}


def hunyuan_image(config):
    return {**latent(config, 64, 64, text=1000, width=config.text_embed_dim), **_second_text(config)}


def sd3(config):
    arguments = latent(config, 128, 128, text=333, width=config.joint_attention_dim)
    return {**arguments, "pooled_projections": blank(1, config.pooled_projection_dim)}


def cosmos(config):
    return {**latent(config, 16, 88, 160, text=512, width=config.text_embed_dim), "padding_mask": blank(1, 1, 88, 160)}


def cosmos3(config):
    text, grid = 512, (48, 23, 40)
    video = grid[0] * grid[1] * grid[2]
    return {
        **{"input_ids": places(text), "text_indexes": places(text), "position_ids": blank(3, text + video)},
        **{"und_len": text, "sequence_length": text + video, "vision_token_shapes": [grid]},
        "vision_tokens": [blank(1, config.latent_channel, grid[0], 2 * grid[1], 2 * grid[2])],
        **{"vision_sequence_indexes": places(video), "vision_mse_loss_indexes": places(video)},
        **{"vision_timesteps": blank(video), "vision_noisy_frame_indexes": [places(grid[0])]},
    }


def pan2(config):
    return latent(config, 31, 44, 80, text=512, width=config.text_embed_dim)


_SD35_LARGE = {"num_layers": 38, "num_attention_heads": 38, "caption_projection_dim": 2432, "qk_norm": "rms_norm"}
# Each class's defaults are the released model, unless changed here. The sizes are those of its pipeline's defaults.
MODELS = {
    "MiniMax-H3": ("MiniMaxH3Transformer3DModel", {}, minimax_h3),
    "LTX-2": ("LTX2VideoTransformer3DModel", {}, ltx2),
    "Krea 2": ("Krea2Transformer2DModel", {}, krea2),
    "FLUX.3": ("Flux3Transformer2DModel", {}, flux3),
    "HunyuanVideo": ("HunyuanVideoTransformer3DModel", {}, hunyuan_video),
    "HunyuanVideo 1.5": ("HunyuanVideo15Transformer3DModel", {}, hunyuan_video15),
    "SD3.5 Large": ("SD3Transformer2DModel", _SD35_LARGE, sd3),
    "Cosmos 3": ("Cosmos3OmniTransformer", {}, cosmos3),
    "Cosmos 1": ("CosmosTransformer3DModel", {"concat_padding_mask": False}, cosmos),
    "HunyuanImage": ("HunyuanImageTransformer2DModel", {"text_embed_2_dim": 1472}, hunyuan_image),
    "PAN2": ("PAN2Transformer3DModel", {}, pan2),
}


def _no_padding(mask):
    return torch.zeros(mask.shape, dtype=torch.bool) if mask.ndim == 1 else torch.bitwise_not(mask)


@contextmanager
def without_values():
    """Meta tensors have none. So no prompt is padded, every question about a value gets no, and nothing is autocast."""
    with (
        _config.patch(meta_nonzero_assume_all_nonzero=True),
        patch.object(torch.Tensor, "__bool__", lambda _: False),
        patch.object(torch.Tensor, "__invert__", _no_padding),
        patch.object(torch, "autocast", lambda *_, **__: nullcontext()),
    ):
        yield


@torch.no_grad()
def share(name):
    """Eight times the FLOPs of rank 0, which has the longest shards, over those of the stock model."""
    class_name, changes, arguments_for = MODELS[name]
    with torch.device("meta"):
        model = getattr(diffusers, class_name)(**changes).to(torch.bfloat16).eval()

    def count():
        with FlopCounterMode(display=False) as flops, without_values():
            model(**arguments_for(model.config))
        return flops.get_total_flops()

    stock = count()
    with fake_ranks(RANKS), fake_mesh():
        wrapper.parallelize_model(model)
        return RANKS * count() / stock


if __name__ == "__main__":
    saved.update("shares", {name: share(name) for name in MODELS})
