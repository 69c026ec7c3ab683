"""Seeded inputs and weights, and the distance between results."""

import torch
from torch.utils._pytree import tree_leaves


def noise(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def randomise_zeros(module):
    """Weights that start at zero (ControlNet outputs, LoRA's B) would hide whatever comes before them."""
    for parameter in module.parameters():
        if not parameter.any():
            torch.nn.init.normal_(parameter, std=0.2)


def distance(actual, expected):
    """Relative L2. NaN in either gives infinity, which `max` cannot pass over as it does NaN."""
    actual, expected = (
        torch.cat([torch.as_tensor(leaf).double().flatten().cpu() for leaf in tree_leaves(value) if leaf is not None])
        for value in (actual, expected)
    )
    return float(((actual - expected).norm() / expected.norm()).nan_to_num(torch.inf, torch.inf))
