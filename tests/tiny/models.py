"""The models in `wrapper/models`."""

import diffusers
import torch

from harness.tensors import randomise_zeros
from tests.tiny.parts import HEAD_DIM, WIDTH

HEADS = 4
_HEADS = {"num_attention_heads": HEADS, "attention_head_dim": HEAD_DIM}
_CHANNELS = {"in_channels": 4, "out_channels": 4}
_FLUX = {**_HEADS, "num_layers": 1, "num_single_layers": 2, "joint_attention_dim": WIDTH, "axes_dims_rope": (2, 2, 4)}
_COGVIEW = {**_HEADS, **_CHANNELS, "num_layers": 3, "text_embed_dim": WIDTH, "time_embed_dim": 8, "condition_dim": 2}
_HUNYUAN = {**_HEADS, **_CHANNELS, "num_layers": 2, "num_refiner_layers": 1, "text_embed_dim": WIDTH}
_HUNYUAN_VIDEO = {**_HUNYUAN, "num_single_layers": 1, "pooled_projection_dim": 8, "rope_axes_dim": (2, 2, 4)}
_SKYREELS = {**_HEADS, **_CHANNELS, "text_dim": WIDTH, "ffn_dim": 16, "num_layers": 3, "rope_max_seq_len": 32}
_H3 = {
    **_HEADS, "hidden_size": 24, "num_layers": 3, "num_refiner_layers": 1, "ffn_dim": 16, "in_channels": 2,
    "text_dim": WIDTH, "time_embed_hidden_dim": 8, "time_embed_dim": 8, "rope_freq_dim": 1,
}  # fmt: skip
_KANDINSKY = {
    "in_text_dim": WIDTH, "in_text_dim2": 8, "time_dim": 8, "model_dim": HEADS * HEAD_DIM, "ff_dim": 16,
    "num_text_blocks": 1, "num_visual_blocks": 2, "axes_dims": (2, 2, 4),
}  # fmt: skip

