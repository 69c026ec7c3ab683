"""Choosing where the weights go, from sizes and speeds alone. All sizes are in bytes. Nothing here needs torch."""

import bisect
import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import ceil
from statistics import median_high
from typing import Literal, NamedTuple

from ..errors import UsageError

# An expert denoises some of the steps. A companion, such as a ControlNet, runs beside it in each of them.
Role = Literal["expert", "companion", "encoder", "other"]
Kind = Literal["resident", "in turn", "modulation ahead", "shards", "streamed"]

RESERVE = 0.08  # of the limit, for the allocator's fragments and the libraries' workspaces
VAE_TURNS = (2, 4, 8)  # in which it may work on a rank's bands
_BLOCKS_IN_FLIGHT = 2  # when they are streamed: one runs while the next arrives
_BLOCKS_GATHERED = 3  # when they are sharded: those two, and the buffer that the second arrives in
_UNITS = {"KB": 1e3, "MB": 1e6, "GB": 1e9, "TB": 1e12, "KIB": 2**10, "MIB": 2**20, "GIB": 2**30, "TIB": 2**40}


@dataclass(frozen=True)
class ModelSize:
    role: Role
    total: int
    blocks: tuple[int, ...] = ()  # the parts that can leave the card, in the order that they run
    fixed: int = 0  # the rest
    modulation: tuple[int, ...] = ()  # of each block, the weights whose outputs can be computed ahead
    activations: int = 0
    divided_activations: int | None = None  # of a VAE that can be cut into bands
    activations_in_turns: tuple[int, ...] = ()  # of one that can also take those in turn, for each of VAE_TURNS

    @property
    def denoises(self) -> bool:
        return self.role in ("expert", "companion")

    def scaled(self, factor: float) -> "ModelSize":
        """With its blocks so much smaller."""
        blocks, modulation = (tuple(int(factor * size) for size in sizes) for sizes in (self.blocks, self.modulation))
        return replace(self, total=self.total - sum(self.blocks) + sum(blocks), blocks=blocks, modulation=modulation)

    def without_modulation(self) -> "ModelSize":
        pairs = itertools.zip_longest(self.blocks, self.modulation, fillvalue=0)
        return replace(self, blocks=tuple(size - part for size, part in pairs), modulation=())


class Machine(NamedTuple):
    limit: float  # of what a rank may take of its card
    shard_ranks: int = 1  # 1 if these models cannot be sharded
    link_bandwidth: float = 1  # a second, between the cards
    host_bandwidth: float = 1  # and from the host's page-locked memory to a card


@dataclass(frozen=True)
class Placement:
    kind: Kind
    peak: int  # of a rank's card, with the reserve
    divides_vae: bool = False
    vae_turns: int = 1  # With more, each rank works on that many bands, one after the other.
    modulates_ahead: bool = False
    # For each model: which of its blocks are on the card while it runs, and how much other models may keep there.
    kept: Mapping[str, frozenset[int]] = field(default_factory=dict)
    spare: Mapping[str, int] = field(default_factory=dict)
    blocks: int = 0  # of one step's models
    streamed_blocks: int = 0
    step_bytes: int = 0  # that reach the card in each forward, while other blocks run
    step_seconds: float = 0  # for which they travel
    # What reaches the card once in each call, from pageable memory.
    stage_bytes: Mapping[str, int] = field(default_factory=dict)  # of each model that does not denoise
    returning_bytes: int = 0  # of the denoisers' blocks, which those have evicted
    modulation_bytes: int = 0  # unless the table is there from an earlier call

    def __str__(self) -> str:
        in_turn = "the encoders, the VAE and any idle expert wait on the host"
        ahead = ["modulation is computed ahead"] if self.modulates_ahead else []
        streamed = f"{self.streamed_blocks} of {self.blocks} blocks are streamed from the host"
        how = {
            "resident": "all weights are on the card",
            "in turn": in_turn,
            "modulation ahead": ", ".join([*ahead, f"and {in_turn}"]),
            "shards": "the denoisers are sharded, and the encoders and the VAE wait on the host",
            "streamed": ", ".join([streamed, *ahead, f"and {in_turn}"]),
        }
        vae = "; the VAE is divided" if self.divides_vae else ""
        vae += f"; the VAE works on bands in {self.vae_turns} turns" if self.vae_turns > 1 else ""
        return f"{how[self.kind]}{vae} (peak about {in_words(self.peak)})"


class CallPlan(NamedTuple):
    shares: tuple[int, ...]  # each rank's part of the tokens
    placement: Placement  # which also says whether the VAE must be divided
    sizes: Mapping[str, ModelSize]
    machine: Machine


