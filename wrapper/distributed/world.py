"""Starting and ending torch.distributed and xfuser."""

import atexit
import functools
import gc
import os
import sys
from dataclasses import asdict, dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ..compat import release_xfusers_groups
from ..costs import Exchange
from ..degrees import Degrees, Workload, check_settings
from ..errors import StateError
from ..processes import is_on_one_machine
from .aborts import abort_groups
from .cards import claim_device, refuse_shared_cards
from .groups import all_groups, create_xfusers_groups
from .mesh import Mesh, check_torch_version, current_mesh, forget_mesh, is_initialized

_LONGEST_TIMEOUT = 365 * 24 * 3600
_NCCL_MARGIN = timedelta(seconds=60)  # NCCL's own timeout ends the process, so ours has to come first.

_meeting_file: str | None = None
_settings: dict[str, Any] | None = None  # of `initialize`, while the groups are all of its making


@dataclass(frozen=True)
class World:
    """This process's place among the ranks, as `initialize` returns it.

    Attributes:
        rank: This process's number among all ranks.
        device: Its card, or the CPU if there is none.
        should_save: True on one rank of each replica.
        replica: Which data-parallel replica it belongs to.
        replicas: How many there are.
    """

    rank: int
    device: torch.device
    should_save: bool
    replica: int
    replicas: int


def initialize(
    *,
    ulysses_degree: int | None = None,
    ring_degree: int | None = None,
    cfg_degree: int | None = None,
    data_parallel_degree: int | None = None,
    workload: Workload | None = None,
    timeout: float = 600,
    exchange: Exchange | None = None,
) -> World:
    """Set up torch.distributed and xfuser: NCCL on GPUs, gloo without, and one rank without torchrun.

    The degrees must multiply to the number of ranks. If neither `ulysses_degree` nor `ring_degree` is given, Ulysses
    takes the ranks that are left. A second call with the same degrees only sets `timeout` and `exchange` anew.

    Args:
        ulysses_degree: Ranks that divide the tokens, and trade them for heads in attention.
        ring_degree: Ranks that divide the tokens, and pass keys and values on in attention.
        cfg_degree: 2 to run the two branches of guidance side by side.
        data_parallel_degree: Replicas, each of which makes calls of its own.
        workload: With no degree at all, has them chosen to suit it.
        timeout: The seconds for which a rank waits for another that is alive. A dead one is noticed sooner.
        exchange: "packed" or "overlapped", to use that schedule in every attention. Both are exact. By default each
            attention gets the faster one for its shapes and for the link, which is measured here.

    Returns:
        This process's place among the ranks.

    Raises:
        UsageError: The degrees do not fit the ranks, there are more ranks than cards, or an argument makes no sense.
        StateError: torch or the driver is too old, or the groups already exist with other degrees.

    Example:
        >>> world = wrapper.initialize(cfg_degree=2, ulysses_degree=4)  # under torchrun --nproc_per_node=8
        >>> pipe = pipe.to(world.device)
    """
    global _settings
    check_torch_version()
    world_size = dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))
    given = (ulysses_degree, ring_degree, cfg_degree, data_parallel_degree)
    if workload is not None and all(degree is None for degree in given):
        degrees = workload.layouts(world_size)[0]
    else:
        degrees = Degrees.filling(world_size, *given)
    check_settings(timeout, exchange)
    timeout = min(timeout, _LONGEST_TIMEOUT)  # The backends' clocks would overflow.
    if is_initialized() and (current := current_mesh().degrees) != degrees:
        raise StateError(f"Already initialised with {current}. Call wrapper.shutdown() to change degrees.")

    # Before the ranks meet: the import is slow, and must not count against a short timeout.
    from xfuser.core.distributed import parallel_state

    device = claim_device()
    is_new = not is_initialized()
    if not dist.is_initialized() or _settings is not None:
        _settings = {**asdict(degrees), "timeout": timeout, "exchange": exchange}
    if is_new:
        _create_groups(degrees, device, timedelta(seconds=timeout))
    mesh = current_mesh()
    mesh.choose_exchange(exchange)
    _set_timeouts(mesh, timeout)
    if is_new:  # Otherwise the ranks may not all be here, and the first call does this.
        with mesh.collective_call():
            mesh.connect()
        atexit.unregister(_shutdown_at_exit)
        atexit.register(_shutdown_at_exit)
    return World(
        rank=dist.get_rank(),
        device=device,
        should_save=parallel_state.get_model_replica_group().rank_in_group == 0,
        replica=parallel_state.get_data_parallel_rank(),
        replicas=degrees.data_parallel_degree,
    )


