"""Placing a pipeline's weights for each call, within a limit."""

import functools
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from math import inf
from typing import Any

from diffusers import DiffusionPipeline
from torch import nn

from ..compat import is_offloaded
from ..costs import shares_by
from ..devices.current import own_device, platform
from ..distributed.agreement import check_agreement
from ..distributed.measuring import measure_host_bandwidth
from ..distributed.mesh import ALONE, Mesh
from ..errors import UsageError
from ..plans.geometry import Demand
from ..plans.language import Arguments
from ..runtime.adapter import STEPPING_MODELS, is_compiled_whole, refuse_whole_compilation
from ..runtime.features import Feature, Shares, Stage, feature_of, set_setup, setup_of
from ..runtime.hooks import attached
from ..screen import say
from ..wrapping.call import plans_of
from ..wrapping.pipeline import add_feature
from .blocks import bytes_on_card, slots_of, to_host
from .card import Card
from .choice import CallPlan, Machine, Placement, least_peak, plan_call
from .machine import Limits, limits_for
from .mapped_files import check_files_are_unchanged
from .sharding import TemporaryShards, can_be_sharded, is_sharded
from .survey import Parts, geometry_of, named_models, parts_of, sizes_of
from .vae import divide_vae_in_calls
from .vae_turns import taking_turns

_STEP_DOWN = 0.85  # of the peak that was too high
_PATIENCE = 4  # After its nth time out of memory, a size keeps to the lower limit for this many calls to the nth.


@dataclass
class _Shortage:
    """Of calls of one size that have run out of memory. Its cause, such as another program, may pass."""

    count: int = 0
    limit: float = inf
    calls_left: int = 0