def plan_call(
    sizes_for: Callable[[float], Mapping[str, ModelSize]],
    machine: Machine,
    candidates: Sequence[tuple[int, ...]],
    rooms: Sequence[float],
    halves: int,
) -> CallPlan:
    """With the first of the `candidates` for the shares that fits. `sizes_for` takes the busiest rank's load."""
    for shares in candidates:
        sizes = sizes_for(largest_load(shares, rooms, halves))
        if least_peak(sizes, machine) <= machine.limit:
            break
    return CallPlan(shares, choose(sizes, machine), sizes, machine)


def choose(models: Mapping[str, ModelSize], machine: Machine) -> Placement:
    """The fastest placement that fits. Raises UsageError, with the size needed, if none does."""
    room = machine.limit * (1 - RESERVE)
    for turns, sizes in _with_each_count_of_turns(models):
        if fitting := [each for each in _candidates(sizes, machine, room) if each.peak <= room]:
            best = min(fitting, key=lambda each: each.step_seconds)  # Of equals, the first moves the least.
            return replace(best, peak=ceil(best.peak / (1 - RESERVE)), vae_turns=turns)
    raise UsageError(
        f"This call needs about {in_words(least_peak(models, machine))} of each card, even with every block streamed, "
        f"and the limit is {in_words(machine.limit)}. Try a smaller size or batch, more ranks, or --enable_tiling for "
        "the VAE. If the card has more room than that, raise the memory limit.",
        mentions=["enable_tiling"],
    )


def least_peak(models: Mapping[str, ModelSize], machine: Machine) -> int:
    unsharded = machine._replace(shard_ranks=1)
    peaks = (each.peak for _, sizes in _with_each_count_of_turns(models) for each in _candidates(sizes, unsharded, 0))
    return ceil(min(peaks) / (1 - RESERVE))


def limit_giving(kind: Kind, models: Mapping[str, ModelSize], machine: Machine) -> float:
    """One in the middle of those under which `choose` takes this kind. For trying each on a small model."""
    least, most = least_peak(models, machine) + 1, choose(models, machine._replace(limit=1e18)).peak + 1
    limits = [least + (most - least) * step / 200 for step in range(201)]
    return median_high(limit for limit in limits if choose(models, machine._replace(limit=limit)).kind == kind)


def largest_load(shares: Sequence[int], rooms: Sequence[float], halves: int) -> float:
    """The most tokens on a rank of a guidance half, in equal shares, for each unit of the smallest card's room."""
    size = len(shares) // halves
    means = [sum(shares[rank - rank % size :][:size]) / size for rank in range(len(shares))]
    return max(part / mean / room for part, mean, room in zip(shares, means, rooms, strict=True)) * min(rooms)


def read_limit(limit: object) -> float | None:
    """Bytes, or None for "auto"."""
    if limit == "auto":
        return None
    found = re.fullmatch(r"(\d+\.?\d*) ?([KMGT]I?B)", str(limit).strip().upper())
    size = float(found[1]) * _UNITS[found[2]] if found else limit
    if isinstance(size, bool) or not isinstance(size, int | float) or not size >= 1000:
        raise UsageError(f'must be "auto" or a size with its unit, such as 20GB or 22.5GiB, not {limit!r:.60}')
    return size


def checked_limit(memory_limit: object) -> float | None:
    try:
        return read_limit(memory_limit)
    except UsageError as error:
        raise UsageError(f"memory_limit {error}.") from None


def in_words(size: float) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.3g} MB"


def _with_each_count_of_turns(models: Mapping[str, ModelSize]) -> Iterator[tuple[int, Mapping[str, ModelSize]]]:
    """From the fewest, since each turn computes the rows beside its band again."""
    yield 1, models
    for name, model in models.items():
        for turns, size in zip(VAE_TURNS, model.activations_in_turns, strict=False):
            yield turns, {**models, name: replace(model, activations=size, divided_activations=None)}


def _candidates(models: Mapping[str, ModelSize], machine: Machine, room: float) -> Iterator[Placement]:
    """From the fastest. Each comes without and with a divided VAE, since that changes what the ranks must do alike."""
    divided = {
        name: replace(model, activations=model.divided_activations or model.activations)
        for name, model in models.items()
    }
    variants = [(False, models), (True, divided)] if divided != models else [(False, models)]
    for divides_vae, sizes in variants:
        activations = max(model.activations for model in sizes.values())
        yield Placement("resident", sum(model.total for model in sizes.values()) + activations, divides_vae)
    can_modulate = any(any(model.modulation) for model in models.values())
    kinds: list[Kind] = ["in turn"]
    if can_modulate:
        kinds.append("modulation ahead")
    if machine.shard_ranks > 1:
        kinds.append("shards")
    for kind in (*kinds, "streamed"):
        is_ahead = can_modulate and kind in ("modulation ahead", "streamed")
        for divides_vae, sizes in variants:
            yield replace(_in_stages(kind, is_ahead, sizes, machine, room), divides_vae=divides_vae)


