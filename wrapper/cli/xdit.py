"""What people who come from xDiT already type: its flags' nearest equivalents, and its names for settings."""

# Flags that are accepted with this one value, which changes nothing.
HARMLESS_VALUES = {
    **dict.fromkeys(("tensor_parallel_degree", "pipefusion_parallel_degree", "text_encoder_tp_degree"), "1"),
    "output_type": "pil",
}

# A pattern for the names of unsupported flags, and what to do instead. The first match holds.
ALTERNATIVES = {
    "tensor_parallel": "Use --ulysses_degree for speed, and --shard_dit for memory.",
    "pipefusion|pipeline_patch|num_layer_for_pp": "Use --ulysses_degree, which is exact, or --ring_degree.",
    "text_encoder_tp|fp8_t5|fp8_text": "Use --shard_dit, which also shards the text encoders.",
    "teacache": "Use --cache_method fbcache.",
    "output_type": "Results are PNG or MP4 files. For anything else, call wrapper.parallelize(pipe) in a script.",
    "fp8_comms": "--use_fp8_comms scales each token and head, and needs no setting.",
    "gemm|fp8_precision": "Give --model a checkpoint that is already quantised, or --transformer a GGUF file.",
    "attn|attention|vsa|ssta": "Use --attention_backend, which holds for every layer, and --exact_attention_steps.",
    "vae_": "Use --use_parallel_vae or --enable_tiling.",
    "reshard|memory_efficient": "Use --shard_dit, which loads only each rank's part.",
    "low_cpu_mem": "Use --enable_group_cpu_offload alone.",
    "profile": "Use --num_iterations for timings, or torch.profiler in a script.",
    "determinism": "Use `dit-wrapper verify`.",
    "distilled_transformer": "Use --transformer or --lora.",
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
