"""The errors that this package raises. Each is also the built-in error that suits it."""

from collections.abc import Callable, Sequence
from typing import Literal

Fault = Literal["request", "installation", "rank"]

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
    """The base of them all.

    Attributes:
        setting: The name of the setting that is at fault, if one is.
        fault: Whose it is: the request's, the installation's or a rank's.
    """

    fault: Fault = "request"

    def __init__(self, *args: object, setting: str | None = None, mentions: Sequence[str] = ()) -> None:
        """The message spells the setting, and the others that it `mentions`, as the command's flags."""
        super().__init__(*args)
        self.setting, self.mentions = setting, tuple(mentions)

    def worded(self, spelling: Callable[[str], str]) -> str:
        """The message for an entry point that spells settings in another way."""
        text = str(self)
        for name in sorted({*self.mentions, *filter(None, [self.setting])}, key=len, reverse=True):
            text = text.replace(f"--{name}", spelling(name))
        return text


class UsageError(WrapperError, ValueError):
    """An argument, a flag or an input file makes no sense, or steps were taken in the wrong order."""


class ArgumentTypeError(WrapperError, TypeError):
    """An argument is of the wrong type."""


class UnsupportedError(WrapperError, ValueError):
    """A model, a pipeline or a mix of features cannot give the result of one rank."""


class PlanError(WrapperError, ValueError):
    """A plan does not fit its model or its inputs."""

    fault = "installation"


class CheckpointError(WrapperError, ValueError):
    """A checkpoint's file is missing or damaged, or does not match its configuration."""

    fault = "installation"


class FileChangedError(CheckpointError):
    """A file of the model has changed since it was loaded."""

    is_before_the_call = False  # If so, nothing is lost by loading the model again and making the call then.


class DisagreementError(WrapperError, ValueError):
    """The ranks of a replica were asked for different things. All of them raise it, and the next call works."""

    fault = "rank"


class StateError(WrapperError, RuntimeError):
    """torch or the process groups are not as the call needs them."""

    fault = "installation"


class RankError(WrapperError, RuntimeError):
    """Another rank failed, died or never came. The process groups must be started again."""

    fault = "rank"


class RankTimeoutError(WrapperError, TimeoutError):
    """The command has waited its whole timeout for another replica."""

    fault = "rank"


class RankTraceback(Exception):
    """Never raised: the cause of an error that comes from a rank, so that Python shows where it was raised there."""


def fault_of(error: BaseException) -> Fault:
    """A pipeline refuses its arguments with a ValueError."""
    if isinstance(error, WrapperError):
        return error.fault
    return "request" if isinstance(error, ValueError) else "installation"
