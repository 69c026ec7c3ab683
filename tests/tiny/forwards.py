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

FORWARDS = {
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
