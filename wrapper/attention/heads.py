"""Which rank computes which heads under Ulysses."""

from dataclasses import dataclass, replace
from math import gcd

from wrapper.distributed.segments import share

MOST_ROUNDS = 4
# A round must keep the device busy: this many query rows (batch x heads x tokens) is 256 tiles of a GPU kernel.
# They are constants because all ranks must cut the same rounds, whatever their cards.
FEWEST_ROWS_ON_GPU = 32768
FEWEST_ROWS_ON_CPU = 1024


@dataclass(frozen=True)
class Round:
    """Consecutive heads that travel and are computed together, cut into `team` equal blocks.

    Each `team` consecutive ranks trade queries, so that each has one block for all of the team's tokens. Keys and
    values of that block come from every rank. When the team is the whole Ulysses group, this is plain Ulysses.
    """

    first: int
    team: int
    block_size: int
    batches: tuple[str, ...] = ("all",)  # whose queries each kernel call takes: "all", or "own" and "partner"

    @property
    def heads(self) -> slice:
        return slice(self.first, self.first + self.team * self.block_size)

    def block(self, rank: int) -> slice:
        start = self.first + rank % self.team * self.block_size
        return slice(start, start + self.block_size)

    def members(self, rank: int) -> list[range]:
        """For each kernel call, the members of this rank's team whose queries it takes."""
        own, partner = rank % 2, 1 - rank % 2
        members = {"all": range(self.team), "own": range(own, own + 1), "partner": range(partner, partner + 1)}
        return [members[batch] for batch in self.batches]


def plan_rounds(heads: int, ranks: int, rows_per_head: int, on_cpu: bool) -> list[Round]:
    """Cut the heads into rounds, so that one round travels while another is computed.

    Every rank does the same amount of work for any head count: heads that do not divide go to smaller teams, which
    divide their queries instead.
    """
    each, left_over = divmod(heads, ranks)
    fewest_rows = FEWEST_ROWS_ON_CPU if on_cpu else FEWEST_ROWS_ON_GPU
    count = min(each, MOST_ROUNDS, max(1, each * rows_per_head // fewest_rows))
    shares = [share(each, count, index) for index in range(count)]
    rounds = [Round(start * ranks, ranks, size) for start, size in shares]
    if left_over:
        team = gcd(left_over, ranks)
        rounds.append(Round(each * ranks, team, left_over // team))
    if ranks == 2 and count > 1:
        # A rank's own queries need no transfer. They cover the arrival of its partner's, and the last output's return.
        rounds[0] = replace(rounds[0], batches=("own", "partner"))
        rounds[count - 1] = replace(rounds[count - 1], batches=("partner", "own"))
    return rounds
