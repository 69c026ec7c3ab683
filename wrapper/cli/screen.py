"""What the command prints, and what it keeps other libraries from printing. Nothing here needs torch."""

import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from tqdm import tqdm

_LEVEL_VARIABLES = ("DIFFUSERS_VERBOSITY", "TRANSFORMERS_VERBOSITY", "HF_HUB_VERBOSITY", "LOG_LEVEL")  # xfuser's last


def is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def say(text: str) -> None:
    """On the first rank, above any progress bar."""
    if is_first_rank():
        tqdm.write(text)
        sys.stdout.flush()


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(f"Note: {record.getMessage()}")


@contextmanager
def only_our_lines(verbose: bool) -> Iterator[None]:
    """The processes that are started meanwhile are quiet too."""
    logger, handler = logging.getLogger("wrapper"), _Notes()
    with warnings.catch_warnings():
        if not verbose:
            warnings.simplefilter("ignore")
            for name in _LEVEL_VARIABLES:
                os.environ.setdefault(name, "error")
            os.environ.setdefault("PYTHONWARNINGS", "ignore")
        logger.addHandler(handler)
        logger.propagate = False  # Some libraries give the root a handler.
        try:
            yield
        finally:
            logger.removeHandler(handler)
            logger.propagate = True
