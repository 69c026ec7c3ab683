"""The mesh: the ranks that work on one sample, over xfuser's process groups."""

import functools
import pickle
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import TypeVar

import torch
import torch.distributed as dist

from ..costs import LANES, Exchange, Link, reduced, shares_by
from ..degrees import Degrees
from ..devices.current import keep_device, own_device, platform
from ..errors import StateError, UnsupportedError, UsageError
from .aborts import wait_on_host
from .collectives import Group, all_gather
from .faults import FaultMonitor
from .first_transfer import try_first_transfer
from .measuring import measure_link, measure_speeds
from .segments import Shares

_Value = TypeVar("_Value")
# Unless `initialize` sets another. xfuser leaves NCCL its default of 600 s, and ours has to come first.
_TIMEOUT_ON_XFUSERS_GROUPS = 570


@dataclass(frozen=True, eq=False)  # Schedules are looked up by its identity, in every block.
class Grid:
    """The ranks that divide one sequence. A rank's index in `ranks` is `ring.rank * ulysses.size + ulysses.rank`."""

    ranks: Group
    ulysses: Group  # this rank's row
    ring: Group  # and its column
    link: Link | None = None  # None until it is measured, and for one rank
    exchange: Exchange | None = None  # the one that the user insists on
    speeds: tuple[float, ...] = ()  # each rank's operations a second, once they are measured
    weights: tuple[int, ...] = ()  # of the ranks' shares. They are equal if there are none.
    lane: int | None = None  # whose part of each share this grid stands for
    shares: Shares = field(init=False)

    def __post_init__(self) -> None:
        weights = self.weights or [1] * self.ranks.size
        object.__setattr__(self, "shares", Shares(weights) if self.lane is None else Shares(weights, LANES, self.lane))

    @property
    def is_even(self) -> bool:
        return len(set(self.weights)) <= 1

    @functools.cached_property
    def lanes(self) -> tuple["Grid", ...]:
        return tuple(replace(self, lane=lane) for lane in range(len(LANES)))


@dataclass(eq=False)
class Mesh:
    """One replica's ranks, from `initialize` to `shutdown`."""

    degrees: Degrees
    branch: Grid  # this rank's half, when each half runs one guidance branch
    replica_grid: Grid  # both halves together
    cfg: Group  # this rank and its partner in the other half
    cpu_group: dist.ProcessGroup | None = None  # all ranks, for small messages between hosts
    device_group: dist.ProcessGroup | None = None  # all ranks
    monitor: FaultMonitor | None = None
    stated_shares: tuple[int, ...] | None = None  # the user's, for each rank
    _lock: threading.RLock = field(default_factory=threading.RLock)

    @property
    def size(self) -> int:
        return self.replica_grid.ranks.size

    @property
    def best_shares(self) -> tuple[int, ...]:
        """The user's, or else in proportion to the ranks' speeds."""
        return reduced(self.stated_shares or shares_by(self.replica_grid.speeds or [1] * self.size))

    @contextmanager
    def collective_call(self) -> Iterator[None]:
        """Around code that all ranks run. Threads take turns, and no rank is left waiting for one that has raised."""
        if self.monitor is None:
            yield
            return
        with self._lock, platform().selected(), self.monitor.watching():
            yield

    def check_device(self, device: torch.device, subject: str) -> None:
        """Raise unless the groups can send tensors that lie there."""
        if self.cpu_group is None or not platform().is_card or device == own_device():
            return
        if device.type == "cpu" and dist.get_backend(self.device_group) != platform().backend:
            return  # The script has chosen gloo, which sends from anywhere.
        raise UsageError(
            f"{subject} is on {device}, but this rank's card is {own_device()}. Move it with .to(world.device), "
            'or load it with wrapper.load_pipeline(..., memory_limit="auto").'
        )

    def all_gather_object(self, value: _Value) -> list[_Value]:
        """Each rank's `value`. torch's own function would go on waiting when the groups are aborted."""
        if self.cpu_group is None:
            return [value] * self.size
        own = torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)
        lengths = self.all_gather_number(len(own))
        parts = all_gather(own, lengths, Group.of(self.cpu_group)).split(lengths)
        return [pickle.loads(part.numpy().tobytes()) for part in parts]

    def all_gather_number(self, number: int) -> list[int]:
        """Each rank's `number`, in a fraction of the time that objects take."""
        if self.cpu_group is None:
            return [number] * self.size
        numbers = torch.full((self.size,), number, dtype=torch.int64, device="cpu")
        return Group.of(self.cpu_group).route([1] * self.size, [1] * self.size).run(numbers).tolist()

    def barrier(self) -> None:
        if self.cpu_group is not None:
            wait_on_host(self.cpu_group.barrier(), self.cpu_group)

    def choose_exchange(self, exchange: Exchange | None) -> None:
        """Insist on one schedule or, with None, let each attention's shapes and the link decide."""
        self.branch, self.replica_grid = (replace(grid, exchange=exchange) for grid in (self.branch, self.replica_grid))

    def choose_shares(self, shares: Sequence[int] | None) -> None:
        """Insist on these or, with None, let the ranks' speeds decide."""
        self.stated_shares = None if shares is None else tuple(shares)
        self.use_shares(self.best_shares)

    def use_shares(self, shares: tuple[int, ...]) -> None:
        """From now on. All ranks must do so between the same calls."""
        if shares != self.replica_grid.shares.weights:
            self.replica_grid = replace(self.replica_grid, weights=shares)
            self.branch = replace(self.branch, weights=reduced(self._of_this_half(shares)))

    def connect(self) -> None:
        """Try each group, and measure the links and the ranks' speeds, unless that has been done. For all ranks.

        NCCL makes a group's communicator in its first collective, and that wait cannot be cut short by a fault.
        """
        if self.cpu_group is None or self.replica_grid.link is not None:
            return
        assert self.device_group is not None
        replica = Group.of(self.device_group)  # Shards and the VAE's bands travel in it.
        for group in dict.fromkeys((replica, self.branch.ranks, self.branch.ulysses, self.branch.ring, self.cfg)):
            if group.size > 1:
                try_first_transfer(group, self.all_gather_object)
        speeds = measure_speeds(self.all_gather_object)
        link = measure_link(self.replica_grid.ranks, self.all_gather_object)
        self.replica_grid = replace(self.replica_grid, link=link, speeds=speeds)
        if 1 < self.branch.ranks.size < self.size:  # The halves may be on different nodes.
            link = measure_link(self.branch.ranks, self.all_gather_object)
        self.branch = replace(self.branch, link=link, speeds=self._of_this_half(speeds))
        self.use_shares(self.best_shares)

    def _of_this_half(self, values: tuple[_Value, ...]) -> tuple[_Value, ...]:
        size = self.branch.ranks.size
        return values[self.cfg.rank * size : (self.cfg.rank + 1) * size]


