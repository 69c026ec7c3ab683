"""Group normalisation of a tensor (batch, channels, ...) of which each rank has a part."""

import torch
from torch import Tensor, nn


def local_moments(tensor: Tensor, groups: int) -> Tensor:
    """(3, batch, groups): each group's count, mean and variance in this part.

    Sums are fp32 and taken about the mean, so large activations in half precision neither overflow nor cancel.
    """
    lines = tensor.reshape(len(tensor), groups, -1, tensor.shape[-1])
    mean = lines.mean((2, 3), dtype=torch.float32)
    centre = mean.to(tensor.dtype)
    # Line by line: the norm's own summation is too rough for a whole map.
    squares = torch.linalg.vector_norm(lines - centre[..., None, None], dim=3, dtype=torch.float32).double().square()
    count = lines.shape[2] * lines.shape[3]
    variance = (squares.sum(2) / count - (mean - centre).square()).clamp_min(0)
    return torch.stack([torch.full_like(variance, count), mean.double(), variance])


def merge_moments(parts: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and variance of the whole, from (ranks, 3, batch, groups)."""
    counts, means, variances = parts.unbind(1)
    weights = counts / counts.sum(0)
    mean = (weights * means).sum(0)
    return mean, (weights * (variances + (means - mean).square())).sum(0)


def normalise(tensor: Tensor, mean: Tensor, variance: Tensor, layer: nn.GroupNorm) -> Tensor:
    """Apply `layer` with these statistics, in one pass: it is a batch norm with a channel for each sample's channel."""
    batch, channels = tensor.shape[:2]
    mean, variance = torch.stack([mean, variance]).float().repeat_interleave(channels // layer.num_groups, 2).flatten(1)
    weight, bias = (None if item is None else item.float().repeat(batch) for item in (layer.weight, layer.bias))
    flat = tensor.reshape(1, batch * channels, -1)
    return nn.functional.batch_norm(flat, mean, variance, weight, bias, eps=layer.eps).view(tensor.shape)
