"""One forward of each model, or variant, that has no tiny pipeline."""

from dataclasses import dataclass

import torch

from harness.tensors import noise
from tests.tiny.models import HEADS, transformer
from tests.tiny.parts import HEAD_DIM, WIDTH


@dataclass
class Forward:
    model: str
    changes: dict
    arguments: dict

    def build(self):
        return transformer(self.model, **self.changes)


_TIME = torch.tensor([0.5])
_LATENT = {"hidden_states": noise(1, 4, 4, 10, 6), "encoder_hidden_states": noise(1, 7, WIDTH), "timestep": _TIME}
_ORDER = torch.randperm(29, generator=torch.Generator().manual_seed(0))
_IMAGE = {**_LATENT, "hidden_states": noise(1, 4, 10, 6)}
_PADDED = torch.arange(7) < torch.tensor([[5], [2]])
_TWO_IMAGES = {"hidden_states": noise(2, 4, 10, 6), "encoder_hidden_states": noise(2, 7, WIDTH), "timestep": noise(2)}
_PACKED = {
    "encoder_hidden_states": noise(1, 7, WIDTH),
    "timestep": torch.tensor([0.2, 0.7]),
    "timestep_indices": _ORDER % 2,
    "token_tags": _ORDER % 3,
    "position_ids": 3 * noise(29, 3),
    "text_indices": _ORDER[22:],
}
_ANGLES = noise(15, HEAD_DIM)
_PLACES = [axis[None] for axis in torch.cartesian_prod(*map(torch.arange, (4, 5, 3))).T]

_FRAMES_LAST = {"hidden_states": noise(1, 2, 10, 6, 4), "pooled_projections": noise(1, 8)}


def _history(frames, first):
    return noise(1, 4, frames, 16, 8, seed=frames), torch.arange(first, first + frames)[None]


(_SHORT, _SHORT_AT), (_MID, _MID_AT), (_LONG, _LONG_AT) = _history(1, 6), _history(2, 4), _history(4, 0)
_WITH_HISTORY = {**_LATENT, "hidden_states": noise(1, 4, 2, 16, 8)}
_IDEOGRAM46 = {
    "hidden_states": noise(1, 29, 4),
    "encoder_hidden_states": noise(1, 7, WIDTH),
    "reference_hidden_states": noise(1, 13, 6),
    "timestep": _ORDER[None] / 29,
    "position_ids": torch.stack([_ORDER, _ORDER % 5, _ORDER % 3], 1)[None],
    "segment_ids": (torch.arange(29) > 2).long()[None],
    "indicator": torch.tensor([[3] * 7 + [5] * 6 + [2] * 16]),  # text, a reference, and the picture
}

