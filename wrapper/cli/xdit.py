"""What people who come from xDiT already type: its models' names and defaults, and its flags' nearest equivalents."""

from typing import Any


def _defaults(height: int | None, width: int | None, steps: int, guidance: float, **more: Any) -> dict[str, Any]:
    return {"height": height, "width": width, "num_inference_steps": steps, "guidance_scale": guidance, **more}


_KONTEXT = _defaults(1024, 1024, 50, 2.5, max_sequence_length=256)
_KLEIN = _defaults(2048, 2048, 9, 1.0)
_QWEN = _defaults(928, 1664, 50, 0.0)
_QWEN_EDIT = _defaults(None, None, 50, 4.0, negative_prompt=[" "])
_WAN_T2V = _defaults(720, 1280, 40, 3.5, num_frames=81, flow_shift=12.0)
_WAN_I2V = _WAN_T2V | {"flow_shift": 5.0}
_WAN_TI2V = _defaults(736, 1280, 50, 5.0, num_frames=121, flow_shift=5.0, fps=24)
_WAN_VACE = _defaults(720, 1280, 30, 5.0, num_frames=81)

# Each alias, with its hub id and its defaults.
MODELS = {
    "FLUX.1-dev": ("black-forest-labs/FLUX.1-dev", _defaults(1024, 1024, 50, 3.5, max_sequence_length=512)),
    "FLUX.1-Kontext-dev": ("black-forest-labs/FLUX.1-Kontext-dev", _KONTEXT),
    "FLUX.2-dev": ("black-forest-labs/FLUX.2-dev", _defaults(1024, 1024, 28, 4.0, max_sequence_length=256)),
    "FLUX.2-klein-9B": ("black-forest-labs/FLUX.2-klein-9B", _KLEIN),
    "FLUX.2-klein-4B": ("black-forest-labs/FLUX.2-klein-4B", _KLEIN),
    "Qwen-Image": ("Qwen/Qwen-Image", _QWEN),
    "Qwen-Image-2512": ("Qwen/Qwen-Image-2512", _QWEN),
    "Qwen-Image-Edit": ("Qwen/Qwen-Image-Edit", _QWEN_EDIT),
    "Qwen-Image-Edit-2509": ("Qwen/Qwen-Image-Edit-2509", _QWEN_EDIT),
    "Qwen-Image-Edit-2511": ("Qwen/Qwen-Image-Edit-2511", _QWEN_EDIT),
    "Wan2.1-T2V": ("Wan-AI/Wan2.1-T2V-14B-Diffusers", _WAN_T2V),
    "Wan2.2-T2V": ("Wan-AI/Wan2.2-T2V-A14B-Diffusers", _WAN_T2V),
    "Wan2.1-I2V": ("Wan-AI/Wan2.1-I2V-14B-720P-Diffusers", _WAN_I2V),
    "Wan2.2-I2V": ("Wan-AI/Wan2.2-I2V-A14B-Diffusers", _WAN_I2V),
    "Wan2.2-TI2V": ("Wan-AI/Wan2.2-TI2V-5B-Diffusers", _WAN_TI2V),
    "Wan2.1-VACE-14B": ("Wan-AI/Wan2.1-VACE-14B-diffusers", _WAN_VACE),
    "Wan2.1-VACE-1.3B": ("Wan-AI/Wan2.1-VACE-1.3B-diffusers", _WAN_VACE),
    "Z-Image": ("Tongyi-MAI/Z-Image", _defaults(1024, 1024, 50, 4.0)),
    "Z-Image-Turbo": ("Tongyi-MAI/Z-Image-Turbo", _defaults(1024, 1024, 9, 0.0)),
}

# Flags that are accepted with this one value, which changes nothing.
HARMLESS_VALUES = {
    **dict.fromkeys(("tensor_parallel_degree", "pipefusion_parallel_degree", "text_encoder_tp_degree"), "1"),
    "batch_size": "1",
    "output_type": "pil",
}

# A pattern for the names of unsupported flags, and what to do instead. The first match holds.
ALTERNATIVES = {
    "tensor_parallel": "Use --ulysses_degree for speed, and --shard_dit for memory.",
    "pipefusion|pipeline_patch|num_layer_for_pp": "Use --ulysses_degree, which is exact, or --ring_degree.",
    "text_encoder_tp|fp8_t5|fp8_text": "Use --shard_dit, which also shards the text encoders.",
    "teacache": "Use --cache_method fbcache.",
    "batch_size": "Each prompt is a call of its own. Use --data_parallel_degree to work on several at once.",
    "output_type": "Results are PNG or MP4 files. For anything else, call wrapper.parallelize(pipe) in a script.",
    "fp8_comms": "--use_fp8_comms scales each token and head, and needs no setting.",
    "gemm|fp8_precision": "Give --model a checkpoint that is already quantised.",
    "attn|attention|vsa|ssta": "Use --attention_backend, which holds for every layer and step.",
    "vae_": "Use --use_parallel_vae or --enable_tiling.",
    "reshard|memory_efficient": "Use --shard_dit, which loads only each rank's part.",
    "low_cpu_mem": "Use --enable_group_cpu_offload alone.",
    "profile": "Use --num_iterations for timings, or torch.profiler in a script.",
    "determinism": "Use `dit-wrapper verify`.",
    "distilled_transformer": "Use --lora, or give --model a folder that has those weights.",
    "use_ray|ray_world": "Use --nnodes, or run the command under torchrun.",
}

ATTENTION_BACKENDS = {
    "sdpa": "native", "sdpa_math": "_native_math", "sdpa_efficient": "_native_efficient", "sdpa_flash": "_native_flash",
    "cudnn": "_native_cudnn", "flash_3": "_flash_3", "flash_4": "flash_4_hub",
}  # fmt: skip

# cache-dit's names for the settings of a cache.
CACHE_KEYS = {
    "Fn_compute_blocks": "first_blocks", "Bn_compute_blocks": "last_blocks", "residual_diff_threshold": "threshold",
    "max_warmup_steps": "warmup_steps", "taylorseer_order": "taylor_order",
}  # fmt: skip
