"""How each library makes a model parallel. Each takes a pipeline, and runs in rank processes of its own."""

import functools
import importlib
from unittest.mock import patch

import diffusers
import torch

import wrapper


def stock(pipe, ulysses, ring):
    """Every rank does all of the work: the limit."""


def ours(pipe, ulysses, ring):
    wrapper.parallelize(pipe)


def ours_fp8(pipe, ulysses, ring):
    wrapper.enable_fp8_transfers(wrapper.parallelize(pipe))


_XFUSER_CLASSES = {
    "FluxTransformer2DModel": ("flux", "xFuserFlux1Transformer2DWrapper"),
    "QwenImageTransformer2DModel": ("qwen", "xFuserQwenImageTransformerWrapper"),
    "WanTransformer3DModel": ("wan", "xFuserWanTransformer3DWrapper"),
    "ZImageTransformer2DModel": ("z_image", "xFuserZImageTransformer2DWrapper"),
}


def xfuser(pipe, ulysses, ring):
    from xfuser import xFuserArgs
    from xfuser.core.distributed import get_runtime_state, initialize_runtime_state
    from xfuser.model_executor.layers import usp
    from yunchang.globals import PROCESS_GROUP

    usp.PROCESS_GROUP = PROCESS_GROUP  # Left unset where there is no GPU.
    model = pipe.transformer
    _lend_flash_attention_to_the_cpu()
    arguments = xFuserArgs(model="random", ulysses_degree=ulysses, ring_degree=ring, attention_backend="sdpa_flash")
    initialize_runtime_state(pipe, arguments.create_config()[0])
    get_runtime_state().max_condition_sequence_length = 0  # Its FLUX reads this, but uses it only for PipeFusion.
    file, name = _XFUSER_CLASSES[type(model).__name__]
    model_class = getattr(
        importlib.import_module(f"xfuser.model_executor.models.transformers.transformer_{file}"), name
    )
    theirs = model_class(**{key: value for key, value in model.config.items() if not key.startswith("_")})
    theirs.load_state_dict(model.state_dict())
    pipe.transformer = theirs.eval().to(model.device, model.dtype)


def diffusers_own(pipe, ulysses, ring):
    if ring > 1:  # Its Ring refuses the default backend.
        _lend_flash_attention_to_the_cpu()
        pipe.transformer.set_attention_backend("_native_flash")
    # It divides by the number of accelerators.
    with patch.object(torch.accelerator, "device_count", return_value=max(1, torch.cuda.device_count())):
        pipe.transformer.enable_parallelism(
            config=diffusers.ContextParallelConfig(ulysses_degree=ulysses, ring_degree=ring)
        )


def cache_dit(pipe, ulysses, ring, **options):
    from cache_dit import ParallelismConfig
    from cache_dit.distributed import enable_parallelism
    from cache_dit.distributed.core import _templated_ring

    if not torch.cuda.is_available():  # It then merges with torch in place of its Triton kernel.
        _templated_ring.fused_merge_attn_states = None
    _lend_flash_attention_to_the_cpu()
    sizes = {"ring_size": ring} if ring > 1 else {"ulysses_size": ulysses}
    enable_parallelism(pipe.transformer, ParallelismConfig(**sizes, **options))


def cache_dit_async(pipe, ulysses, ring):
    if ring > 1:
        raise NotImplementedError("a Ulysses mode")
    cache_dit(pipe, ulysses, ring, ulysses_async=True)


@functools.cache
def _lend_flash_attention_to_the_cpu():
    """The peers' Ring calls a GPU-only operator. Answer it with the CPU kernel that ours uses."""

    def flash_attention(query, key, value, dropout_p=0.0, is_causal=False, return_debug_mask=False, *, scale=None):
        output, log_sum = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(query, key, value, scale=scale)
        unused = [torch.empty(0) for _ in range(5)]
        return output, log_sum, *unused[:2], query.shape[2], key.shape[2], *unused[2:]

    library = torch.library.Library("aten", "IMPL")
    library.impl("_scaled_dot_product_flash_attention", flash_attention, "CPU")
    return library


# The name in the tables, the function, and the processes that it runs in. Peers patch diffusers for a whole process.
CONTENDERS = {
    "stock": (stock, "ours"),
    "dit-wrapper": (ours, "ours"),
    "xfuser": (xfuser, "xfuser"),
    "diffusers": (diffusers_own, "diffusers"),
    "cache-dit": (cache_dit, "cache-dit"),
    "cache-dit async": (cache_dit_async, "cache-dit async"),
    "dit-wrapper fp8": (ours_fp8, "ours"),
}
