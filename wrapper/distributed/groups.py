"""xfuser's process groups, as this package uses them."""

from dataclasses import dataclass

import torch
import torch.distributed as dist

from wrapper.degrees import Degrees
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
    cpu_group: dist.ProcessGroup | None = None  # all ranks, for small messages between hosts
    device_group: dist.ProcessGroup | None = None  # all ranks
    process_groups: tuple[dist.ProcessGroup, ...] = ()  # every one in which this rank may wait for another

    @property
    def size(self) -> int:
        return self.everyone.ranks.size

    def grid(self, spans_cfg: bool) -> Grid:
        return self.everyone if spans_cfg else self.branch


_ONE = Group("", 1, (0,), 0)
# Stands for the replica where nothing is divided, whether or not there are process groups.
ALONE = Replica(Grid(_ONE, _ONE, _ONE), Grid(_ONE, _ONE, _ONE), _ONE)


def is_initialized() -> bool:
    """Every use of several ranks begins with this question, so it also holds torch's floor."""
    if torch.__version__ < "2.9.0a0":  # Compared as versions. NVIDIA's containers have alphas.
        raise RuntimeError(f"dit-wrapper needs torch 2.9 or later, and this is {torch.__version__}. Upgrade torch.")
    if not dist.is_initialized():  # Answers without the seconds that importing xfuser takes.
        return False
    from xfuser.core.distributed import parallel_state

    return parallel_state.model_parallel_is_initialized()


def own_device() -> torch.device:
    """The card that `initialize` or xfuser has given this rank."""
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def current_degrees() -> Degrees:
    from xfuser.core.distributed import parallel_state

    return Degrees.filling(
        dist.get_world_size(),
        parallel_state.get_ulysses_parallel_world_size(),
        parallel_state.get_ring_parallel_world_size(),
        parallel_state.get_classifier_free_guidance_world_size(),
        parallel_state.get_data_parallel_world_size(),
    )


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
    sequence, replica = parallel_state.get_sp_group(), parallel_state.get_model_replica_group()
    cfg = parallel_state.get_cfg_group().device_group
    groups = (sequence.device_group, sequence.ulysses_group, sequence.ring_group)
    branch = Grid(Group.of(groups[0]), Group.of(groups[1]), Group.of(groups[2]))
    everyone = branch if current_degrees().cfg_degree == 1 else widen(branch, Group.of(replica.device_group))
    shared = (replica.cpu_group, replica.device_group)
    return Replica(branch, everyone, Group.of(cfg), *shared, (*groups, cfg, *shared))


def widen(branch: Grid, ranks: Group) -> Grid:
    """The grid of both guidance halves: the ring doubles if there is one, and otherwise the Ulysses group."""
    if branch.ring.size == 1:
        return Grid(ranks, ranks, branch.ring, spans_cfg=True)
    return Grid(ranks, branch.ulysses, ranks.every(branch.ulysses.size), spans_cfg=True)