class Placing(Feature):
    """Pipelines over the same models share one."""

    stage, needs_ranks = Stage.PLACEMENT, False

    def __init__(self, limits: Limits, host_bandwidth: float) -> None:
        self.limit, self.host_bandwidth = limits.least, host_bandwidth  # All ranks follow the smallest card.
        self.plan: CallPlan | None = None  # None with no limit, and while the user's own offloading holds the weights
        self._cap = limits.asked
        self._rooms = [limit / self.limit for limit in limits.of_each_rank] if self.limit < inf else []
        self._card = Card(own_device(), self.limit)
        self._shortages: dict[Demand, _Shortage] = {}
        self._demand = Demand()  # of the last call
        self._basis: object = None  # all that the plan was made from
        self._structure: object = None  # of the models, when it was followed
        self._is_followed = False
        self._shards: TemporaryShards | None = None
        self._said: set[str] = set()
        self._call_hooks: ExitStack | None = None  # They come off as the present call ends.

    def __str__(self) -> str:
        return "weights placed within a limit"

    @property
    def placement(self) -> Placement | None:
        return None if self.plan is None else self.plan.placement

    def detail(self) -> str:
        unplaced = "by your own offloading or shards" if self.limit < inf else "the ranks compute on the host's copy"
        return f"Placement: {self.placement or unplaced}"

    def add_to(self, pipe: DiffusionPipeline) -> None:
        add_feature(pipe, self)
        set_setup(pipe, replace(setup_of(pipe), device=self._card.device))

    def remove(self, pipe: DiffusionPipeline) -> None:
        self._card.leave()
        if self._shards is not None and not self._shards.have_changed():
            self._unshard()
        if self.plan is not None:
            self._card.release([model for model in named_models(pipe).values() if not is_sharded(model)])
        self._basis = None

    @contextmanager
    def around_call(self, pipe: DiffusionPipeline) -> Iterator[None]:
        """With a limit of the user's, torch raises there, and the call steps down."""
        models, capped = named_models(pipe).values(), nullcontext()
        if self._cap is not None and self.plan is not None and platform().is_card:
            held = bytes_on_card(models, self._card.device) + self._card.buffer_bytes
            capped = platform().capped(self._cap - held)  # type: ignore[assignment]
        check_files_are_unchanged(models)
        with capped, ExitStack() as hooks, attached([(vars(self), "_call_hooks", hooks)]):
            yield
        check_files_are_unchanged(models)  # The result could be a blend of two models.

    def plan_call(self, pipe: DiffusionPipeline, arguments: Arguments, mesh: Mesh, shares: Shares) -> Shares:
        demand = Demand.of(arguments, geometry_of(named_models(pipe)))
        if shortage := self._shortages.get(demand):
            shortage.calls_left -= 1
            shortage.limit = shortage.limit if shortage.calls_left >= 0 else inf
        self._plan(pipe, demand, mesh, shares)
        return shares if self.plan is None else self.plan.shares

    def begin_call(self, pipe: DiffusionPipeline, mesh: Mesh) -> None:
        self._card.unsettle()
        if self.plan is None:
            return
        placement = self.plan.placement
        if not self._is_followed:
            self._follow(pipe, placement, mesh)
        elif placement.divides_vae:  # It may be another pipeline over the same models.
            divide_vae_in_calls(pipe)
        joint = [placement.kind == "shards", placement.divides_vae, placement.vae_turns, self.plan.shares]
        check_agreement({"the placement": joint}, mesh, "Give every rank of a replica the same models.")
        if placement.vae_turns > 1 and self._call_hooks is not None:
            self._call_hooks.enter_context(attached(taking_turns(pipe.vae, placement.vae_turns)))
        if self._demand.height and (how := str(replace(placement, peak=0))) not in self._said:
            self._said.add(how)  # Not for each size that gives the same.
            say(self.detail(), sys.stderr)  # A script's own output may be data.

    @contextmanager
    def around_callback(self, tensors: dict[str, Any]) -> Iterator[None]:
        self._card.unsettle()
        yield
        self._card.unsettle()

    def place(self, pipe: DiffusionPipeline, demand: Demand, mesh: Mesh = ALONE) -> None:
        """Outside a call, on all ranks of `mesh`. With an empty demand, it only lets each model be called."""
        self._plan(pipe, demand, mesh, mesh.best_shares)
        self.begin_call(pipe, mesh)

    def make_room(self) -> bool:
        if self.plan is None or (self._shards is not None and self._shards.have_changed()):
            return False
        least, peak = least_peak(self.plan.sizes, self.plan.machine), self.plan.placement.peak
        if least + 1 >= min(peak, self.plan.machine.limit):
            return False
        shortage = self._shortages.setdefault(self._demand, _Shortage())
        shortage.count += shortage.limit == inf  # One shortage may take several steps down.
        shortage.limit, shortage.calls_left = max(least + 1, _STEP_DOWN * peak), _PATIENCE**shortage.count
        self._basis = None
        self._card.leave()
        if self._shards is not None:  # Their groups may not outlast this.
            self._unshard()
        return True

    def _plan(self, pipe: DiffusionPipeline, demand: Demand, mesh: Mesh, shares: Shares) -> None:
        """A call that needs the placement which is there leaves it alone."""
        if self.limit == inf:
            return
        models, lowered = named_models(pipe), self._shortages.get(demand, _Shortage()).limit
        limit = min(lowered, self.limit)
        basis = (
            demand,
            shares,
            limit,
            self.host_bandwidth,
            mesh.degrees,
            id(mesh.device_group),
            [*map(id, models.values())],
        )
        # Whatever is added to a resident model lands on the card, so its layers need not be searched.
        is_resident = self.plan is not None and self.plan.placement.kind == "resident"
        if basis == self._basis and self._is_followed and (is_resident or self._structure == _structure_of(pipe)):
            return
        self._demand, self._is_followed, self._card.limit = demand, False, self.limit
        if any(is_offloaded(model) or (is_sharded(model) and not self._shards) for model in models.values()):
            self._card.leave()
            self.plan = None
            return
        parts = parts_of(models, plans_of(pipe))
        rooms = self._rooms if len(self._rooms) == mesh.size else [1.0] * mesh.size
        # A fast card may have no room for its share.
        candidates = [shares] if mesh.stated_shares else [shares, shares_by(rooms)]
        machine = self._machine(pipe, parts, mesh, limit, may_shard=lowered == inf)
        sizes_for = functools.partial(sizes_of, parts, demand, mesh.degrees)
        self.plan, self._basis = plan_call(sizes_for, machine, candidates, rooms, mesh.cfg.size), basis

    def _machine(
        self, pipe: DiffusionPipeline, models: Mapping[str, Parts], mesh: Mesh, limit: float, may_shard: bool
    ) -> Machine:
        link = mesh.replica_grid.link
        may_shard &= all(
            parts.blocks and can_be_sharded(parts.model) and not is_compiled_whole(pipe, parts.model)
            for parts in models.values()
            if parts.denoises
        )
        return Machine(
            limit, mesh.size if may_shard and link else 1, link.bandwidth if link else 1, self.host_bandwidth
        )

    def _follow(self, pipe: DiffusionPipeline, placement: Placement, mesh: Mesh) -> None:
        if self._shards is not None and placement.kind != "shards" and self._shards.have_changed():
            raise UsageError(
                "This call needs another placement, but the shards have been edited. Load the model again."
            )
        self._card.leave()
        if self._shards is not None and (placement.kind != "shards" or not self._shards.fit(pipe, mesh)):
            self._unshard()
        models = parts_of(named_models(pipe), plans_of(pipe))
        denoisers = {name: parts for name, parts in models.items() if parts.denoises}
        if placement.kind in ("modulation ahead", "streamed"):
            for parts in denoisers.values():
                refuse_whole_compilation(pipe, parts.model, "it does not fit the card, and weights are fetched")
        if placement.divides_vae:
            divide_vae_in_calls(pipe)
        if placement.kind == "shards":
            if self._shards is None:
                for block in (block for parts in models.values() for block in parts.blocks):
                    to_host(slots_of(block), self._card.device)
                self._shards = TemporaryShards(pipe)
            models = {name: parts for name, parts in models.items() if name not in denoisers}
        self._card.follow(placement, models)
        self._structure, self._is_followed = _structure_of(pipe), True

    def _unshard(self) -> None:
        assert self._shards is not None
        self._shards.undo()
        self._shards = None


