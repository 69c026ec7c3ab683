"""A card's three fused attention kernels, with what each refuses and its own shape of log-sum-exp."""

import torch
from torch.nn.functional import pad

from harness import card

_library = torch.library.Library("aten", "IMPL")


def install():
    for name, kernel in (("flash", _flash), ("efficient", _efficient), ("cudnn", _cudnn)):
        _library.impl(f"_scaled_dot_product_{name}_attention", kernel, "CUDA")
    torch._C._can_use_flash_attention = lambda asked, _: asked.attn_mask is None and _is_half(asked.query)
    torch._C._can_use_cudnn_attention = lambda asked, _: _is_half(asked.query) and asked.query.shape[-1] % 8 == 0
    torch._C._can_use_mem_efficient_attention = lambda asked, _: _is_aligned(asked.query)


def _flash(query, key, value, dropout_p=0.0, is_causal=False, return_debug_mask=False, *, scale=None):
    _require(_is_half(query), "FlashAttention only supports fp16 and bf16")
    _require(query.shape[-1] % 8 == 0, "head_size must be a multiple of 8")
    output, log_sum = _attend(query, key, value, None, is_causal, scale)
    unused = query.new_empty(0)
    return output, log_sum, unused, unused, query.shape[2], key.shape[2], unused, unused, unused


def _efficient(query, key, value, attn_bias, compute_log_sumexp, dropout_p=0.0, is_causal=False, *, scale=None):
    _require(_is_aligned(query), "cutlassF: no kernel found to launch!")
    if attn_bias is not None:
        _require(attn_bias.shape == (*query.shape[:3], key.shape[2]), "attn_bias: wrong shape")
        _require(attn_bias.dtype == query.dtype, "invalid dtype for bias - should match query's dtype")
        strides = [stride for stride, size in zip(attn_bias.stride()[:3], attn_bias.shape, strict=False) if size > 1]
        _require(all(stride * query.itemsize % 16 == 0 for stride in strides), "attn_bias is not correctly aligned")
    output, log_sum = _attend(query, key, value, attn_bias, is_causal, scale)
    unused = query.new_empty(0)
    return output, pad(log_sum, (0, -query.shape[2] % 32), value=torch.inf), unused, unused


def _cudnn(query, key, value, attn_bias, compute_log_sumexp, dropout_p=0.0, is_causal=False, *_, scale=None):
    _require(_is_half(query) and card.settings().capability >= 8, "cuDNN attention has no plan for these inputs")
    _require(torch.version.hip is None, "PyTorch was not compiled with cuDNN Flash Attention enabled!")
    output, log_sum = _attend(query, key, value, attn_bias, is_causal, scale)
    unused = query.new_empty(0)
    return output, log_sum.unsqueeze(-1), unused, unused, query.shape[2], key.shape[2], unused, unused, unused


def _attend(query, key, value, bias, is_causal, scale):
    _require(all(tensor.stride(-1) == 1 for tensor in (query, key, value)), "last dimension must be contiguous")
    kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    return kernel(query, key, value, is_causal=is_causal, attn_mask=bias, scale=scale)


def _is_half(tensor):
    return tensor.dtype in (torch.float16, torch.bfloat16)


def _is_aligned(tensor):
    return tensor.shape[-1] * tensor.itemsize % 16 == 0


def _require(condition, message):
    if not condition:
        raise RuntimeError(message)
