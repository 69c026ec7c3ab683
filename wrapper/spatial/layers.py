"""Layer rules for maps (batch, channels, ..., rows, columns) of which each rank has a band.

A plan's `prepare` leaves them a BandExchange in `layout.notes["exchange"]`. They replace methods beneath a layer's
hooks and use the weights that it has at that moment, so LoRA, offloading and saving need no care.
"""

from functools import partial
from typing import TypeVar

import torch
from torch import Tensor, nn

from ..distributed.layout import Layout
from ..errors import UnsupportedError
from ..plans.language import LayerRule, Methods
from .exchange import BandExchange
from .moments import local_moments, merge_moments, normalise

Convolution = TypeVar("Convolution", nn.Conv2d, nn.Conv3d)

# From this height on, computing a band's two edge rows again costs less than copying it next to its halos.
_TALL_BAND = 48


def convolution(layer: Convolution, layout: Layout) -> Methods:
    exchange = layout.notes["exchange"]
    if exchange.ranks.size == 1 or layer.kernel_size[-2] == 1:
        return {}
    shape = (layer.kernel_size[-2], layer.dilation[-2], layer.padding[-2], layer.padding_mode)
    if shape == (3, 1, 1, "reflect"):
        return {"_conv_forward": partial(_convolve_reflected, layer, exchange)}
    if shape not in ((3, 1, 0, "zeros"), (3, 1, 1, "zeros")):
        raise UnsupportedError(
            f"Only convolutions over one or three rows, padded with zeros or by reflection, can be cut into bands, "
            f"not {layer}."
        )
    return {"_conv_forward": partial(_convolve if layer.padding[-2] else _convolve_padded, layer, exchange)}


def _convolve(layer: Convolution, exchange: BandExchange, band: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    def between_halos(*rows: Tensor) -> Tensor:
        padding = [int(size) for size in (*layer.padding[:-2], 0, layer.padding[-1])]
        function = torch.conv2d if band.ndim == 4 else torch.conv3d
        return function(torch.cat(rows, -2), weight, bias, layer.stride, padding, layer.dilation, layer.groups)

    halos = exchange.halos(band)
    if band.shape[-2] < _TALL_BAND or layer.stride[-2] > 1:
        above, below = halos()
        return between_halos(above, band, below)
    output = type(layer)._conv_forward(layer, band, weight, bias)
    above, below = halos()
    top, bottom = torch.cat([above, band[..., :2, :]], -2), torch.cat([band[..., -2:, :], below], -2)
    output[..., :1, :], output[..., -1:, :] = between_halos(torch.cat([top, bottom])).chunk(2)
    return output


def _convolve_reflected(
    layer: Convolution, exchange: BandExchange, band: Tensor, weight: Tensor, bias: Tensor | None
) -> Tensor:
    above, below = exchange.halos(band)()
    padded = torch.cat([above, band, below], -2)
    if exchange.ranks.rank == 0:
        padded[..., 0, :] = padded[..., 2, :]
    if exchange.ranks.rank == exchange.ranks.size - 1:
        padded[..., -1, :] = padded[..., -3, :]
    sides = [int(size) for size in reversed((*layer.padding[:-2], 0, layer.padding[-1])) for _ in range(2)]
    function = torch.conv2d if band.ndim == 4 else torch.conv3d
    return function(
        nn.functional.pad(padded, sides, "reflect"), weight, bias, layer.stride, 0, layer.dilation, layer.groups
    )


def _convolve_padded(
    layer: Convolution, exchange: BandExchange, padded: Tensor, weight: Tensor, bias: Tensor | None
) -> Tensor:
    """The caller has added a row of zeros below and, unless the stride is 2, above. The halos go in their place."""
    top = int(layer.stride[-2] == 1)
    above, below = exchange.halos(padded[..., top:-1, :])()
    padded[..., :top, :], padded[..., -1:, :] = above[..., :top, :], below
    return type(layer)._conv_forward(layer, padded, weight, bias)


def group_norm(layer: nn.GroupNorm, layout: Layout) -> Methods:
    exchange = layout.notes["exchange"]
    return {"forward": partial(_normalise, layer, exchange)} if exchange.ranks.size > 1 else {}


def _normalise(layer: nn.GroupNorm, exchange: BandExchange, band: Tensor) -> Tensor:
    fresh = local_moments(band, layer.num_groups)
    others, mine = exchange.from_others(fresh[None], [1] * exchange.ranks.size)
    mean, variance = merge_moments(torch.cat([mine, others.wait()]))
    if exchange.is_stale:  # The whole map's mean and mean square are taken to have moved as this band's have.
        (_, own_mean, own_variance), (_, old_mean, old_variance) = fresh, mine[0]
        square = variance + mean**2 + (own_variance + own_mean**2) - (old_variance + old_mean**2)
        mean = mean + own_mean - old_mean
        variance = torch.where(square > mean**2, square - mean**2, own_variance)
    return normalise(band, mean, variance, layer)


LAYERS: dict[type, LayerRule] = {nn.Conv2d: convolution, nn.Conv3d: convolution, nn.GroupNorm: group_norm}
