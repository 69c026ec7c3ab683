"""Collectives for users' own plans and forwards: any sizes, on a process group or a device mesh, differentiable.

`group` defaults to xfuser's sequence-parallel group. Each backward is the exact adjoint of its forward, so when all
ranks compute the same loss, averaging a gradient over the ranks gives that of one process.
"""

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from ..compat import functional_collectives
from ..errors import UsageError
from .collectives import Group, all_gather
from .mesh import current_mesh
from .segments import share

Ranks = dist.ProcessGroup | DeviceMesh | None


def chunk(tensor: Tensor, dim: int, group: Ranks = None) -> Tensor:
    """This rank's part of `tensor` along `dim`. Parts differ in length by at most one, and may be empty.

    Args:
        tensor: The whole tensor, which every rank has.
        dim: The axis to cut.
        group: A process group, or a device mesh of one dimension.

    Example:
        >>> mine = chunk(hidden_states, dim=1)
    """
    ranks = _resolve(group)
    return tensor.narrow(dim, *share(tensor.shape[dim], ranks.size, ranks.rank))


def gather(tensor: Tensor, dim: int, group: Ranks = None, *, length: int | None = None) -> Tensor:
    """All ranks' tensors joined along `dim`.

    Args:
        tensor: This rank's part.
        dim: The axis along which the parts lie.
        group: A process group, or a device mesh of one dimension.
        length: The whole length along `dim`, if the parts came from `chunk`. Without it the ranks first exchange
            their sizes, which waits for the device.

    Raises:
        UsageError: `tensor` is not this rank's chunk of `length`.

    Example:
        >>> whole = gather(mine, dim=1, length=hidden_states.shape[1])
    """
    ranks = _resolve(group)
    lengths = _lengths(tensor, dim, ranks, length)
    return all_gather(tensor.movedim(dim, 0), lengths, ranks).movedim(0, dim)


def all_to_all(
    tensor: Tensor, split_dim: int, gather_dim: int, group: Ranks = None, *, length: int | None = None
) -> Tensor:
    """Gather along `gather_dim` and keep this rank's chunk of `split_dim`, sending only what is kept.

    Args:
        tensor: This rank's part along `gather_dim`, whole along `split_dim`.
        split_dim: The axis to cut.
        gather_dim: The axis to make whole.
        group: A process group, or a device mesh of one dimension.
        length: The whole length along `gather_dim`, as in `gather`.

    Raises:
        UsageError: The two axes are the same, or `tensor` is not this rank's chunk of `length`.

    Example:
        >>> some_heads_of_all_tokens = all_to_all(query, split_dim=2, gather_dim=1)
    """
    ranks = _resolve(group)
    if split_dim % tensor.ndim == gather_dim % tensor.ndim:
        raise UsageError(f"split_dim and gather_dim must be different axes, but both are {split_dim % tensor.ndim}.")
    parts = [tensor.narrow(split_dim, *share(tensor.shape[split_dim], ranks.size, rank)) for rank in range(ranks.size)]
    shapes = [list(parts[ranks.rank].shape) for _ in parts]
    for shape, arriving in zip(shapes, _lengths(tensor, gather_dim, ranks, length), strict=True):
        shape[gather_dim] = arriving
    sizes = [torch.Size(shape).numel() for shape in shapes]
    outgoing = [part.flatten() for part in parts]
    flat = ranks.route([len(part) for part in outgoing], sizes).run(torch.cat(outgoing))
    return torch.cat([part.view(shape) for part, shape in zip(flat.split(sizes), shapes, strict=True)], gather_dim)


def all_reduce(tensor: Tensor, group: Ranks = None, *, average: bool = False) -> Tensor:
    """The sum, or the average, of all ranks' tensors.

    Args:
        tensor: This rank's term, which is left unchanged.
        group: A process group, or a device mesh of one dimension.
        average: Whether to divide by the number of ranks.

    Example:
        >>> weight.grad = all_reduce(weight.grad, average=True)
    """
    ranks = _resolve(group)
    arriving = functional_collectives.all_reduce(tensor.contiguous(), "sum", ranks.name)
    total = functional_collectives.wait_tensor(arriving)
    return total / ranks.size if average else total


def _resolve(group: Ranks) -> Group:
    if group is None:
        return current_mesh().branch.ranks
    if isinstance(group, DeviceMesh):
        if group.ndim != 1:
            raise UsageError(f"The device mesh has {group.ndim} dimensions. Pass one of them, as in mesh['name'].")
        group = group.get_group()
    return Group.of(group)


def _lengths(tensor: Tensor, dim: int, ranks: Group, length: int | None) -> list[int]:
    if length is None:
        mine = torch.tensor([tensor.shape[dim]], device=tensor.device)
        return all_gather(mine, [1] * ranks.size, ranks).tolist()
    lengths = [share(length, ranks.size, rank)[1] for rank in range(ranks.size)]
    if tensor.shape[dim] != lengths[ranks.rank]:
        raise UsageError(
            f"This rank's chunk of length={length} has {lengths[ranks.rank]} items, but the tensor has "
            f"{tensor.shape[dim]} along dim={dim}. Leave `length` out for parts that did not come from chunk()."
        )
    return lengths