def _in_stages(kind: Kind, is_ahead: bool, models: Mapping[str, ModelSize], machine: Machine, room: float) -> Placement:
    """One model has the card at a time. The denoisers' blocks give way to another only as far as they must."""
    denoisers = {name: model for name, model in models.items() if model.denoises}
    modulation = [size for model in denoisers.values() for size in model.modulation] if is_ahead else []
    if is_ahead:
        denoisers = {name: model.without_modulation() for name, model in denoisers.items()}
    fixed = sum(model.fixed for model in models.values())
    working = max((model.activations for model in denoisers.values()), default=0)
    working = max([working, *modulation])  # Each of those layers visits the card before the blocks run.
    largest = max((size for model in denoisers.values() for size in model.blocks), default=0)
    weights = _in_one_step(denoisers, {name: sum(model.blocks) for name, model in denoisers.items()})
    share = 1.0  # of each denoiser's blocks that is kept
    if kind == "shards":
        fixed += ceil(sum(sum(model.blocks) for model in denoisers.values()) / machine.shard_ranks)
        working, share = working + _BLOCKS_GATHERED * largest, 0
    elif kind == "streamed":
        working += _BLOCKS_IN_FLIGHT * largest
        share = min(1, max(0, room - fixed - working) / max(weights, 1))
    kept = {name: _spread(model.blocks, share * sum(model.blocks)) for name, model in denoisers.items()}
    held = {name: sum(model.blocks[index] for index in kept[name]) for name, model in denoisers.items()}
    streamed = weights - _in_one_step(denoisers, held)
    on_card = _in_one_step(denoisers, held)
    # In what room is left, the next expert's first blocks arrive while this one still runs.
    early = int(max(0, min(room - fixed - working - on_card, sum(held.values()) - on_card)))
    spare = {name: on_card + early - held[name] for name in denoisers}
    peak, displaced = fixed + working + on_card + early, 0
    for name, model in models.items():
        if not model.denoises:
            is_streamed = model.role == "encoder" and bool(model.blocks)
            own = _BLOCKS_IN_FLIGHT * max(model.blocks) if is_streamed else sum(model.blocks)
            need = fixed + model.activations + own
            # An encoder keeps these only once it runs again and again, as it does to write a prompt.
            kept[name] = _spread(model.blocks, room - need if is_streamed else own)
            spare[name] = int(min(on_card, max(0, room - need)))
            peak, displaced = max(peak, need + spare[name]), max(displaced, on_card - spare[name])

    travelling = {"streamed": streamed, "shards": weights * (1 - 1 / machine.shard_ranks)}.get(kind, 0)
    experts = [held[name] for name, model in denoisers.items() if model.role == "expert"]
    blocks = _in_one_step(denoisers, {name: len(model.blocks) for name, model in denoisers.items()})
    return Placement(
        kind,
        peak,
        modulates_ahead=is_ahead,
        kept=kept,
        spare=spare,
        blocks=blocks,
        streamed_blocks=blocks - _in_one_step(denoisers, {name: len(kept[name]) for name in denoisers}),
        step_bytes=int(travelling),
        step_seconds=travelling / (machine.link_bandwidth if kind == "shards" else machine.host_bandwidth),
        stage_bytes={name: sum(model.blocks) for name, model in models.items() if not model.denoises},
        returning_bytes=sum(experts) - early if len(experts) > 1 else displaced,
        modulation_bytes=sum(modulation),
    )


def _in_one_step(denoisers: Mapping[str, ModelSize], amounts: Mapping[str, int]) -> int:
    """The amount of the largest expert, and of all its companions."""
    experts = [amount for name, amount in amounts.items() if denoisers[name].role == "expert"]
    return sum(amounts.values()) - sum(experts) + max(experts, default=0)


def _spread(blocks: tuple[int, ...], budget: float) -> frozenset[int]:
    """Those to keep. The others' bytes are spread evenly over the blocks, so that each arrives while several run."""

    def kept_at(rate: int) -> list[int]:
        """If so many bytes arrive while each block runs."""
        kept, arrived = [], 0
        for index, size in enumerate(blocks):
            if (arrived := arrived + rate) < size:
                kept.append(index)
            else:
                arrived -= size
        return kept

    def fits(rate: int) -> bool:
        return sum(blocks[index] for index in kept_at(rate)) <= budget

    return frozenset(kept_at(bisect.bisect_left(range(max(blocks, default=0)), True, key=fits)))
