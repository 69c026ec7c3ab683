"""What transfers and steps cost: the rule that picks an exchange schedule, and the projection built on it.

Nothing here needs torch.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

Exchange = Literal["packed", "overlapped"]
EXCHANGES: tuple[Exchange, ...] = ("packed", "overlapped")

MOST_ROUNDS = 4  # into which the overlapped schedule cuts a rank's heads
_TRANSFERS: dict[Exchange, int] = {"packed": 2, "overlapped": 4 * MOST_ROUNDS + 2}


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


# What the projection assumes. None of it has been measured: these are round figures for H100s in bf16.
CARD_FLOPS = 400e12
LINKS = {"NVLink": Link(latency=20e-6, bandwidth=200e9), "PCIe": Link(latency=20e-6, bandwidth=12e9)}
HOST_BANDWIDTH = 12e9  # from memory that is not pinned, to a card on PCIe 4 x16


def is_worth_sending(width: int, link: Link | None) -> bool:
    """Whether a token's projection, in two bytes a number, arrives sooner than a card would compute it again."""
    return link is None or 2 * width / link.bandwidth < 2 * width**2 / CARD_FLOPS


@dataclass(frozen=True)
class ForwardCost:
    """One rank's part in one forward of a transformer."""

    flops: float
    attention_flops: float  # those of them that transfers can hide behind
    sent: float  # bytes
    attentions: int  # that exchange tensors
    host_seconds: dict[Exchange, float]  # that Python needs to issue the work, with no transfer's launch

    def card_seconds(self, link: Link) -> float:
        on_the_wire = self.sent / link.bandwidth
        if self.exchange(link) == "overlapped":
            on_the_wire = max(on_the_wire / MOST_ROUNDS, on_the_wire - self.attention_flops / CARD_FLOPS)
        # The first transfer of an attention and its last can never be hidden.
        return self.flops / CARD_FLOPS + on_the_wire + 2 * self.attentions * link.latency

    def issuing_seconds(self, link: Link) -> float:
        exchange = self.exchange(link)
        return self.host_seconds[exchange] + self.attentions * _TRANSFERS[exchange] * link.latency

    def seconds(self, link: Link) -> float:
        """A projection. The host runs ahead of the card, so the slower of the two sets the pace."""
        return max(self.card_seconds(link), self.issuing_seconds(link))

    def exchange(self, link: Link) -> Exchange:
        return link.best_exchange(self.sent / self.attentions) if self.attentions else "packed"


# Of one of FLUX's blocks: the slow end of what the host-time benchmark gives.
_HOST_SECONDS_PER_BLOCK: dict[Exchange, float] = {"packed": 0.9e-3, "overlapped": 1.1e-3}
_STOCK_SECONDS_PER_BLOCK = 0.7e-3
_WEIGHTS_PER_TOKEN = 12  # times the width squared: four projections for attention, and a feed-forward of eight


def estimate_forward(blocks: int, width: int, tokens: int, ranks: int, sent: float) -> ForwardCost:
    """The cost of a model that is known only by its configuration, taking its blocks to be of the usual kind."""
    own_tokens = -(-tokens // ranks)
    attention_flops = blocks * 4 * own_tokens * tokens * width
    linear_flops = blocks * 2 * own_tokens * _WEIGHTS_PER_TOKEN * width**2
    per_block = _HOST_SECONDS_PER_BLOCK if ranks > 1 else dict.fromkeys(EXCHANGES, _STOCK_SECONDS_PER_BLOCK)
    host_seconds = {exchange: blocks * seconds for exchange, seconds in per_block.items()}
    return ForwardCost(linear_flops + attention_flops, attention_flops, sent, blocks if ranks > 1 else 0, host_seconds)
