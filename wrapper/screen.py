"""What the command prints, and what it keeps other libraries from printing. Nothing here needs torch."""

import logging
import os
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TextIO

from tqdm import tqdm

_LEVEL_VARIABLES = ("DIFFUSERS_VERBOSITY", "TRANSFORMERS_VERBOSITY", "HF_HUB_VERBOSITY", "LOG_LEVEL")  # xfuser's last


class Forgiving:
    """A stream whose failure spoils nothing: its reader may have gone, or its terminal been closed."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._try("write", text)
        return len(text)

    def flush(self) -> None:
        self._try("flush")

    def _try(self, method: str, *args: str) -> None:
        with suppress(OSError, ValueError, AttributeError):
            getattr(self._stream, method)(*args)


def forgive_the_screen() -> None:
    """For the rest of this process, which is ours."""
    sys.stdout, sys.stderr = Forgiving(sys.stdout), Forgiving(sys.stderr)


def say(text: str, file: TextIO | None = None) -> None:
    """On the first rank, above any progress bar."""
    if os.environ.get("RANK", "0") == "0":
        tqdm.write(text, file)
        sys.stdout.flush()


def announce(line: str, notices: Iterable[str]) -> None:
    """Each notice once. Empty texts are left out."""
    for text in filter(None, [line, *(notice and f"Note: {notice}" for notice in dict.fromkeys(notices))]):
        say(text)


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(f"Note: {record.getMessage()}")


_notes = _Notes()


def show_notes() -> None:
    """Have the first rank say what the package logs, and the others keep it to themselves."""
    logger = logging.getLogger("wrapper")
    logger.addHandler(_notes)
    logger.propagate = False  # Some libraries give the root a handler.


@contextmanager
def only_our_lines(verbose: bool) -> Iterator[None]:
    """The processes that are started meanwhile are quiet too."""
    with warnings.catch_warnings():
        if not verbose:
            warnings.simplefilter("ignore")
            for name in _LEVEL_VARIABLES:
                os.environ.setdefault(name, "error")
            os.environ.setdefault("PYTHONWARNINGS", "ignore")
        show_notes()
        try:
            yield
        finally:
            logger = logging.getLogger("wrapper")
            logger.removeHandler(_notes)
            logger.propagate = True