_ONE = Group("", 1, (0,), 0)
# Stands for the mesh where nothing is divided, whether or not there are process groups.
ALONE = Mesh(Degrees(), Grid(_ONE, _ONE, _ONE), Grid(_ONE, _ONE, _ONE), _ONE)

_mesh: Mesh | None = None
_simulated: Mesh | None = None
_building = threading.Lock()


def current_mesh() -> Mesh:
    """This rank's mesh, however xfuser was set up. Raises if it was not, or in a way that we cannot use."""
    global _mesh
    if _simulated is not None:
        return _simulated
    if not is_initialized():
        raise StateError(
            "The process groups are not initialised. Call wrapper.initialize() first, "
            "or xfuser's initialize_model_parallel() or initialize_runtime_state()."
        )
    from xfuser.core.distributed import parallel_state

    with _building:
        # A script that set xfuser up itself may also have ended its groups and made new ones.
        if _mesh is None or _mesh.device_group is not parallel_state.get_model_replica_group().device_group:
            forget_mesh()
            _mesh = _mesh_over_xfuser()
        return _mesh


def forget_mesh() -> None:
    global _mesh
    mesh, _mesh = _mesh, None
    if mesh is not None and mesh.monitor is not None:
        mesh.monitor.close()


@contextmanager
def simulated(mesh: Mesh) -> Iterator[None]:
    """Have `current_mesh` return `mesh`, so that one process can count or time a rank's work on fake groups."""
    global _simulated
    previous, _simulated = _simulated, mesh
    try:
        yield
    finally:
        _simulated = previous


def is_initialized() -> bool:
    if not dist.is_initialized():  # Answers without the seconds that importing xfuser takes.
        return False
    from xfuser.core.distributed import parallel_state

    return parallel_state.model_parallel_is_initialized()


def check_torch_version() -> None:
    if torch.__version__ < "2.9.0a0":  # Compared as versions. NVIDIA's containers have alphas.
        raise StateError(f"dit-wrapper needs torch 2.9 or later, and this is {torch.__version__}. Upgrade torch.")


def _mesh_over_xfuser() -> Mesh:
    from xfuser.core.distributed import parallel_state

    check_torch_version()
    keep_device()
    if parallel_state.get_tp_group().world_size > 1 or parallel_state.get_pp_group().world_size > 1:
        raise UnsupportedError(
            "Tensor parallelism and PipeFusion are not supported. Give their ranks to ulysses_degree or ring_degree."
        )
    degrees = Degrees.filling(
        dist.get_world_size(),
        parallel_state.get_ulysses_parallel_world_size(),
        parallel_state.get_ring_parallel_world_size(),
        parallel_state.get_classifier_free_guidance_world_size(),
        parallel_state.get_data_parallel_world_size(),
    )
    sequence, replica = parallel_state.get_sp_group(), parallel_state.get_model_replica_group()
    cfg = parallel_state.get_cfg_group().device_group
    branch = Grid(Group.of(sequence.device_group), Group.of(sequence.ulysses_group), Group.of(sequence.ring_group))
    whole = branch if degrees.cfg_degree == 1 else _both_halves(branch, Group.of(replica.device_group))
    mesh = Mesh(degrees, branch, whole, Group.of(cfg), device_group=replica.device_group)
    if mesh.size > 1:
        device_groups = (replica.device_group, sequence.device_group, sequence.ulysses_group, sequence.ring_group, cfg)
        mesh.cpu_group = replica.cpu_group
        mesh.monitor = FaultMonitor(replica.cpu_group, list(dict.fromkeys(device_groups)), _TIMEOUT_ON_XFUSERS_GROUPS)
    return mesh


def _both_halves(branch: Grid, ranks: Group) -> Grid:
    """The grid of both guidance halves: the ring doubles if there is one, and otherwise the Ulysses group."""
    if branch.ring.size == 1:
        return Grid(ranks, ranks, branch.ring)
    return Grid(ranks, branch.ulysses, ranks.every(branch.ulysses.size))
