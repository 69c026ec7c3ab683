"""Starting and ending torch.distributed and xfuser."""

import functools
import os
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from wrapper.degrees import Degrees, Workload
from wrapper.distributed.groups import current_degrees, is_initialized


@dataclass(frozen=True)
class World:
    """This process's place among the ranks."""

    rank: int
    device: torch.device
    should_save: bool  # true on one rank of each replica
    replica: int  # which data-parallel replica this rank belongs to
    replicas: int


def initialize(
    *,
    ulysses_degree: int | None = None,
    ring_degree: int | None = None,
    cfg_degree: int | None = None,
    data_parallel_degree: int | None = None,
    workload: Workload | None = None,
    timeout: float = 600,
) -> World:
    """Set up torch.distributed and xfuser: NCCL on GPUs, gloo without, and one rank without torchrun.

    The degrees must multiply to the number of ranks. If neither `ulysses_degree` nor `ring_degree` is given, Ulysses
    takes the ranks that are left. With no degree at all, a `workload` has them chosen to suit it.
    A rank raises after waiting `timeout` seconds for another.
    """
    world_size = dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))
    given = (ulysses_degree, ring_degree, cfg_degree, data_parallel_degree)
    is_chosen = workload is not None and given == (None,) * 4
    degrees = workload.layouts(world_size)[0] if workload and is_chosen else Degrees.filling(world_size, *given)
    if not timeout > 0:
        raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}.")
    if is_initialized() and current_degrees() != degrees:
        raise RuntimeError(f"Already initialised with {current_degrees()}. Call wrapper.shutdown() to change degrees.")

    # Before the ranks meet: the import is slow, and must not count against a short timeout.
    from xfuser.core.distributed import parallel_state

    device = _claim_device()
    if not is_initialized():
        _create_groups(degrees, device, timedelta(seconds=timeout))
    _set_timeouts(timedelta(seconds=timeout))
    return World(
        rank=dist.get_rank(),
        device=device,
        should_save=parallel_state.get_model_replica_group().rank_in_group == 0,
        replica=parallel_state.get_data_parallel_rank(),
        replicas=degrees.data_parallel_degree,
    )


def shutdown() -> None:
    """End what `initialize` began. Does nothing if there is nothing to end."""
    if dist.is_initialized():
        from xfuser.core.distributed import parallel_state

        parallel_state.destroy_model_parallel()
        parallel_state.destroy_distributed_environment()


def _claim_device() -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    cards, local_ranks = torch.cuda.device_count(), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    # NCCL refuses two ranks on one card. A script that has started gloo itself may share cards.
    if local_ranks > cards and not dist.is_initialized():
        raise ValueError(f"{local_ranks} ranks were started with only {cards} GPUs. Use --nproc_per_node={cards}.")
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % cards)
    torch.cuda.set_device(device)
    return device


def _create_groups(degrees: Degrees, device: torch.device, timeout: timedelta) -> None:
    from xfuser.core.distributed import parallel_state

    if not dist.is_initialized():
        backend = "nccl" if device.type == "cuda" else "gloo"
        store, rank, size = _fresh_store(timeout) if "WORLD_SIZE" in os.environ else (dist.HashStore(), 0, 1)
        dist.init_process_group(backend, timeout=timeout, store=store, rank=rank, world_size=size)
    backend = "nccl" if device.type == "cuda" and dist.get_backend() != "gloo" else "gloo"
    parallel_state.init_distributed_environment(local_rank=device.index or 0, backend=backend)
    parallel_state.initialize_model_parallel(
        ulysses_degree=degrees.ulysses_degree,
        ring_degree=degrees.ring_degree,
        sequence_parallel_degree=degrees.ulysses_degree * degrees.ring_degree,
        classifier_free_guidance_degree=degrees.cfg_degree,
        data_parallel_degree=degrees.data_parallel_degree,
        backend=backend,
    )


def _fresh_store(timeout: timedelta) -> tuple[dist.Store, int, int]:
    """torchrun's store outlives `shutdown`, and new groups would find the old ones' addresses in it."""
    store, rank, size = _rendezvous(os.environ.get("MASTER_PORT"), timeout)
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    return dist.PrefixStore(f"{attempt}/{store.add(f'starts/{attempt}/{rank}', 1)}", store), rank, size


@functools.lru_cache(1)  # Keeps the store up for ranks that come back before its host does.
def _rendezvous(port: str | None, timeout: timedelta) -> tuple[dist.Store, int, int]:
    return next(dist.rendezvous("env://", timeout=timeout))


def _set_timeouts(timeout: timedelta) -> None:
    """xfuser and yunchang make their groups with torch's default timeout, whatever the default group was given."""
    from xfuser.core.distributed import parallel_state

    sequence = parallel_state.get_sp_group()
    groups: list[Any] = [dist.group.WORLD, sequence.ulysses_group, sequence.ring_group, parallel_state.get_dit_group()]
    for kind in ("world", "model_replica", "dp", "cfg", "sp", "pp", "tp", "fs"):
        coordinator = getattr(parallel_state, f"get_{kind}_group")()
        groups += [coordinator.device_group, coordinator.cpu_group]
    for group in groups:
        group.set_timeout(timeout)