def shutdown() -> None:
    """End what `initialize` began. Does nothing if there is nothing to end.

    It also runs when the process ends. Wrapped pipelines work again after a new `initialize`, which may have other
    degrees. Sharded ones do not.

    Example:
        >>> wrapper.shutdown()
        >>> world = wrapper.initialize(ring_degree=2)
    """
    _end(is_orderly=True)


def can_restart() -> bool:
    """Other replicas would not know of it, and groups that the user has made would be lost."""
    return _settings is not None and _settings["data_parallel_degree"] == 1


def restart() -> None:
    """Make new groups like those that a fault has aborted. Every rank must call this."""
    settings = _settings
    assert settings is not None
    shutdown()
    initialize(**settings)


def _shutdown_at_exit() -> None:
    """The others may be anywhere, and an orderly end would wait for them. Nothing tells us of a `sys.exit(1)`."""
    if hasattr(sys, "last_value") and is_initialized() and (monitor := current_mesh().monitor) is not None:
        monitor.abort()  # After an uncaught error, even this rank's own transfers may never end.
    _end(is_orderly=False)


def _end(is_orderly: bool) -> None:
    global _settings
    _settings = None
    forget_mesh()
    if not dist.is_initialized():
        return
    from xfuser.core.distributed import parallel_state

    if torch.cuda.is_initialized():  # Destroying a group that a CUDA graph has captured hangs.
        torch.compiler.reset()
        gc.collect()
        torch.cuda.synchronize()
    if not is_orderly and is_initialized():  # NCCL waits for a communicator's other ranks, unless it is aborted.
        on_cards = [group for group in all_groups() if dist.get_backend(group) != "gloo"]
        abort_groups(on_cards, [dist.get_backend(group) for group in on_cards])
    parallel_state.destroy_model_parallel()
    parallel_state.destroy_distributed_environment()
    release_xfusers_groups()


def _create_groups(degrees: Degrees, device: torch.device, timeout: timedelta) -> None:
    if not dist.is_initialized():
        if is_on_one_machine():  # Otherwise gloo and NCCL would listen on the network, and take anyone's bytes.
            for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
                os.environ.setdefault(variable, "lo")
        backend = "nccl" if device.type == "cuda" else "gloo"
        store, rank, size = _fresh_store(timeout) if "WORLD_SIZE" in os.environ else (dist.HashStore(), 0, 1)
        if backend == "nccl":
            refuse_shared_cards(device, store, rank, size)
            # Transfers in several communicators overlap, and could deadlock if NCCL launched them in any order.
            os.environ.setdefault("NCCL_LAUNCH_ORDER_IMPLICIT", "1")
        dist.init_process_group(backend, timeout=timeout, store=store, rank=rank, world_size=size)
    backend = "nccl" if device.type == "cuda" and dist.get_backend() != "gloo" else "gloo"
    create_xfusers_groups(degrees, backend, device.index or 0)


def meet_in_file(path: str) -> None:
    """Have `initialize` find the other ranks through this file, and not through a socket."""
    global _meeting_file
    _meeting_file = path


def meeting_store() -> dist.Store:
    """A new part of torchrun's, before `initialize`. Every rank must ask for it."""
    return _fresh_store(dist.default_pg_timeout)[0]


def _fresh_store(timeout: timedelta) -> tuple[dist.Store, int, int]:
    """torchrun's store outlives `shutdown`, and new groups would find the old ones' addresses in it."""
    store, rank, size = _rendezvous(os.environ.get("MASTER_PORT"), timeout)
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    return dist.PrefixStore(f"{attempt}/{store.add(f'starts/{attempt}/{rank}', 1)}", store), rank, size


@functools.lru_cache(1)  # Keeps the store up for ranks that come back before its host does.
def _rendezvous(port: str | None, timeout: timedelta) -> tuple[dist.Store, int, int]:
    if _meeting_file is not None:
        store = dist.FileStore(_meeting_file)
        store.set_timeout(timeout)
        return store, int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    return next(dist.rendezvous("env://", timeout=timeout))


def _set_timeouts(mesh: Mesh, seconds: float) -> None:
    """xfuser and yunchang make their groups with torch's default timeout, whatever the default group was given."""
    for group in all_groups():
        margin = timedelta() if dist.get_backend(group) == "gloo" else _NCCL_MARGIN
        group.set_timeout(timedelta(seconds=seconds) + margin)
    if mesh.monitor is not None:
        mesh.monitor.timeout = seconds
