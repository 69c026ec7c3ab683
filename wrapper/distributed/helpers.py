"""Collectives for users' own plans and forwards: any sizes, on a process group or a device mesh, differentiable.

`group` defaults to xfuser's sequence-parallel group. Each backward is the exact adjoint of its forward, so when all
ranks compute the same loss, averaging a gradient over the ranks gives that of one process.
"""

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from wrapper.distributed.collectives import Group, all_gather, exchange
from wrapper.distributed.groups import current_replica
from wrapper.distributed.segments import share

Ranks = dist.ProcessGroup | DeviceMesh | None


def chunk(tensor: Tensor, dim: int, group: Ranks = None) -> Tensor:
    """This rank's part of `tensor` along `dim`. Parts differ in length by at most one, and may be empty."""
    ranks = _resolve(group)
    return tensor.narrow(dim, *share(tensor.shape[dim], ranks.size, ranks.rank))


def gather(tensor: Tensor, dim: int, group: Ranks = None, *, length: int | None = None) -> Tensor:
    """All ranks' tensors joined along `dim`.

    The ranks first exchange their sizes, which waits for the device. To avoid that when the parts came from `chunk`,
    pass the whole `length`.
    """
    ranks = _resolve(group)
    lengths = _lengths(tensor, dim, ranks, length)
    return all_gather(tensor.movedim(dim, 0), lengths, ranks).wait().movedim(0, dim)


def all_to_all(
    tensor: Tensor, split_dim: int, gather_dim: int, group: Ranks = None, *, length: int | None = None
) -> Tensor:
    """Gather along `gather_dim` and keep this rank's chunk of `split_dim`, sending only what is kept.

    `length` is the whole length along `gather_dim`, as in `gather`.
    """
    ranks = _resolve(group)
    if split_dim % tensor.ndim == gather_dim % tensor.ndim:
        raise ValueError(f"split_dim and gather_dim must be different axes, but both are {split_dim % tensor.ndim}.")
    parts = [tensor.narrow(split_dim, *share(tensor.shape[split_dim], ranks.size, rank)) for rank in range(ranks.size)]
    shapes = [list(parts[ranks.rank].shape) for _ in parts]
    for shape, arriving in zip(shapes, _lengths(tensor, gather_dim, ranks, length), strict=True):
        shape[gather_dim] = arriving
    sizes = [torch.Size(shape).numel() for shape in shapes]
    outgoing = [part.flatten() for part in parts]
    flat = exchange(torch.cat(outgoing), [len(part) for part in outgoing], sizes, ranks).wait()
    return torch.cat([part.view(shape) for part, shape in zip(flat.split(sizes), shapes, strict=True)], gather_dim)


def all_reduce(tensor: Tensor, group: Ranks = None, *, average: bool = False) -> Tensor:
    """The sum, or the average, of all ranks' tensors."""
    ranks = _resolve(group)
    functional = torch.ops._c10d_functional
    total = functional.wait_tensor(functional.all_reduce(tensor.contiguous(), "sum", ranks.name))
    return total / ranks.size if average else total


def _resolve(group: Ranks) -> Group:
    if group is None:
        return current_replica().branch.ranks
    if isinstance(group, DeviceMesh):
        if group.ndim != 1:
            raise ValueError(f"The device mesh has {group.ndim} dimensions. Pass one of them, as in mesh['name'].")
        group = group.get_group()
    return Group.of(group)


def _lengths(tensor: Tensor, dim: int, ranks: Group, length: int | None) -> list[int]:
    if length is None:
        mine = torch.tensor([tensor.shape[dim]], device=tensor.device)
        return all_gather(mine, [1] * ranks.size, ranks).wait().tolist()
    lengths = [share(length, ranks.size, rank)[1] for rank in range(ranks.size)]
    if tensor.shape[dim] != lengths[ranks.rank]:
        raise ValueError(
            f"This rank's chunk of length={length} has {lengths[ranks.rank]} items, but the tensor has "
            f"{tensor.shape[dim]} along dim={dim}. Leave `length` out for parts that did not come from chunk()."
        )
    return lengths
