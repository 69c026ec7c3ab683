"""The public collectives."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from harness import ranks as rank_process
from harness.tensors import noise
from tests.parity import error_of, on_device
from wrapper.distributed import all_reduce, all_to_all, chunk, gather


@pytest.mark.parametrize("layout", ["U3"])
@pytest.mark.parametrize("kind", ["default", "process group", "mesh"])
def test_values_and_gradients_at_uneven_sizes(ranks, layout, kind):
    ranks.run(layout, _check, kind)


def _check(kind):
    mesh = DeviceMesh.from_group(dist.group.WORLD, rank_process.world.device.type)
    group = {"default": None, "process group": dist.group.WORLD, "mesh": mesh}[kind]
    rank, close = dist.get_rank(), torch.testing.assert_close
    for rows, columns in [(7, 5), (2, 4), (6, 1)]:  # The last two leave ranks with nothing.
        whole = on_device(noise(2, rows, columns)).requires_grad_()
        for length in (None, rows):
            mine = chunk(whole, 1, group)
            close(gather(mine, 1, group, length=length), whole)
            traded = all_to_all(mine, -1, 1, group, length=length)
            close(traded, chunk(whole, 2, group))
            loss = gather(traded.sin(), -1, group).square().sum() + all_reduce(mine.sum(), group).cos()
            expected = torch.autograd.grad(whole.sin().square().sum() + whole.sum().cos(), whole)[0]
            close(all_reduce(torch.autograd.grad(loss, whole)[0], group, average=True), expected)
    close(gather(on_device(torch.full((rank,), rank)), 0, group).tolist(), [1, 2, 2])


@pytest.mark.parametrize("layout", ["U2xR2"])
def test_misuse_is_explained(ranks, layout):
    for length, axes, mesh in ranks.run(layout, _misuse):
        assert "Leave `length` out" in length and "different axes" in axes and "Pass one of them" in mesh


def _misuse():
    tensor, mesh = torch.zeros(3, 3), DeviceMesh(rank_process.world.device.type, [[0, 1], [2, 3]])
    return error_of(gather, tensor, 0, length=4), error_of(all_to_all, tensor, 1, -1), error_of(chunk, tensor, 0, mesh)
