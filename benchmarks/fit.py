"""Projects the layout and the placement of the main models on common machines, from their real configurations."""

import functools
from dataclasses import replace

import diffusers
import torch
import transformers

from benchmarks import saved
from wrapper.costs import ASSUMED
from wrapper.engine.layouts import best_fitting, placement_on
from wrapper.memory.activations import Demand
from wrapper.memory.blocks import size_in, slots_of
from wrapper.memory.fitting import unwrapped_parts
from wrapper.memory.mapped import empty_from
from wrapper.memory.survey import geometry_of
from wrapper.plans.sizes import workload_of
from wrapper.wrapping.division import plan_of

_PCIE, _NVLINK = ASSUMED["4090, PCIe 4 x16"], ASSUMED["H100, NVLink"]
# A card of "24 GB" has 24 GiB, of which the driver, NCCL and a screen take about one.
MACHINES = {
    f"{count} x {size} GB": (_NVLINK if size == 80 else _PCIE).times(count, (size - 1) * 2**30)
    for count, size in ((2, 16), (2, 24), (4, 24), (8, 80))
}


def _language_model(width, feed_forward, layers, heads, key_heads, words):
    sizes = {"hidden_size": width, "intermediate_size": feed_forward, "num_hidden_layers": layers, "vocab_size": words}
    return {**sizes, "num_attention_heads": heads, "num_key_value_heads": key_heads, "head_dim": 128}


def _clip(width, layers):
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": layers}
    return "CLIPTextModel", {**sizes, "num_attention_heads": width // 64}


def _picture_vae(kind, channels):
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    return kind, {
        **blocks,
        "block_out_channels": (128, 256, 512, 512),
        "layers_per_block": 2,
        "latent_channels": channels,
    }


# Each component's class, and how the released one differs from its defaults.
_XXL = {"d_model": 4096, "d_ff": 10240, "num_layers": 24, "num_heads": 64, "feed_forward_proj": "gated-gelu"}
_QWEN_VL = {
    "text_config": _language_model(3584, 18944, 28, 28, 4, 152064),
    "vision_config": {"hidden_size": 1280, "intermediate_size": 3420, "out_hidden_size": 3584},
}
_QWEN3_4B = "Qwen3Model", _language_model(2560, 9728, 36, 32, 8, 151936)
_KLEIN = {"num_attention_heads": 32, "num_single_layers": 24, "joint_attention_dim": 12288, "guidance_embeds": False}
_SDXL = {
    "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
    "up_block_types": ("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
    "block_out_channels": (320, 640, 1280), "attention_head_dim": (5, 10, 20), "cross_attention_dim": 2048,
    "transformer_layers_per_block": (1, 2, 10), "use_linear_projection": True, "addition_embed_type": "text_time",
    "addition_time_embed_dim": 256, "projection_class_embeddings_input_dim": 2816,
}  # fmt: skip
_FLUX = {
    "transformer": ("FluxTransformer2DModel", {"guidance_embeds": True}),
    "text_encoder": _clip(768, 12),
    "text_encoder_2": ("T5EncoderModel", _XXL),
    "vae": _picture_vae("AutoencoderKL", 16),
}
_FLUX2 = {
    "transformer": ("Flux2Transformer2DModel", {}),
    "text_encoder": ("MistralForCausalLM", _language_model(5120, 32768, 40, 32, 8, 131072)),
    "vae": _picture_vae("AutoencoderKLFlux2", 32),
}
_QWEN = {
    "transformer": ("QwenImageTransformer2DModel", {}),
    "text_encoder": ("Qwen2_5_VLForConditionalGeneration", _QWEN_VL),
    "vae": ("AutoencoderKLQwenImage", {}),
}
_WAN = {
    "transformer": ("WanTransformer3DModel", {}),
    "text_encoder": ("UMT5EncoderModel", {**_XXL, "vocab_size": 256384}),
    "vae": ("AutoencoderKLWan", {}),
}
_WAN_1B = {"num_attention_heads": 12, "num_layers": 30, "ffn_dim": 8960}
_PICTURE, _VIDEO = Demand(1024, 1024, text=512), Demand(480, 832, 81, text=512)
# The components, the call, whether it is guided, and any quantising.
MODELS = {
    "FLUX.1-dev": (_FLUX, _PICTURE, False, None),
    "FLUX.2-dev": (_FLUX2, _PICTURE, False, None),
    "FLUX.2 Klein 9B": (
        _FLUX2
        | {
            "transformer": ("Flux2Transformer2DModel", _KLEIN),
            "text_encoder": ("Qwen3ForCausalLM", _language_model(4096, 12288, 36, 32, 8, 151936)),
        },
        _PICTURE,
        False,
        None,
    ),
    "Qwen-Image": (_QWEN, _PICTURE, True, None),
    "Wan 2.1 1.3B": (_WAN | {"transformer": ("WanTransformer3DModel", _WAN_1B)}, _VIDEO, True, None),
    "Wan 2.1 14B": (_WAN, _VIDEO, True, None),
    "Wan 2.2 A14B": (_WAN | {"transformer_2": _WAN["transformer"]}, _VIDEO, True, None),
    "Wan 2.2 A14B, `--quantize fp8`": (_WAN | {"transformer_2": _WAN["transformer"]}, _VIDEO, True, "fp8"),
    "Z-Image-Turbo": (
        {"transformer": ("ZImageTransformer2DModel", {}), "text_encoder": _QWEN3_4B, "vae": _FLUX["vae"]},
        _PICTURE,
        False,
        None,
    ),
    "SDXL": (
        {
            "unet": ("UNet2DConditionModel", _SDXL),
            "text_encoder": _clip(768, 12),
            "text_encoder_2": _clip(1280, 32),
            "vae": _picture_vae("AutoencoderKL", 4),
        },
        _PICTURE,
        True,
        None,
    ),
}


def _empty(name, class_name, config, quantize):
    model_class = getattr(diffusers, class_name, None) or getattr(transformers, class_name)
    dtype = torch.float32 if class_name == "AutoencoderKLWan" else torch.bfloat16
    return empty_from(model_class, config, dtype, quantize if name.startswith("transformer") else None)


def project(components, demand, is_guided, quantize):
    models = {name: _empty(name, *component, quantize) for name, component in components.items()}
    parts, geometry = unwrapped_parts(models), geometry_of(models)
    tokens = geometry.tokens(demand.height, demand.width, demand.frames)
    workload = replace(workload_of(geometry.denoiser, plan_of(geometry.denoiser), tokens), guided=is_guided)
    cells = {"host": sum(size_in(slots_of(model)) for model in models.values())}
    for title, hardware in MACHINES.items():
        placed = functools.partial(placement_on, parts, demand, hardware, can_shard=not quantize)
        degrees = best_fitting(workload, hardware, placed)
        placement = placed(degrees, hardware.rooms[0])
        share = f" {placement.streamed_blocks}/{placement.blocks}" * (placement.kind == "streamed")
        cells[title] = f"{replace(degrees, data_parallel_degree=1)}: {placement.kind}{share}"
    return cells


def main():
    for name, model in MODELS.items():
        print(name, cells := project(*model))
        saved.update("fit", {name: cells})


if __name__ == "__main__":
    main()
