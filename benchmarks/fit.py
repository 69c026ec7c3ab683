"""Counts the denoisers' weights on each rank under `shard_weights`, from the real models' configurations."""

import diffusers
import torch

from benchmarks import saved
from wrapper.memory.sharded_weights import weights_per_rank

RANK_COUNTS = (1, 2, 4, 8)
_WAN_5B = {"num_attention_heads": 24, "num_layers": 30, "ffn_dim": 14336, "in_channels": 48, "out_channels": 48}
_KLEIN_9B = {"num_attention_heads": 32, "num_single_layers": 24, "joint_attention_dim": 12288, "guidance_embeds": False}
_KLEIN_4B = {
    **_KLEIN_9B,
    "num_attention_heads": 24,
    "num_layers": 5,
    "num_single_layers": 20,
    "joint_attention_dim": 7680,
}
_SDXL = {
    "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
    "up_block_types": ("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
    "block_out_channels": (320, 640, 1280), "attention_head_dim": (5, 10, 20), "cross_attention_dim": 2048,
    "transformer_layers_per_block": (1, 2, 10), "use_linear_projection": True, "addition_embed_type": "text_time",
    "addition_time_embed_dim": 256, "projection_class_embeddings_input_dim": 2816,
}  # fmt: skip
# The class, how the released model differs from its defaults, and how many such denoisers a pipeline has.
MODELS = {
    "FLUX.1-dev": ("FluxTransformer2DModel", {"guidance_embeds": True}, 1),
    "Chroma": ("ChromaTransformer2DModel", {}, 1),
    "FLUX.2-dev": ("Flux2Transformer2DModel", {}, 1),
    "FLUX.2 Klein 9B": ("Flux2Transformer2DModel", _KLEIN_9B, 1),
    "FLUX.2 Klein 4B": ("Flux2Transformer2DModel", _KLEIN_4B, 1),
    "Qwen-Image": ("QwenImageTransformer2DModel", {}, 1),
    "Qwen-Image 2.1": ("QwenImage21Transformer2DModel", {}, 1),
    "Wan 2.1 1.3B": ("WanTransformer3DModel", {"num_attention_heads": 12, "num_layers": 30, "ffn_dim": 8960}, 1),
    "Wan 2.1 14B": ("WanTransformer3DModel", {}, 1),
    "Wan 2.2 5B": ("WanTransformer3DModel", _WAN_5B, 1),
    "Wan 2.2 A14B, both experts": ("WanTransformer3DModel", {}, 2),
    "Z-Image": ("ZImageTransformer2DModel", {}, 1),
    "CogVideoX 5B": ("CogVideoXTransformer3DModel", {"num_attention_heads": 48, "num_layers": 42}, 1),
    "Mochi": ("MochiTransformer3DModel", {}, 1),
    "SDXL": ("UNet2DConditionModel", _SDXL, 1),
}


def main():
    for name, (class_name, config, copies) in MODELS.items():
        with torch.device("meta"):
            model = getattr(diffusers, class_name)(**config)
        gigabytes = [2 * copies * weights_per_rank(model, ranks) / 1e9 for ranks in RANK_COUNTS]
        print(name, *(f"{size:.1f}" for size in gigabytes))
        saved.update("fit", {name: gigabytes})


if __name__ == "__main__":
    main()
