"""Weights as plain tensors. A quantised weight is a subclass around one or several of those."""

from collections.abc import Callable

import torch
from diffusers.quantizers.gguf.utils import GGUFParameter
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from ..compat import without_tensor_subclasses

_WORDS = 1021  # in a row of a checksum's table. As a prime, it is out of step with a weight's own rows.
_ALIGNMENT = 256  # of a tensor within a buffer, as a card's allocator gives it


def can_be_rebuilt(weight: Tensor) -> bool:
    """Others, such as bitsandbytes', keep a part of their numbers where we do not see it."""
    return type(weight) in (Tensor, nn.Parameter, GGUFParameter) or hasattr(weight, "__tensor_flatten__")


def plain_parts(weight: Tensor) -> list[Tensor]:
    if type(weight) in (Tensor, nn.Parameter):
        return [weight.detach()]
    if isinstance(weight, DTensor):  # The placement counts a shard as the weight that it was cut from.
        return [torch.empty(weight.shape, dtype=weight.dtype, device="meta")]
    if hasattr(weight, "__tensor_flatten__"):
        return [part for name in weight.__tensor_flatten__()[0] for part in plain_parts(getattr(weight, name))]
    with without_tensor_subclasses():
        return [weight.detach().as_subclass(Tensor)]


def rebuilt(weight: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor:
    """A weight of the same kind, with `change` applied to each of its `plain_parts` in order."""
    if isinstance(weight, GGUFParameter):
        return GGUFParameter(change(plain_parts(weight)[0]), quant_type=weight.quant_type)
    if hasattr(weight, "__tensor_flatten__"):
        names, context = weight.__tensor_flatten__()
        parts = {name: rebuilt(getattr(weight, name), change) for name in names}
        new = weight.__tensor_unflatten__(parts, context, weight.shape, weight.stride())  # type: ignore[attr-defined]
    else:
        new = change(weight.detach())
    return nn.Parameter(new, weight.requires_grad) if isinstance(weight, nn.Parameter) else new


def size_of(weight: Tensor) -> int:
    return sum(part.nbytes for part in plain_parts(weight))


def aligned(size: int) -> int:
    return size + -size % _ALIGNMENT


class Carver:
    """Cuts tensors from a buffer of bytes, one after another."""

    def __init__(self, buffer: Tensor, offset: int = 0) -> None:
        self.buffer, self.offset = buffer, offset

    def like(self, part: Tensor) -> Tensor:
        start, self.offset = self.offset, self.offset + aligned(part.nbytes)
        flat = self.buffer[start : start + part.nbytes].view(part.dtype)
        if part.is_contiguous():
            return flat.view(part.shape)
        return flat.as_strided(part.shape, torch.empty_like(part, device="meta").stride())


def checksum(weight: Tensor) -> Tensor:
    """Of all its bits and their order, on its own device. Sums of whole numbers do not depend on a kernel's order."""
    sums = []
    for part in plain_parts(weight):
        data = part.reshape(-1).view(torch.uint8)
        whole = len(data) - len(data) % (8 * _WORDS) if data.storage_offset() % 8 == 0 else 0
        # Each word is weighted by its place, by way of the sums of rows and columns, which need no copy.
        table = data[:whole].view(torch.int64).view(-1, _WORDS) if whole else None
        pieces = [data[whole:]] if table is None else [table.sum(0), _WORDS * table.sum(1), data[whole:]]
        sums += [(piece * torch.arange(1, 2 * len(piece) + 1, 2, device=data.device)).sum() for piece in pieces]
    return torch.stack(sums).sum()
