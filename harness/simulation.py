"""One process as rank 0 of many, on torch's fake process group, whose transfers cost nothing and carry nothing."""

from contextlib import contextmanager

import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from wrapper.degrees import Degrees
from wrapper.distributed.collectives import Group
from wrapper.distributed.mesh import Grid, Mesh, simulated


@contextmanager
def fake_ranks(count):
    dist.init_process_group("fake", rank=0, world_size=count, store=FakeStore())
    try:
        yield
    finally:
        dist.destroy_process_group()


def fake_mesh(ring=1, exchange="packed"):
    """Within `fake_ranks`, a context in which the package sees all of them as one replica."""
    ranks = Group.of(dist.group.WORLD)
    ulysses = ranks.size // ring
    grid = Grid(ranks, ranks.neighbours(ulysses), ranks.every(ulysses), exchange=exchange)
    # With no CPU group, the ranks' inputs are not compared.
    return simulated(Mesh(Degrees(ulysses, ring), grid, grid, ranks.neighbours(1)))
