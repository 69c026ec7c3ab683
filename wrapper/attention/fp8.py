"""An approximation: sending activations as fp8, with one scale for each token and head."""

import torch
from torch import Tensor

_FP8 = torch.float8_e4m3fn


def encode(tensor: Tensor) -> Tensor:
    """(..., head_dim) floats to (..., head_dim + 4) bytes: the values, then their fp32 scale. gloo refuses fp8."""
    # The floor keeps a row of zeros from becoming NaN.
    scale = (tensor.abs().amax(-1, keepdim=True).float() / torch.finfo(_FP8).max).clamp_min(1e-30)
    return torch.cat([(tensor / scale).to(_FP8).view(torch.uint8), scale.contiguous().view(torch.uint8)], -1)


def decode(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    scale = tensor[..., -4:].flatten().clone().view(torch.float32).view(*tensor.shape[:-1], 1)
    return (tensor[..., :-4].view(_FP8).float() * scale).to(dtype)
