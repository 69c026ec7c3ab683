"""What the command prints, and what it keeps other libraries from printing. Nothing here needs torch."""

import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

from tqdm import tqdm

_LEVEL_VARIABLES = ("DIFFUSERS_VERBOSITY", "TRANSFORMERS_VERBOSITY", "HF_HUB_VERBOSITY", "LOG_LEVEL")  # xfuser's last


def say(text: str, file: TextIO | None = None) -> None:
    """On the first rank, above any progress bar."""
    if os.environ.get("RANK", "0") == "0":
        tqdm.write(text, file)
        sys.stdout.flush()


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
