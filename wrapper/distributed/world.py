"""Starting and ending torch.distributed and xfuser."""

import atexit
import functools
import os
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ..compat import release_xfusers_groups
from ..costs import Exchange, Hardware
from ..degrees import Degrees, Workload, check_settings, check_shares, why_idle
from ..devices.current import claim_device, platform
from ..devices.host import Platform
from ..devices.transport import ON_LOOPBACK
from ..devices.unusable import why_no_card
from ..errors import StateError, UsageError
from ..processes import is_on_one_machine
from ..reports import note_fallback
from .aborts import abort_groups
from .collectives import Group
from .groups import all_groups, create_xfusers_groups, create_xfusers_world, gather_from_all_replicas
from .measuring import measure_host_bandwidth
from .mesh import Grid, Mesh, check_torch_version, current_mesh, forget_mesh, is_initialized

_LONGEST_TIMEOUT = 365 * 24 * 3600
_MARGIN_ON_CARDS = timedelta(seconds=60)  # NCCL's own timeout ends the process, so ours has to come first.

_meeting_file: str | None = None
_settings: dict[str, Any] | None = None  # of `initialize`, while the groups are all of its making


@dataclass(frozen=True)
class World:
    """This process's place among the ranks, as `initialize` returns it.

    Attributes:
        rank: This process's number among all ranks.
        device: Its card, or the CPU if there is none.
        should_save: True on one rank of each replica, unless the workload has no prompt for that replica.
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
    shares: Sequence[int] | None = None,
) -> World:
    """Set up torch.distributed and xfuser: NCCL on GPUs, gloo without, and one rank without torchrun.

    The degrees must multiply to the number of ranks. If neither `ulysses_degree` nor `ring_degree` is given, Ulysses
    takes the ranks that are left. A second call with the same degrees only sets the other arguments anew.

    Args:
        ulysses_degree: Ranks that divide the tokens, and trade them for heads in attention.
        ring_degree: Ranks that divide the tokens, and pass keys and values on in attention.
        cfg_degree: 2 to run the two branches of guidance side by side.
        data_parallel_degree: Replicas, each of which makes calls of its own.
        workload: With no degree at all, has them chosen to suit it, the link and the cards.
        timeout: The seconds for which a rank waits for another that is alive. A dead one is noticed sooner.
        exchange: "packed", "overlapped" or "lanes", to use that wherever it can be. All are exact. By default each
            forward gets the fastest for its shapes and for the link, which is measured here.
        shares: Each rank's part of the tokens, for the ranks of a replica, such as (2, 1). By default they follow the
            cards' measured speeds, and cards within a tenth of each other get equal ones.

    Returns:
        This process's place among the ranks.

    Raises:
        UsageError: The degrees do not fit the ranks, there are more ranks than cards, or an argument makes no sense.
        StateError: torch or the driver is too old, the cards are of a kind that is not supported, the first transfer
            fails, or the groups exist with other degrees.

    Example:
        >>> world = wrapper.initialize(cfg_degree=2, ulysses_degree=4)  # under torchrun --nproc_per_node=8
        >>> pipe = pipe.to(world.device)
    """
    global _settings
    check_torch_version()
    world_size = dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))
    given = (ulysses_degree, ring_degree, cfg_degree, data_parallel_degree)
    check_settings(timeout, exchange)
    timeout = min(timeout, _LONGEST_TIMEOUT)  # The backends' clocks would overflow.
    prompts = world_size
    if workload is not None and world_size > 1 and all(degree is None for degree in (*given, shares)):
        degrees, prompts = _chosen_for(workload, timeout), workload.prompts
    else:
        degrees = Degrees.filling(world_size, *given)
    check_shares(shares, degrees)
    if is_initialized() and (current := current_mesh().degrees) != degrees:
        raise StateError(f"Already initialised with {current}. Call wrapper.shutdown() to change degrees.")

    # Before the ranks meet: the import is slow, and must not count against a short timeout.
    from xfuser.core.distributed import parallel_state

    own = claim_device()
    is_new = not is_initialized()
    if is_new:
        create_xfusers_groups(degrees, _start_world(own, timeout))
    if _settings is not None:
        _settings = {**asdict(degrees), "timeout": timeout, "exchange": exchange, "shares": shares}
    mesh = current_mesh()
    mesh.choose_exchange(exchange)
    mesh.choose_shares(shares)
    _set_timeouts(mesh, timeout)
    if is_new:  # Otherwise the ranks may not all be here, and the first call does this.
        with mesh.collective_call():
            mesh.connect()
        atexit.unregister(_shutdown_at_exit)
        atexit.register(_shutdown_at_exit)
    replica = parallel_state.get_data_parallel_rank()
    return World(
        rank=dist.get_rank(),
        device=own.device,
        should_save=parallel_state.get_model_replica_group().rank_in_group == 0 and replica < prompts,
        replica=replica,
        replicas=degrees.data_parallel_degree,
    )


def measure_hardware(timeout: float) -> Hardware:
    """Of all ranks, which must all come here before `initialize`."""
    from xfuser.core.distributed import parallel_state

    own = claim_device()
    backend = _start_world(own, min(timeout, _LONGEST_TIMEOUT))
    trial = dist.new_group(backend=backend)  # Its communicator goes with it, whereas the default group's would stay.
    ranks = Group.of(trial)
    grid, cpu_group = Grid(ranks, ranks, ranks.neighbours(1)), parallel_state.get_world_group().cpu_group
    mesh = Mesh(Degrees(ranks.size), grid, grid, ranks.neighbours(1), cpu_group, trial)
    mesh.connect()
    rooms = mesh.all_gather_object(own.room())
    host_bandwidth = measure_host_bandwidth(mesh.all_gather_object)
    dist.destroy_process_group(trial)
    assert mesh.replica_grid.link is not None
    return Hardware(mesh.replica_grid.link, mesh.replica_grid.speeds, tuple(rooms), host_bandwidth)


def devices_in_words() -> str:
    """Those of all ranks, which must all come here. On the CPU, it says why any cards are not used."""
    counts = Counter(gather_from_all_replicas(platform().name()))
    devices = " and ".join(f"{count} x {name}" for name, count in counts.items())
    reason = "" if platform().is_card else why_no_card()
    return f"{devices}. {reason}" if reason else devices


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
    return _settings is not None and _settings.get("data_parallel_degree") == 1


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

    platform().finish()
    if not is_orderly and is_initialized():  # NCCL waits for a communicator's other ranks, unless it is aborted.
        on_cards = [group for group in all_groups() if dist.get_backend(group) != "gloo"]
        abort_groups(on_cards, [dist.get_backend(group) for group in on_cards])
    parallel_state.destroy_model_parallel()
    parallel_state.destroy_distributed_environment()
    release_xfusers_groups()


def _chosen_for(workload: Workload, timeout: float) -> Degrees:
    if is_initialized():
        return current_mesh().degrees
    hardware = measure_hardware(timeout)
    degrees = workload.best_layout(hardware)
    if (reason := why_idle(workload, degrees, hardware)) and dist.get_rank() == 0:
        note_fallback(reason)
    return degrees


def _start_world(own: Platform, seconds: float) -> str:
    """Make the default group and xfuser's world, unless they exist. Returns the backend for a model's tensors."""
    global _settings
    timeout = timedelta(seconds=seconds)
    if not dist.is_initialized():
        if is_on_one_machine():
            for variable, interface in ON_LOOPBACK.items():
                os.environ.setdefault(variable, interface)
        own.prepare_backend()
        store, rank, size = _fresh_store(timeout) if "WORLD_SIZE" in os.environ else (dist.HashStore(), 0, 1)
        if own.is_card:
            _refuse_shared_cards(own, store, rank, size)
        dist.init_process_group(own.backend, timeout=timeout, store=store, rank=rank, world_size=size)
        _settings = {}
    create_xfusers_world(own.device.index or 0)
    return "gloo" if dist.get_backend() == "gloo" else own.backend


def _refuse_shared_cards(own: Platform, store: dist.Store, rank: int, size: int) -> None:
    """NCCL cannot run two ranks on one card. Counting would not do: a launcher may show each rank only its own."""
    store.set(f"card/{rank}", own.identity())
    cards = len(set(store.multi_get([f"card/{other}" for other in range(size)])))
    if cards < size:
        raise UsageError(f"{size} ranks were started on only {cards} GPUs. Lower --nproc_per_node.")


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
        margin = timedelta() if dist.get_backend(group) == "gloo" else _MARGIN_ON_CARDS
        group.set_timeout(timedelta(seconds=seconds) + margin)
    if mesh.monitor is not None:
        mesh.monitor.timeout = seconds
