"""Checking and choosing degrees. Nothing here needs torch, so the command can answer at once."""

import heapq
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, asdict, dataclass
from math import gcd, prod

from .costs import EXCHANGES, ForwardCost, Hardware, Link, estimate_forward, pace, shares_by
from .errors import UsageError

LARGEST_SHARE = 100
_USUAL_HEAD_WIDTH = 128
_MOST_DEALT = 1000  # Of more prompts, so many show how long all take.
_LEAST_GAIN = 1.02  # for which a simpler layout is given up


@dataclass(frozen=True)
class Degrees:
    ulysses_degree: int = 1
    ring_degree: int = 1
    cfg_degree: int = 1
    data_parallel_degree: int = 1

    def __post_init__(self) -> None:
        for name, degree in asdict(self).items():
            if not isinstance(degree, int) or degree < 1:
                raise UsageError(f"{name} must be a whole number of at least 1, not {degree!r}.")
        if self.cfg_degree > 2:
            raise UsageError(
                f"cfg_degree is {self.cfg_degree}, but guidance has only two branches. "
                "Use 1 or 2, and give the other ranks to ulysses_degree or ring_degree."
            )

    def __str__(self) -> str:
        names = ("Ulysses", "Ring", "CFG", "data")
        factors = [f"{name} {degree}" for name, degree in zip(names, asdict(self).values(), strict=True) if degree > 1]
        return " x ".join(factors) or "one rank"

    @staticmethod
    def filling(ranks: int, ulysses: int | None, ring: int | None, cfg: int | None, data: int | None) -> "Degrees":
        """The degrees that were given, for `ranks` ranks. With neither of the first two, Ulysses takes what is left."""
        degrees = Degrees(*(1 if degree is None else degree for degree in (ulysses, ring, cfg, data)))
        if ulysses is None and ring is None:
            degrees = Degrees(max(1, ranks // degrees.ranks), 1, degrees.cfg_degree, degrees.data_parallel_degree)
        if degrees.ranks != ranks:
            factors = " x ".join(f"{name}={degree}" for name, degree in asdict(degrees).items())
            raise UsageError(
                f"The degrees multiply to {degrees.ranks} ({factors}), but the world size is {ranks}. "
                f"Change the degrees, or start {degrees.ranks} processes with torchrun."
            )
        return degrees

    @property
    def ranks(self) -> int:
        return prod(asdict(self).values())

    @property
    def replica_ranks(self) -> int:
        return self.ranks // self.data_parallel_degree


# The seconds for which weights come from the host in each forward, with these degrees and this room on a card.
Streaming = Callable[[Degrees, float], float]


@dataclass(frozen=True)
class Workload:
    """What a choice of degrees depends on.

    Args:
        heads: Of the model's attention.
        tokens: In one forward.
        guided: Whether each step has two guidance branches.
        prompts: How many calls the script can deal out to replicas.
        width: Of a token. By default it is 128 for each head.
        blocks: With an attention over all tokens.
        itemsize: The bytes of one number.
        has_lanes: Whether the model's plan allows lanes.
        batch: The results in each call.
        widening: The bytes that a card reads and writes in each forward, to widen weights that are stored quantised.
        is_w8a8: Whether the linear layers multiply in 8 bits.

    Raises:
        UsageError: A count is not a whole number of at least 1.

    Example:
        >>> wrapper.initialize(workload=wrapper.Workload(heads=24, tokens=4608))
    """

    heads: int
    tokens: int
    guided: bool = False
    prompts: int = 1
    _: KW_ONLY
    width: int | None = None
    blocks: int = 40
    itemsize: int = 2
    has_lanes: bool = True
    batch: int = 1
    widening: float = 0
    is_w8a8: bool = False

    def __post_init__(self) -> None:
        for name in ("heads", "tokens", "prompts", "blocks", "itemsize", "batch", "width"):
            value = getattr(self, name)
            if not (isinstance(value, int) and value >= 1) and (name, value) != ("width", None):
                raise UsageError(f"A workload's {name} must be a whole number of at least 1, not {value!r}.")

    def layouts(self, ranks: int) -> list[Degrees]:
        """Every way to use `ranks` ranks, from the one that sends the least."""
        layouts = [
            Degrees(ranks // (data * cfg * ring), ring, cfg, data)
            for data in range(1, ranks + 1)
            for cfg in ((1, 2) if self.guided else (1,))
            for ring in range(1, ranks + 1)
            if ranks % (data * cfg * ring) == 0
        ]
        return sorted(layouts, key=lambda degrees: (self.traffic(degrees), degrees.ring_degree, degrees.cfg_degree))

    def best_layout(self, hardware: Hardware, among: Sequence[Degrees] = ()) -> Degrees:
        """The one in which all prompts are done soonest. It may have replicas that get none."""
        return soonest(
            {degrees: self.seconds(degrees, hardware) for degrees in among or self.layouts(len(hardware.speeds))}
        )

    def seconds(self, degrees: Degrees, hardware: Hardware, streaming: Streaming | None = None) -> float:
        """For one step of every prompt. Each prompt goes to the fastest replica that is free."""
        firsts = range(0, degrees.ranks, degrees.replica_ranks)
        steps = [self._step_seconds(degrees, hardware, first, streaming) for first in firsts]
        dealt, end = min(self.prompts, _MOST_DEALT), 0.0
        replicas = sorted((0.0, step) for step in steps)  # when each is free, and how long it takes
        for _ in range(dealt):
            free, step = replicas[0]
            heapq.heapreplace(replicas, (free + step, step))
            end = max(end, free + step)
        return end * self.prompts / dealt

    def least_seconds(self, hardware: Hardware) -> float:
        """The limit for one step of every call: the cards' arithmetic, with every weight resident and nothing sent."""
        cost = self.forward_cost(1, 1)
        return self.prompts * (1 + self.guided) * (cost.flops - cost.widening_flops) / sum(hardware.speeds)

    def forward_cost(self, ulysses: int, ring: int, shares: Sequence[int] = (1,), batch: int = 1) -> ForwardCost:
        """For a rank with the mean share, but with the transfers of the largest."""
        if len(set(shares)) > 1:  # Each rank then keeps its own queries.
            ulysses, ring = 1, ulysses * ring
        width, batch = self.width or _USUAL_HEAD_WIDTH * self.heads, batch * self.batch
        vectors = vectors_sent(self.heads, self.tokens, self.tokens, ulysses, ring) * max(shares) * len(shares)
        sent = vectors / sum(shares) * batch * self.blocks * self.itemsize * width / self.heads
        return estimate_forward(
            self.blocks, width, self.tokens, ulysses * ring, sent, batch, self.has_lanes, self.widening, self.is_w8a8
        )

    def best_shares(self, ulysses: int, ring: int, speeds: Sequence[float], link: Link) -> tuple[int, ...]:
        """By the speeds, unless that costs more on the link than waiting for the slowest card does."""
        return min(
            (shares_by(speeds), (1,) * len(speeds)),
            key=lambda shares: self.forward_cost(ulysses, ring, shares).seconds(link, pace(speeds, shares)),
        )

    def traffic(self, degrees: Degrees) -> float:
        """The bytes that a rank sends in one step, with equal shares."""
        forwards, ulysses, ring = self._division(degrees)
        return forwards * self.forward_cost(ulysses, ring).sent

    def _division(self, degrees: Degrees) -> tuple[int, int, int]:
        """A rank's forwards in a step, and the Ulysses and Ring degrees of each."""
        if self.guided:
            return 2 // degrees.cfg_degree, degrees.ulysses_degree, degrees.ring_degree
        if degrees.ring_degree > 1:
            return 1, degrees.ulysses_degree, degrees.ring_degree * degrees.cfg_degree
        return 1, degrees.ulysses_degree * degrees.cfg_degree, 1

    def _step_seconds(self, degrees: Degrees, hardware: Hardware, first: int, streaming: Streaming | None) -> float:
        """On the replica that starts at rank `first`."""
        (forwards, ulysses, ring), end, link = self._division(degrees), first + degrees.replica_ranks, hardware.link
        fetching = streaming(degrees, min(hardware.rooms[first:end])) if streaming else 0
        slowest = 0.0
        for start in range(first, end, ulysses * ring):
            speeds = hardware.speeds[start : start + ulysses * ring]
            cost = self.forward_cost(ulysses, ring, shares := self.best_shares(ulysses, ring, speeds, link))
            # Streamed weights and attention's tensors reach a card through the same slot.
            in_the_slot = fetching + cost.sent / max(link.bandwidth, hardware.host_bandwidth) if fetching else 0
            slowest = max(slowest, cost.seconds(link, pace(speeds, shares)), in_the_slot)
        return forwards * slowest


def soonest(seconds: Mapping[Degrees, float]) -> Degrees:
    """Of those that are about as fast, the first."""
    return next(degrees for degrees, own in seconds.items() if own <= _LEAST_GAIN * min(seconds.values()))


def why_idle(workload: Workload, degrees: Degrees, hardware: Hardware) -> str:
    """One line for a chosen layout in which a replica gets no prompt, and otherwise nothing."""
    if degrees.data_parallel_degree <= workload.prompts:
        return ""
    return (
        f"Each result gets {degrees.replica_ranks} of the {degrees.ranks} ranks, since more would not make it sooner "
        f"at this size, over a link of {hardware.link.bandwidth / 1e9:.2g} GB/s. Degrees of your own override that."
    )


def check_settings(timeout: float, exchange: str | None) -> None:
    """`initialize`'s other arguments."""
    if not timeout > 0:
        raise UsageError(f"timeout must be a positive number of seconds, not {timeout!r}.")
    if exchange not in (None, *EXCHANGES):
        raise UsageError(f'exchange must be "packed", "overlapped", "lanes" or None, not {exchange!r}.')


def check_shares(shares: Sequence[int] | None, degrees: Degrees) -> None:
    if shares is None:
        return
    is_list = isinstance(shares, list | tuple) and len(shares) == degrees.replica_ranks
    if not (is_list and all(isinstance(part, int) and 1 <= part <= LARGEST_SHARE for part in shares)):
        raise UsageError(
            f"shares must be {degrees.replica_ranks} whole numbers from 1 to {LARGEST_SHARE}, one for each rank of a "
            f"replica, not {shares!r:.60}."
        )


def vectors_sent(heads: int, queries: int, keys: int, ulysses: int, ring: int) -> float:
    """How many vectors of one head a rank sends in one attention, on average, under either schedule."""
    each, left_over = divmod(heads, ulysses)
    # Heads that do not divide go to smaller teams, and each team needs their keys and values.
    team = gcd(left_over, ulysses)
    queries_and_outputs = 2 * (each * (ulysses - 1) + left_over / team * (team - 1))
    keys_and_values = 2 * (each + left_over / team) * (ulysses * ring - 1)
    return (queries_and_outputs * queries + keys_and_values * keys) / (ulysses * ring)
