"""Projects the layout, the placement and the time of the main models, from their real configurations."""

import json
import tempfile
from dataclasses import replace
from pathlib import Path

import diffusers
import torch
import transformers

import wrapper.families  # noqa: F401 (registers the plans)
from benchmarks import saved
from wrapper.costs import CARDS
from wrapper.engine.layouts import Layouts, with_quantising
from wrapper.loading.component import Component
from wrapper.loading.files import Folder
from wrapper.memory.blocks import size_in, slots_of
from wrapper.memory.survey import geometry_of, unwrapped_parts
from wrapper.plans.geometry import Demand
from wrapper.plans.sizes import workload_of
from wrapper.wrapping.division import plan_of

# A card of "24 GB" has 24 GiB, of which the driver, NCCL and a screen take about one.
MACHINES = {
    f"{count} x {size} GB": CARDS[card].times(count, (size - 1) * 2**30)
    for count, size, card in ((2, 16, "4090"), (2, 24, "4090"), (4, 24, "4090"), (8, 40, "a100-40"), (8, 80, "h100"))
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
# The components, the call, whether it is guided, any quantising, and how many results wait.
MODELS = {
    "FLUX.1-dev": (_FLUX, _PICTURE, False, None),
    "FLUX.1-dev, `--quantize fp8`": (_FLUX, _PICTURE, False, "fp8"),
    "FLUX.2-dev": (_FLUX2, _PICTURE, False, None),
    "FLUX.2-dev, eight seeds": (_FLUX2, _PICTURE, False, None, 8),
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


# Each publisher's usual number of steps.
STEPS = {"FLUX.1-dev": 28, "FLUX.2-dev": 28, "FLUX.2 Klein 9B": 4, "Z-Image-Turbo": 8, "Wan 2.2": 40}


def _empty(name, class_name, config, quantize):
    model_class = getattr(diffusers, class_name, None) or getattr(transformers, class_name)
    dtype = torch.float32 if class_name == "AutoencoderKLWan" else torch.bfloat16
    quantize = quantize if name.startswith("transformer") else None
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        return Component(name, class_name, model_class, Folder(folder, "", None), dtype, quantize=quantize).empty


def layouts_for(components, demand, is_guided, quantize, results=1):
    models = {name: _empty(name, *component, quantize) for name, component in components.items()}
    models["vae"].use_slicing = True  # as the engine has it
    denoiser = (geometry := geometry_of(models)).denoiser
    workload = workload_of(denoiser, plan_of(denoiser), demand.result_tokens(geometry))
    workload = with_quantising(replace(workload, guided=is_guided, prompts=results), denoiser)
    return Layouts(workload, demand, unwrapped_parts(models), can_shard=not quantize)


def project(name, layouts):
    steps = next((steps for start, steps in STEPS.items() if name.startswith(start)), 50)
    cells = {"host": sum(size_in(slots_of(parts.model)) for parts in layouts.parts.values()), "steps": steps}
    for title, hardware in MACHINES.items():
        choice = layouts.best(hardware, may_batch=True)
        placement, time = layouts.placement(choice, hardware), layouts.project(choice, hardware, steps)
        share = f" {placement.streamed_blocks}/{placement.blocks}" if placement.kind == "streamed" else ""
        degrees = choice.degrees if layouts.workload.prompts > 1 else replace(choice.degrees, data_parallel_degree=1)
        batches = f", batches of {choice.batch}" if choice.batch > 1 else ""
        cells[title] = {
            "placement": f"{degrees}{batches}: {placement.kind}{share}",
            "bytes": placement.step_bytes,
            "seconds": time.seconds,
            "fraction": time.fraction,
            "offloaded": time.offloaded,
        }
    return cells


def main():
    for name, model in MODELS.items():
        print(name, cells := project(name, layouts_for(*model)))
        saved.update("fit", {name: cells})


if __name__ == "__main__":
    main()
