"""xfuser's process groups, as this package uses them."""

from dataclasses import dataclass
from math import prod

import torch.distributed as dist

from wrapper.distributed.collectives import Group


@dataclass(frozen=True)
class Grid:
    """The ranks that divide one sequence. A rank's index in `ranks` is `ring.rank * ulysses.size + ulysses.rank`."""

    ranks: Group
    ulysses: Group
    ring: Group
    spans_cfg: bool = False


@dataclass(frozen=True)
class Replica:
    """The ranks that work on one sample."""

    branch: Grid  # this rank's half, when each half runs one guidance branch
    everyone: Grid  # both halves together
    cfg: Group  # this rank and its partner in the other half
    cpu_group: dist.ProcessGroup  # all ranks, for small messages between hosts

    def grid(self, spans_cfg: bool) -> Grid:
        return self.everyone if spans_cfg else self.branch


def check_degrees(degrees: dict[str, int], world_size: int) -> None:
    for name, degree in degrees.items():
        if not isinstance(degree, int) or degree < 1:
            raise ValueError(f"{name} must be a whole number of at least 1, not {degree!r}.")
    if degrees["cfg_degree"] > 2:
        raise ValueError(
            f"cfg_degree is {degrees['cfg_degree']}, but guidance has only two branches. "
            "Use 1 or 2, and give the other ranks to ulysses_degree or ring_degree."
        )
    if prod(degrees.values()) != world_size:
        factors = " x ".join(f"{name}={degree}" for name, degree in degrees.items())
        raise ValueError(
            f"The degrees multiply to {prod(degrees.values())} ({factors}), but the world size is {world_size}. "
            f"Change the degrees, or start {prod(degrees.values())} processes with torchrun."
        )


def is_initialized() -> bool:
    if not dist.is_initialized():  # Answers without the seconds that importing xfuser takes.
        return False
    from xfuser.core.distributed import parallel_state

    return parallel_state.model_parallel_is_initialized()


def current_degrees() -> dict[str, int]:
    from xfuser.core.distributed import parallel_state

    return {
        "ulysses_degree": parallel_state.get_ulysses_parallel_world_size(),
        "ring_degree": parallel_state.get_ring_parallel_world_size(),
        "cfg_degree": parallel_state.get_classifier_free_guidance_world_size(),
        "data_parallel_degree": parallel_state.get_data_parallel_world_size(),
    }


def current_replica() -> Replica:
    """This rank's replica, however xfuser was set up. Raises if it was not, or in a way that we cannot use."""
    if not is_initialized():
        raise RuntimeError(
            "The process groups are not initialised. Call wrapper.initialize() first, "
            "or xfuser's initialize_model_parallel() or initialize_runtime_state()."
        )
    from xfuser.core.distributed import parallel_state

    if parallel_state.get_tp_group().world_size > 1 or parallel_state.get_pp_group().world_size > 1:
        raise ValueError(
            "Tensor parallelism and PipeFusion are not supported. Give their ranks to ulysses_degree or ring_degree."
        )
    check_degrees(current_degrees(), dist.get_world_size())
    sequence, replica = parallel_state.get_sp_group(), parallel_state.get_model_replica_group()
    branch = Grid(Group.of(sequence.device_group), Group.of(sequence.ulysses_group), Group.of(sequence.ring_group))
    cfg = Group.of(parallel_state.get_cfg_group().device_group)
    everyone = branch if cfg.size == 1 else widen(branch, Group.of(replica.device_group))
    return Replica(branch, everyone, cfg, replica.cpu_group)


def widen(branch: Grid, ranks: Group) -> Grid:
    """The grid of both guidance halves: the ring doubles if there is one, and otherwise the Ulysses group."""
    if branch.ring.size == 1:
        return Grid(ranks, ranks, branch.ring, spans_cfg=True)
    return Grid(ranks, branch.ulysses, ranks.every(branch.ulysses.size), spans_cfg=True)