def place_within(limits: Limits, pipe: DiffusionPipeline, mesh: Mesh) -> Placing:
    """From now on each call places the weights for its own size. All ranks of `mesh` come here."""
    placing = Placing(limits, measure_host_bandwidth(mesh.all_gather_object) if limits.least < inf else 1)
    placing.add_to(pipe)
    placing.place(pipe, Demand())
    return placing


def limits_with(parts: Iterable[Any], asked: float | None, mesh: Mesh) -> Limits:
    """These may have weights on the card already."""
    return limits_for(mesh, asked, bytes_on_card((part for part in parts if isinstance(part, nn.Module)), own_device()))


def moves_weights(pipe: DiffusionPipeline) -> bool:
    """Whether its models take turns on the card."""
    placement = getattr(placing_of(pipe), "placement", None)
    if placement is None:
        return any(map(is_offloaded, named_models(pipe).values()))
    return placement.kind != "resident"


def placing_of(pipe: DiffusionPipeline) -> Placing | None:
    return feature_of(pipe, Placing)


def _structure_of(pipe: DiffusionPipeline) -> object:
    """It changes with all in the pipeline that a placement depends on."""
    models = named_models(pipe).values()
    denoisers = {name: model for name, model in named_models(pipe).items() if name.startswith(STEPPING_MODELS)}
    ahead = [len(parts.modulation) for parts in parts_of(denoisers, plans_of(pipe)).values()]
    weights = [(id(holder), name, item.shape, item.dtype) for model in models for holder, name, item in slots_of(model)]
    ways = [(is_offloaded(model), is_sharded(model), is_compiled_whole(pipe, model)) for model in models]
    vae = [getattr(getattr(pipe, "vae", None), name, None) for name in ("use_tiling", "use_slicing")]
    return hash(tuple(weights)), ways, vae, ahead, [plan is None for plan in plans_of(pipe).values()]