FORWARDS = {
    "kandinsky": Forward(
        "Kandinsky5Transformer3DModel",
        {},
        {
            **_LATENT,
            **_FRAMES_LAST,
            "visual_rope_pos": [torch.arange(size) for size in (2, 5, 3)],
            "text_rope_pos": torch.arange(7),
        },
    ),
    "kandinsky6": Forward(
        "Kandinsky6Transformer3DModel",
        {},
        {**_LATENT, **_FRAMES_LAST, "audio_hidden_states": noise(1, 10, 4), "encoder_attention_mask": _PADDED[:1]},
    ),
    "helios": Forward(
        "HeliosTransformer3DModel",
        {},
        {
            **_WITH_HISTORY,
            **{"latents_history_short": _SHORT, "indices_latents_history_short": _SHORT_AT},
            **{"latents_history_mid": _MID, "indices_latents_history_mid": _MID_AT},
        },
    ),
    "hunyuan_video_framepack": Forward(
        "HunyuanVideoFramepackTransformer3DModel",
        {},
        {
            **_WITH_HISTORY,
            **{"encoder_attention_mask": _PADDED[:1], "pooled_projections": noise(1, 8), "guidance": _TIME},
            **{"image_embeds": noise(1, 3, 8), "indices_latents": torch.arange(7, 9)},
            **{"latents_clean": _SHORT, "indices_latents_clean": _SHORT_AT[0]},
            **{"latents_history_2x": _MID, "indices_latents_history_2x": _MID_AT[0]},
            **{"latents_history_4x": _LONG, "indices_latents_history_4x": _LONG_AT[0]},
        },
    ),
    "consisid": Forward(
        "ConsisIDTransformer3DModel",
        {},
        {
            **_LATENT,
            "image_rotary_emb": (noise(60, 16).cos(), noise(60, 16).sin()),
            **{"id_cond": noise(1, 4), "id_vit_hidden": [noise(1, 3, 4)]},
        },
    ),
    "joyimage_edit_plus": Forward(
        "JoyImageEditPlusTransformer3DModel",
        {},
        {
            **_TWO_IMAGES,
            "hidden_states": noise(2, 19, 4, 1, 2, 2),
            "encoder_hidden_states_mask": _PADDED,
            "shape_list": [[(1, 5, 3), (1, 2, 2)], [(1, 5, 3)]],
        },
    ),
    "bria_fibo2": Forward(
        "BriaFibo2Transformer2DModel",
        {},
        {
            **_TWO_IMAGES,
            "encoder_hidden_states": noise(2, 2, 7, WIDTH),
            "encoder_attention_mask": _PADDED,
            "context_latents": [noise(2, 4, 4, 4)],
        },
    ),
    "hunyuan_video": Forward(
        "HunyuanVideoTransformer3DModel",
        {"image_condition_type": "token_replace"},
        {
            **_LATENT,
            "timestep": 900 * _TIME,
            "encoder_attention_mask": torch.ones(1, 7),
            "pooled_projections": noise(1, 8),
            "guidance": _TIME,
        },
    ),
    "skyreels_v2": Forward(
        "SkyReelsV2Transformer3DModel",
        {"num_frame_per_block": 2},
        {**_LATENT, "timestep": 900 * noise(1, 4).sigmoid(), "enable_diffusion_forcing": True},
    ),
    "cosmos": Forward(
        "CosmosTransformer3DModel",
        {},
        {**_LATENT, "timestep": noise(1, 1, 4, 1, 1), "block_controlnet_hidden_states": [noise(1, 60, HEADS * 12)]},
    ),
    "pan2": Forward("PAN2Transformer3DModel", {"in_channels": 4}, _LATENT),
    "flux3": Forward(
        "Flux3Transformer2DModel",
        {},
        {
            **_LATENT,
            "hidden_states": noise(1, 15, 128),
            "img_ids": 3 * noise(15, 4),
            "txt_ids": 3 * noise(7, 4, seed=1),
            "image_cond_hidden_states": noise(1, 11, 128, seed=2),
            "image_cond_ids": 3 * noise(11, 4, seed=3),
        },
    ),
    "minimax_h3": Forward(
        "MiniMaxH3Transformer3DModel",
        {},
        {
            **_PACKED,
            "hidden_states": noise(1, 17, 8),
            "audio_hidden_states": noise(1, 5, 4),
            "video_indices": _ORDER[:17],
            "audio_indices": _ORDER[17:22],
        },
    ),
    "minimax_h3_image": Forward(
        "MiniMaxH3ImageTransformer2DModel",
        {},
        {**_PACKED, "hidden_states": noise(1, 22, 8), "image_indices": _ORDER[:22], "pdd_step_index": 1},
    ),
    "ltx2": Forward(
        "LTX2VideoTransformer3DModel",
        {},
        {
            "hidden_states": noise(1, 30, 4),
            "audio_hidden_states": noise(1, 10, 4, seed=1),
            "encoder_hidden_states": noise(1, 7, WIDTH),
            "audio_encoder_hidden_states": noise(1, 7, WIDTH, seed=1),
            "encoder_attention_mask": _PADDED[:1],
            "timestep": 900 * noise(1, 30).sigmoid(),
            "audio_timestep": 900 * _TIME,
            "video_self_attention_mask": noise(1, 30, 30) > -0.5,
            "spatio_temporal_guidance_blocks": [1],
            **{"num_frames": 2, "height": 5, "width": 3, "audio_num_frames": 10},
        },
    ),
    "ideogram4": Forward(
        "Ideogram4Transformer2DModel",
        {},
        {
            "hidden_states": noise(1, 29, 4),
            "encoder_hidden_states": noise(1, 29, WIDTH),
            "timestep": _TIME,
            "position_ids": torch.stack([_ORDER, _ORDER % 5, _ORDER % 3], 1)[None],
            "segment_ids": (torch.arange(29) > 2).long()[None],
            "indicator": (2 + (torch.arange(29) < 7).long())[None],
        },
    ),
    "ideogram4_6": Forward("Ideogram46Transformer2DModel", {}, _IDEOGRAM46),
    "lumina2": Forward("Lumina2Transformer2DModel", {}, {**_TWO_IMAGES, "encoder_attention_mask": _PADDED}),
    "joyimage": Forward("JoyImageEditTransformer3DModel", {}, _LATENT),
    "easyanimate": Forward("EasyAnimateTransformer3DModel", {}, _LATENT),
    "anyflow": Forward(
        "AnyFlowTransformer3DModel",
        {},
        {**_LATENT, "timestep": 900 * noise(1, 4).sigmoid(), "r_timestep": 500 * noise(1, 4).sigmoid()},
    ),
    "bria_fibo": Forward(
        "BriaFiboTransformer2DModel",
        {},
        {
            **_LATENT,
            "hidden_states": noise(1, 15, 64),
            "text_encoder_layers": list(noise(3, 1, 7, 8)),
            "img_ids": 3 * noise(15, 3),
            "txt_ids": 3 * noise(7, 3, seed=1),
            "joint_attention_kwargs": {"attention_mask": noise(1, 1, 22, 22)},
        },
    ),
    "prx": Forward("PRXTransformer2DModel", {}, {**_TWO_IMAGES, "attention_mask": _PADDED}),
    "hunyuan": Forward(
        "HunyuanDiT2DModel",
        {},
        {
            **_IMAGE,
            "text_embedding_mask": _PADDED[:1],
            "encoder_hidden_states_t5": noise(1, 3, 8),
            "text_embedding_mask_t5": _PADDED[1:, :3],
            "image_rotary_emb": (_ANGLES.cos(), _ANGLES.sin()),
        },
    ),
    "dit": Forward(
        "DiTTransformer2DModel",
        {},
        {"hidden_states": noise(1, 4, 10, 10), "timestep": _TIME, "class_labels": torch.tensor([1])},
    ),
    "allegro": Forward(
        "AllegroTransformer3DModel",
        {},
        {
            **_LATENT,
            "image_rotary_emb": ([(noise(5, 4, seed=i).cos(), noise(5, 4, seed=i).sin()) for i in range(3)], _PLACES),
        },
    ),
    "hidream_image": Forward(
        "HiDreamImageTransformer2DModel",
        {},
        {
            "hidden_states": noise(1, 4, 10, 6),
            "timesteps": _TIME,
            "encoder_hidden_states_t5": noise(1, 3, 8),
            "encoder_hidden_states_llama3": noise(2, 1, 7, WIDTH),
            "pooled_embeds": noise(1, 8),
        },
    ),
    "omnigen": Forward(
        "OmniGenTransformer2DModel",
        {},
        {
            "hidden_states": noise(1, 4, 10, 6),
            "timestep": _TIME,
            "input_ids": torch.arange(7)[None],
            "input_img_latents": [],
            "input_image_sizes": {},
            "attention_mask": torch.ones(1, 23, 23).tril(),
            "position_ids": torch.arange(23)[None],
        },
    ),
}
