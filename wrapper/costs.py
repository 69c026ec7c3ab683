"""What transfers and forwards cost. Schedules and layouts are chosen by this, and the projection is built on it.

Nothing here needs torch.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import gcd, inf
from typing import Literal, NamedTuple

# The first two are the schedules of one attention. Lanes span the whole forward.
Exchange = Literal["packed", "overlapped", "lanes"]
SCHEDULES: tuple[Exchange, ...] = ("packed", "overlapped")
EXCHANGES: tuple[Exchange, ...] = (*SCHEDULES, "lanes")

LANES = (3, 2)  # their parts of a rank's tokens. The last is the smaller, since less work is left to hide its transfer.
MOST_ROUNDS = 4  # into which the overlapped schedule cuts a rank's heads
_TRANSFERS: dict[Exchange, int] = {"packed": 2, "overlapped": 4 * MOST_ROUNDS + 2, "lanes": 3 * len(LANES)}
# A second lane passes over the weights again, which costs as much as so many tokens, and results have to be merged.
_TOKENS_FOR_A_LANE, _COST_OF_MERGING = 75, 1.04
_NEVER_HIDDEN = 1 / 6  # of the overlapped schedule's transfers: the first to arrive, and the last
_LIKE_THE_FASTEST = 0.9  # Cards within a tenth of each other count as equal, so that noise changes no share.
_STEPS_OF_SPEED = 12
_SECONDS_TO_CHECK_A_VAE = 0.01  # for which the ranks compare its weights and its input


class Link(NamedTuple):
    """How fast the ranks of a group can trade tensors, all at once."""

    latency: float  # seconds for an all-to-all of next to nothing, its launch included
    bandwidth: float  # bytes a second that each rank sends to the others

    def __str__(self) -> str:
        return f"{self.bandwidth / 1e9:.3g} GB/s, with {self.latency * 1e6:.0f} us for each transfer"

    def best_exchange(self, sent: float) -> Exchange:
        """The faster schedule for an attention in which each rank sends `sent` bytes.

        Overlapping hides all of the time on the wire but one round's, and pays the latency of many more transfers.
        """
        hidden = sent / self.bandwidth * (1 - 1 / MOST_ROUNDS)
        paid = self.latency * (_TRANSFERS["overlapped"] - _TRANSFERS["packed"])
        return "overlapped" if hidden > paid else "packed"


class Hardware(NamedTuple):
    """All ranks, as they were measured or are assumed to be."""

    link: Link
    speeds: tuple[float, ...]  # operations a second
    rooms: tuple[float, ...]  # the bytes that are free on each card
    host_bandwidth: float  # bytes a second, from the host's page-locked memory to a card
    pageable_bandwidth: float = 12e9  # the same from any other, which the host's own copying limits

    def times(self, ranks: int, room: float = inf) -> "Hardware":
        return self._replace(speeds=self.speeds[:1] * ranks, rooms=(room,) * ranks)


# What the projection assumes for one card, in bf16. docs/benchmarks.md says where the figures come from.
ASSUMED = {
    "H100, NVLink": Hardware(Link(latency=20e-6, bandwidth=200e9), (400e12,), (inf,), 25e9, 25e9),
    "4090, PCIe 4 x16": Hardware(Link(latency=20e-6, bandwidth=8e9), (140e12,), (inf,), 24e9, 12e9),
    "4090, PCIe 4 x8": Hardware(Link(latency=20e-6, bandwidth=4e9), (140e12,), (inf,), 12e9, 8e9),
}


def _card(like: str, speed: float, gibibytes: int) -> Hardware:
    """The driver, NCCL and a screen take about 1 GiB."""
    return ASSUMED[like]._replace(speeds=(speed,), rooms=((gibibytes - 1) * 2**30,))


# Common cards, each at 0.85 of its maker's figure for bf16, or less where that is seldom reached.
CARDS = {
    "3090": _card("4090, PCIe 4 x16", 60e12, 24),
    "4060ti": _card("4090, PCIe 4 x8", 37e12, 16),
    "4080": _card("4090, PCIe 4 x16", 83e12, 16),
    "4090": _card("4090, PCIe 4 x16", 140e12, 24),
    "5090": _card("4090, PCIe 4 x16", 178e12, 32),
    "a100-40": _card("H100, NVLink", 220e12, 40),
    "h100": _card("H100, NVLink", 400e12, 80),
}


def levelled(speeds: Sequence[float]) -> tuple[float, ...]:
    """Each speed, or that of a faster card which it is nearly like."""
    levels: list[float] = []
    for speed in sorted(speeds, reverse=True):
        if not levels or speed < _LIKE_THE_FASTEST * levels[-1]:
            levels.append(speed)
    return tuple(min(level for level in levels if level >= speed) for speed in speeds)


def shares_by(amounts: Sequence[float]) -> tuple[int, ...]:
    """Small whole numbers in about their proportion."""
    return reduced([max(1, round(_STEPS_OF_SPEED * amount / max(amounts))) for amount in levelled(amounts)])


def reduced(shares: Sequence[int]) -> tuple[int, ...]:
    return tuple(part // gcd(*shares) for part in shares)


def pace(speeds: Sequence[float], shares: Sequence[int]) -> float:
    """The speed of equal cards that would finish equal shares as soon."""
    return min(speed / part for speed, part in zip(speeds, shares, strict=True)) * sum(shares) / len(shares)


def is_worth_sending(width: int, link: Link | None, speeds: Sequence[float]) -> bool:
    """Whether a token's projection, in two bytes a number, arrives sooner than a card would compute it again."""
    return link is None or 2 * width / link.bandwidth < 2 * width**2 / max(speeds)


