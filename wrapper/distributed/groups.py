"""xfuser's process groups, with as few of NCCL's communicators as will do.

xfuser makes a group for each kind of parallelism that it has. From torch 2.15, each one over NCCL takes about 230 MiB
of the card as it is made, whether or not it is used. Each that is used may also take 39 MB of /dev/shm on two ranks,
and a container has 64 MB by default.
"""

from typing import Any

import torch.distributed as dist

from ..degrees import Degrees

_COORDINATORS = ("world", "model_replica", "dp", "cfg", "sp", "pp", "tp", "fs")


def create_xfusers_world(card: int) -> None:
    """Over gloo, unless it exists. The default group must."""
    from xfuser.core.distributed import parallel_state

    parallel_state.init_distributed_environment(local_rank=card, backend="gloo")


def create_xfusers_groups(degrees: Degrees, backend: str) -> None:
    """Those that carry a model's tensors get `backend`, and the others gloo."""
    from xfuser.core.distributed import parallel_state

    parallel_state.initialize_model_parallel(  # The Ulysses and Ring groups get the default group's backend.
        ulysses_degree=degrees.ulysses_degree,
        ring_degree=degrees.ring_degree,
        sequence_parallel_degree=degrees.ulysses_degree * degrees.ring_degree,
        classifier_free_guidance_degree=degrees.cfg_degree,
        data_parallel_degree=degrees.data_parallel_degree,
        backend="gloo",
    )
    sequence = parallel_state.get_sp_group()
    # One group serves all coordinators of the same ranks.
    groups = {
        tuple(dist.get_process_group_ranks(group)): group for group in (sequence.ring_group, sequence.ulysses_group)
    }
    for coordinator in (sequence, parallel_state.get_cfg_group(), parallel_state.get_model_replica_group()):
        ranks = tuple(coordinator.ranks)
        if ranks in groups:
            _lend_device_group(coordinator, groups[ranks])
        elif backend != "gloo" and len(ranks) > 1:
            dist.destroy_process_group(coordinator.device_group)
            coordinator.device_group = _same_ranks_over(backend, coordinator.ranks)
        groups[ranks] = coordinator.device_group


def all_groups() -> list[dist.ProcessGroup]:
    """The default group, and each of xfuser's that this rank is in."""
    from xfuser.core.distributed import parallel_state

    sequence = parallel_state.get_sp_group()
    groups: list[Any] = [dist.group.WORLD, sequence.ulysses_group, sequence.ring_group, parallel_state.get_dit_group()]
    for kind in _COORDINATORS:
        coordinator = getattr(parallel_state, f"get_{kind}_group")()
        groups += [coordinator.device_group, coordinator.cpu_group]
    return list(dict.fromkeys(groups))


def gather_from_all_replicas(value: object) -> list[Any]:
    """Each rank's `value`, by way of the hosts."""
    from xfuser.core.distributed import parallel_state

    values = [value] * dist.get_world_size()
    dist.all_gather_object(values, value, parallel_state.get_world_group().cpu_group)
    return values


def _same_ranks_over(backend: str, ranks: list[int]) -> dist.ProcessGroup:
    """Every rank has to take part in making every group, its own or not."""
    partition = sorted(set(gather_from_all_replicas(tuple(ranks))))
    groups = [dist.new_group(list(members), backend=backend) for members in partition]
    return groups[partition.index(tuple(ranks))]


def _lend_device_group(coordinator: Any, group: dist.ProcessGroup) -> None:
    """The coordinator must not destroy it, since a second destruction raises. The default group's end takes it."""

    def destroy() -> None:
        del coordinator.destroy
        coordinator.device_group = None
        coordinator.destroy()

    dist.destroy_process_group(coordinator.device_group)
    coordinator.device_group, coordinator.destroy = group, destroy
