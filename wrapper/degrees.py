"""Checking and choosing degrees. Nothing here needs torch, so the command can answer at once."""

from dataclasses import asdict, dataclass
from math import gcd, prod

from .costs import EXCHANGES
from .errors import UsageError

# With fewer tokens than this on a rank, a GPU waits for transfers and kernel launches more than it computes.
FEWEST_TOKENS_PER_RANK = 256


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


@dataclass(frozen=True)
class Workload:
    """What a choice of degrees depends on.

    Args:
        heads: Of the model's attention.
        tokens: In one forward.
        guided: Whether each step has two guidance branches.
        prompts: How many calls the script can deal out to replicas.

    Raises:
        UsageError: A count is not a whole number of at least 1.

    Example:
        >>> wrapper.initialize(workload=wrapper.Workload(heads=24, tokens=4608))
    """

    heads: int
    tokens: int
    guided: bool = False
    prompts: int = 1

    def __post_init__(self) -> None:
        for name in ("heads", "tokens", "prompts"):
            if not isinstance(value := getattr(self, name), int) or value < 1:
                raise UsageError(f"A workload's {name} must be a whole number of at least 1, not {value!r}.")

    def layouts(self, ranks: int) -> list[Degrees]:
        """Every way to use `ranks` ranks, with the best first.

        One result should come soon, so replicas get only the ranks that a sample cannot keep busy. Among the rest,
        the least traffic wins, and then the least Ring, which cannot use the user's attention backend.
        """

        def cost(degrees: Degrees) -> tuple[float, ...]:
            sequence = degrees.ulysses_degree * degrees.ring_degree
            is_starved = sequence > 1 and self.tokens < sequence * FEWEST_TOKENS_PER_RANK
            return is_starved, degrees.data_parallel_degree, self.traffic(degrees), degrees.ring_degree

        layouts = [
            Degrees(ranks // (data * cfg * ring), ring, cfg, data)
            for data in range(1, min(ranks, self.prompts) + 1)
            for cfg in ((1, 2) if self.guided else (1,))
            for ring in range(1, ranks + 1)
            if ranks % (data * cfg * ring) == 0
        ]
        return sorted(layouts, key=cost)

    def traffic(self, degrees: Degrees) -> float:
        """How many vectors of one head a rank sends for each attention layer and step."""
        passes = 2 // degrees.cfg_degree if self.guided else 1
        return passes * vectors_sent(self.heads, self.tokens, self.tokens, degrees.ulysses_degree, degrees.ring_degree)


def check_settings(timeout: float, exchange: str | None) -> None:
    """`initialize`'s other arguments."""
    if not timeout > 0:
        raise UsageError(f"timeout must be a positive number of seconds, not {timeout!r}.")
    if exchange not in (None, *EXCHANGES):
        raise UsageError(f'exchange must be "packed", "overlapped" or None, not {exchange!r}.')


def vectors_sent(heads: int, queries: int, keys: int, ulysses: int, ring: int) -> float:
    """How many vectors of one head a rank sends in one attention, on average, under either schedule."""
    each, left_over = divmod(heads, ulysses)
    # Heads that do not divide go to smaller teams, and each team needs their keys and values.
    team = gcd(left_over, ulysses)
    queries_and_outputs = 2 * (each * (ulysses - 1) + left_over / team * (team - 1))
    keys_and_values = 2 * (each + left_over / team) * (ulysses * ring - 1)
    return (queries_and_outputs * queries + keys_and_values * keys) / (ulysses * ring)