CONFIGS = {
    "Krea2Transformer2DModel": {
        **_HEADS, "in_channels": 16, "num_layers": 3, "num_key_value_heads": 2, "intermediate_size": 16,
        "text_hidden_dim": WIDTH, "num_text_layers": 2, "text_num_attention_heads": 2, "text_num_key_value_heads": 2,
        "text_intermediate_size": 16, "num_layerwise_text_blocks": 1, "num_refiner_text_blocks": 1,
        "axes_dims_rope": (2, 2, 4),
    },
    "SD3Transformer2DModel": {
        **_HEADS, **_CHANNELS, "num_layers": 3, "joint_attention_dim": WIDTH, "pooled_projection_dim": 8,
        "caption_projection_dim": HEADS * HEAD_DIM, "pos_embed_max_size": 16, "dual_attention_layers": (0,),
    },
    "LongCatImageTransformer2DModel": _FLUX,
    "OvisImageTransformer2DModel": _FLUX,
    "BriaTransformer2DModel": {**_FLUX, "in_channels": 16},
    "CogView3PlusTransformer2DModel": {**_COGVIEW, "pos_embed_max_size": 16},
    "CogView4Transformer2DModel": _COGVIEW,
    "AuraFlowTransformer2DModel": {
        **_HEADS, **_CHANNELS, "num_mmdit_layers": 1, "num_single_dit_layers": 2, "joint_attention_dim": WIDTH,
        "caption_projection_dim": HEADS * HEAD_DIM, "pos_embed_max_size": 256,
    },
    "PixArtTransformer2DModel": {
        **_HEADS, "num_layers": 3, "cross_attention_dim": HEADS * HEAD_DIM, "caption_channels": WIDTH, "sample_size": 8,
    },
    "HunyuanVideoTransformer3DModel": _HUNYUAN_VIDEO,
    "HunyuanVideo15Transformer3DModel": {
        **_HUNYUAN, "in_channels": 65, "out_channels": 32, "text_embed_2_dim": WIDTH, "image_embed_dim": 8,
        "rope_axes_dim": (2, 2, 4), "task_type": "t2v",
    },
    "HunyuanImageTransformer2DModel": {
        **_HUNYUAN, "num_single_layers": 1, "text_embed_2_dim": WIDTH, "rope_axes_dim": (4, 4),
    },
    "ErnieImageTransformer2DModel": {
        "hidden_size": HEADS * HEAD_DIM, "num_attention_heads": HEADS, "num_layers": 2, "ffn_hidden_size": 16,
        "in_channels": 16, "out_channels": 16, "text_in_dim": WIDTH, "rope_axes_dim": (2, 2, 4),
    },
    "SkyReelsV2Transformer3DModel": _SKYREELS,
    "PAN2Transformer3DModel": {
        **_HEADS, "in_channels": 97, "out_channels": 48, "num_layers": 3, "num_refiner_layers": 1,
        "text_embed_dim": WIDTH, "rope_axes_dim": (2, 2, 4),
    },
    "Flux3Transformer2DModel": {**_FLUX, "axes_dims_rope": (2, 2, 2, 2)},
    "MiniMaxH3Transformer3DModel": {**_H3, "audio_in_channels": 4},
    "CosmosTransformer3DModel": {
        **_CHANNELS, "num_attention_heads": HEADS, "attention_head_dim": 12, "num_layers": 2, "text_embed_dim": WIDTH,
        "adaln_lora_dim": 4, "max_size": (4, 16, 16), "concat_padding_mask": False, "controlnet_block_every_n": 2,
    },
    "LTX2VideoTransformer3DModel": {
        **_HEADS, **_CHANNELS, "cross_attention_dim": HEADS * HEAD_DIM, "audio_in_channels": 4, "audio_out_channels": 4,
        "audio_num_attention_heads": HEADS, "audio_attention_head_dim": 4, "audio_cross_attention_dim": 4 * HEADS,
        "num_layers": 3, "caption_channels": WIDTH, "rope_type": "split", "perturbed_attn": True, "gated_attn": True,
    },
    "MiniMaxH3ImageTransformer2DModel": _H3,
    "Ideogram4Transformer2DModel": {
        **_HEADS, "in_channels": 4, "num_layers": 2, "intermediate_size": 16, "adaln_dim": 8, "llm_features_dim": WIDTH,
        "mrope_section": (2, 1, 1),
    },
    "Ideogram46Transformer2DModel": {
        **_HEADS, "in_channels": 4, "num_layers": 2, "intermediate_size": 16, "adaln_dim": 8, "llm_features_dim": WIDTH,
        "mrope_section": (2, 1, 1), "ref_in_channels": 6,
    },
    "Lumina2Transformer2DModel": {
        "in_channels": 4, "hidden_size": HEADS * HEAD_DIM, "num_layers": 2, "num_refiner_layers": 1, "num_kv_heads": 2,
        "num_attention_heads": HEADS, "multiple_of": 8, "axes_dim_rope": (2, 2, 4), "cap_feat_dim": WIDTH,
    },
    "JoyImageEditTransformer3DModel": {
        "in_channels": 4, "hidden_size": HEADS * HEAD_DIM, "num_attention_heads": HEADS, "text_dim": WIDTH,
        "num_layers": 2, "rope_dim_list": [2, 2, 4], "rope_type": "mrope",
    },
    "EasyAnimateTransformer3DModel": {
        **_CHANNELS, "num_attention_heads": HEADS, "attention_head_dim": 16, "patch_size": 2, "num_layers": 2,
        "mmdit_layers": 1, "time_embed_dim": 8, "text_embed_dim": WIDTH,
    },
    "AnyFlowTransformer3DModel": _SKYREELS,
    "BriaFiboTransformer2DModel": {**_FLUX, "text_encoder_dim": 8},
    "PRXTransformer2DModel": {
        "in_channels": 4, "context_in_dim": WIDTH, "hidden_size": HEADS * HEAD_DIM, "num_heads": HEADS, "depth": 2,
        "axes_dim": [4, 4],
    },
    "HunyuanDiT2DModel": {
        **_HEADS, "in_channels": 4, "patch_size": 2, "hidden_size": HEADS * HEAD_DIM, "num_layers": 4, "text_len": 7,
        "cross_attention_dim": WIDTH, "cross_attention_dim_t5": 8, "pooled_projection_dim": 8, "text_len_t5": 3,
        "use_style_cond_and_image_meta_size": False,
    },
    "DiTTransformer2DModel": {**_HEADS, "num_layers": 2, "sample_size": 10, "num_embeds_ada_norm": 4},
    "AllegroTransformer3DModel": {
        "num_attention_heads": HEADS, "attention_head_dim": 12, "num_layers": 2, "cross_attention_dim": 12 * HEADS,
        "caption_channels": WIDTH,
    },
    "HiDreamImageTransformer2DModel": {
        **_HEADS, **_CHANNELS, "patch_size": 2, "num_layers": 1, "num_single_layers": 1, "caption_channels": [8, WIDTH],
        "text_emb_dim": 8, "axes_dims_rope": (4, 2, 2), "max_resolution": (10, 8), "llama_layers": (0, 1),
    },
    "Cosmos3OmniTransformer": {
        "head_dim": HEAD_DIM, "hidden_size": 24, "intermediate_size": 16, "latent_channel": 4, "patch_latent_dim": 16,
        "num_attention_heads": 6, "num_key_value_heads": 2, "num_hidden_layers": 3, "vocab_size": 128,
        "rope_axes_dim": (2, 1, 1), "sound_gen": True, "sound_dim": 4,
    },
    "Kandinsky5Transformer3DModel": {**_KANDINSKY, "in_visual_dim": 4, "out_visual_dim": 4},
    "Kandinsky6Transformer3DModel": {**_KANDINSKY, "in_visual_dim": 4, "visual_cond": False, "in_audio_dim": 4},
    "HeliosTransformer3DModel": {
        **_HEADS, **_CHANNELS, "text_dim": WIDTH, "ffn_dim": 16, "num_layers": 3, "rope_dim": (2, 2, 4),
        "is_amplify_history": True,
    },
    "ConsisIDTransformer3DModel": {
        **_CHANNELS, "num_attention_heads": 3, "attention_head_dim": 16, "num_layers": 2, "time_embed_dim": 8,
        "text_embed_dim": WIDTH, "max_text_seq_length": 7, "use_rotary_positional_embeddings": True,
        "is_train_face": True, "cross_attn_dim_head": 4, "cross_attn_num_heads": 2, "LFE_id_dim": 4, "LFE_vit_dim": 4,
        "LFE_depth": 1, "LFE_dim_head": 4, "LFE_num_heads": 2, "LFE_num_id_token": 1, "LFE_num_querie": 2,
        "LFE_output_dim": 32, "LFE_num_scale": 1,
    },
    "HunyuanVideoFramepackTransformer3DModel": {
        **_HUNYUAN_VIDEO, "has_image_proj": True, "image_proj_dim": 8, "has_clean_x_embedder": True,
    },
    "JoyImageEditPlusTransformer3DModel": {
        "in_channels": 4, "hidden_size": HEADS * HEAD_DIM, "num_attention_heads": HEADS, "text_dim": WIDTH,
        "num_layers": 2, "rope_dim_list": [2, 2, 4],
    },
    "BriaFibo2Transformer2DModel": {
        "in_channels": 4, "dim": HEADS * HEAD_DIM, "n_heads": HEADS, "n_layers": 2, "n_refiner_layers": 1,
        "cap_feat_dim": WIDTH, "injection_layer_ids": (1,), "perceiver_num_layers": 1, "min_num_gist_tokens": 2,
        "max_num_gist_tokens": 4, "gist_step": 1, "gist_min_text_len": 2, "gist_max_text_len": 5,
        "axes_dims": (2, 2, 4),
    },
    "OmniGenTransformer2DModel": {
        "hidden_size": HEADS * HEAD_DIM, "num_attention_heads": HEADS, "num_key_value_heads": HEADS, "num_layers": 2,
        "intermediate_size": 16, "pad_token_id": 0, "vocab_size": 8, "time_step_dim": 4, "pos_embed_max_size": 16,
        "rope_scaling": {"long_factor": [1, 2, 3, 4], "short_factor": [1, 2, 3, 4]},
    },
}  # fmt: skip


def transformer(name, **changes):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = getattr(diffusers, name)(**CONFIGS[name] | changes).eval()
        randomise_zeros(model)
    return model
