"""The errors that this package raises. Each is also the built-in error that suits it."""

__all__ = [
    "ArgumentTypeError",
    "CheckpointError",
    "DisagreementError",
    "PlanError",
    "RankError",
    "RankTimeoutError",
    "StateError",
    "UnsupportedError",
    "UsageError",
    "WrapperError",
]


class WrapperError(Exception):
    """The base of them all."""


class UsageError(WrapperError, ValueError):
    """An argument, a flag or an input file makes no sense, or steps were taken in the wrong order."""


class ArgumentTypeError(WrapperError, TypeError):
    """An argument is of the wrong type."""


class UnsupportedError(WrapperError, ValueError):
    """A model, a pipeline or a mix of features cannot give the result of one rank."""


class PlanError(WrapperError, ValueError):
    """A plan does not fit its model or its inputs."""


class CheckpointError(WrapperError, ValueError):
    """A checkpoint's file is missing or damaged, or does not match its configuration."""


class DisagreementError(WrapperError, ValueError):
    """The ranks of a replica were asked for different things. All of them raise it, and the next call works."""


class StateError(WrapperError, RuntimeError):
    """torch or the process groups are not as the call needs them."""


class RankError(WrapperError, RuntimeError):
    """Another rank failed, died or never came. The process groups must be started again."""


class RankTimeoutError(WrapperError, TimeoutError):
    """The command has waited its whole timeout for another replica."""


class RankTraceback(Exception):
    """Never raised: the cause of an error that comes from a rank, so that Python shows where it was raised there."""