def dividing_a_vae_pays(weights: int, latent_pixels: float, link: Link, speeds: Sequence[float]) -> bool:
    """In the proportions of FLUX's decoder: 13 operations a weight and 3 KB sent for each pixel, in 100 transfers."""
    saved = 13 * weights * latent_pixels / min(speeds) * (1 - 1 / len(speeds))
    return saved > 100 * link.latency + 3000 * latent_pixels / link.bandwidth + _SECONDS_TO_CHECK_A_VAE


@dataclass(frozen=True)
class ForwardCost:
    """One rank's part in one forward of a transformer."""

    flops: float
    attention_flops: float  # those of them that the overlapped schedule hides transfers behind
    sent: float  # bytes
    attentions: int  # that exchange tensors
    host_seconds: Mapping[Exchange, float]  # that Python needs to issue the work, for each exchange that it can have
    tokens: float = inf  # on this rank
    widening_flops: float = 0  # the part of `flops` that stands for widening packed weights, which each lane does

    def card_seconds(self, link: Link, speed: float, exchange: Exchange) -> float:
        computing, attending, on_the_wire = self.flops / speed, self.attention_flops / speed, self.sent / link.bandwidth
        if exchange == "lanes":
            # The link idles while the first lane runs its layers, but for the last lane's output.
            first, last = LANES[0] / sum(LANES), LANES[-1] / sum(LANES)
            slowing = _COST_OF_MERGING + _TOKENS_FOR_A_LANE / self.tokens + self.widening_flops / self.flops
            seconds = max(slowing * computing, slowing * first * (computing - attending) + on_the_wire * (1 - last / 4))
        elif exchange == "overlapped":
            hiding = attending + (computing - attending) / 6  # Values also travel while queries and keys are projected.
            seconds = computing + max(_NEVER_HIDDEN * on_the_wire, on_the_wire - hiding)
        else:
            seconds = computing + on_the_wire
        return seconds + 2 * self.attentions * link.latency  # of an attention's first transfer, and its last

    def issuing_seconds(self, link: Link, exchange: Exchange) -> float:
        return self.host_seconds[exchange] + self.attentions * _TRANSFERS[exchange] * link.latency

    def seconds(self, link: Link, speed: float, exchange: Exchange | None = None) -> float:
        """The host runs ahead of the card, so the slower of the two sets the pace."""
        exchange = exchange or self.exchange(link, speed)
        return max(self.card_seconds(link, speed, exchange), self.issuing_seconds(link, exchange))

    def exchange(self, link: Link, speed: float) -> Exchange:
        """The one that it gets unless the user insists."""
        schedule = link.best_exchange(self.sent / self.attentions) if self.attentions else "packed"
        if self.attentions and "lanes" in self.host_seconds:
            return "lanes" if self.seconds(link, speed, "lanes") < self.seconds(link, speed, schedule) else schedule
        return schedule


# Of one of FLUX's blocks: the slow end of what the host-time benchmark gives.
_HOST_SECONDS_PER_BLOCK: dict[Exchange, float] = {"packed": 0.9e-3, "overlapped": 1.1e-3, "lanes": 2.2e-3}
_STOCK_SECONDS_PER_BLOCK = 0.7e-3
_FLOPS_FOR_A_BYTE = 150  # that a card computes in the time in which it reads or writes one of its own memory
_GAIN_OF_8_BITS = 1.5  # Their products take half the time, but the activations must be quantised first.
_WEIGHTS_PER_TOKEN = 12  # times the width squared: four projections for attention, and a feed-forward of eight


def estimate_forward(
    blocks: int,
    width: int,
    tokens: int,
    ranks: int,
    sent: float,
    batch: int = 1,
    has_lanes: bool = False,
    widening: float = 0,
    is_w8a8: bool = False,
) -> ForwardCost:
    """The cost of a model that is known only by its configuration, taking its blocks to be of the usual kind."""
    own_tokens = batch * -(-tokens // ranks)
    attention_flops = blocks * 4 * own_tokens * tokens * width
    linear_flops = blocks * 2 * own_tokens * _WEIGHTS_PER_TOKEN * width**2 / (_GAIN_OF_8_BITS if is_w8a8 else 1)
    widening_flops = widening * _FLOPS_FOR_A_BYTE
    host_seconds = {
        exchange: blocks * (_HOST_SECONDS_PER_BLOCK[exchange] if ranks > 1 else _STOCK_SECONDS_PER_BLOCK)
        for exchange in (EXCHANGES if has_lanes else SCHEDULES)
    }
    attentions = blocks if ranks > 1 else 0
    return ForwardCost(
        linear_flops + attention_flops + widening_flops,
        attention_flops,
        sent,
        attentions,
        host_seconds,
        own_tokens,
        widening_flops,
    )
