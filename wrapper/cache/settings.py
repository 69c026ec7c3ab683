"""The caches that users choose from. All are approximations.

Each compares something cheap with its value at the last computed step, as mean|new - old| / mean|old|, or keeps to
a schedule. A threshold of 0 never skips.
"""

from dataclasses import dataclass, fields
from math import isfinite

from ..errors import UsageError


@dataclass(frozen=True)
class Policy:
    """What every cache comes down to."""

    first_blocks: int = 0  # always computed
    last_blocks: int = 0
    block_by_block: bool = False  # whether each block between them decides alone, from its input
    threshold: float | None = None  # None skips whenever the limits allow
    warmup_steps: int = 0
    order: int = 0  # of the Taylor series that predicts what skipped blocks add
    most_in_all: int | None = None
    most_in_a_row: int | None = None


@dataclass(frozen=True, kw_only=True)
class Cache:
    def __post_init__(self) -> None:
        for field in fields(self):
            name, value = f"{type(self).__name__}'s {field.name}", getattr(self, field.name)
            least = 1 if field.name == "interval" or (field.name, type(self)) == ("first_blocks", DBCache) else 0
            if field.name == "threshold":
                if isinstance(value, bool) or not (isinstance(value, int | float) and isfinite(value) and value >= 0):
                    raise UsageError(f"{name} must be a number of at least 0, such as 0.08, not {value!r}.")
            elif not (type(value) is int and value >= least) and not (value is None and field.default is None):
                raise UsageError(f"{name} must be a whole number of at least {least}, not {value!r}.")

    def policy(self) -> Policy:
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class FirstBlockCache(Cache):
    """Skip all other blocks when what the first one adds has changed by less than `threshold`.

    Args:
        threshold: The relative change below which blocks are skipped. Higher is faster and less accurate.

    Raises:
        UsageError: A setting is out of range.

    Example:
        >>> wrapper.enable_cache(pipe, wrapper.FirstBlockCache(threshold=0.1))
    """

    threshold: float = 0.08

    def policy(self) -> Policy:
        return Policy(first_blocks=1, threshold=self.threshold)


@dataclass(frozen=True, kw_only=True)
class DBCache(Cache):
    """Skip the middle blocks when what the first ones add has changed by less than `threshold`.

    Args:
        first_blocks: How many blocks at the start are always computed.
        last_blocks: How many at the end are.
        threshold: The relative change below which blocks are skipped. Higher is faster and less accurate.
        warmup_steps: Steps at the start in which nothing is skipped.
        taylor_order: Of the series that predicts what skipped blocks add. 0 repeats what they added last.
        max_cached_steps: The most steps to skip in a call.
        max_continuous_cached_steps: The most to skip in a row.

    Raises:
        UsageError: A setting is out of range.

    Example:
        >>> wrapper.enable_cache(pipe, wrapper.DBCache(first_blocks=8))
    """

    first_blocks: int = 1
    last_blocks: int = 0
    threshold: float = 0.12
    warmup_steps: int = 4
    taylor_order: int = 1
    max_cached_steps: int | None = None
    max_continuous_cached_steps: int | None = None

    def policy(self) -> Policy:
        timing = (self.warmup_steps, self.taylor_order, self.max_cached_steps, self.max_continuous_cached_steps)
        return Policy(self.first_blocks, self.last_blocks, False, self.threshold, *timing)


@dataclass(frozen=True, kw_only=True)
class BlockPrune(Cache):
    """Skip each middle block whose own input has changed by less than `threshold`.

    Args:
        first_blocks: How many blocks at the start are always computed.
        last_blocks: How many at the end are.
        threshold: The relative change below which blocks are skipped. Higher is faster and less accurate.
        warmup_steps: Steps at the start in which nothing is skipped.

    Raises:
        UsageError: A setting is out of range.

    Example:
        >>> wrapper.enable_cache(pipe, wrapper.BlockPrune(threshold=0.1))
    """

    first_blocks: int = 1
    last_blocks: int = 0
    threshold: float = 0.08
    warmup_steps: int = 4

    def policy(self) -> Policy:
        return Policy(self.first_blocks, self.last_blocks, True, self.threshold, self.warmup_steps)


@dataclass(frozen=True, kw_only=True)
class TaylorSeer(Cache):
    """After the warm-up, compute one step in `interval`, and predict what the blocks add in the others.

    Args:
        interval: One step in this many is computed.
        order: Of the series that predicts what the blocks add.
        warmup_steps: Steps at the start in which nothing is skipped.

    Raises:
        UsageError: A setting is out of range.

    Example:
        >>> wrapper.enable_cache(pipe, wrapper.TaylorSeer(interval=2))
    """

    interval: int = 3
    order: int = 1
    warmup_steps: int = 4

    def policy(self) -> Policy:
        return Policy(warmup_steps=self.warmup_steps, order=self.order, most_in_a_row=self.interval - 1)


CACHES = {"fbcache": FirstBlockCache, "dbcache": DBCache, "dbprune": BlockPrune, "taylorseer": TaylorSeer}  # by flag
