"""The command's entry point. Everything that can be checked without torch is checked before it is imported."""

import json
import os
import signal
import sys
import traceback
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from ..errors import WrapperError
from ..processes import end_with_the_parent, import_quietly
from . import launch, options, prompts, screen


def main(words: Sequence[str] | None = None) -> int:
    if words is None:
        words = json.loads(os.environ.get(launch.ARGUMENTS_VARIABLE, "null")) or sys.argv[1:]
        end_with_the_parent()
        # Python's own handler would wait for a collective to return, and print a traceback on every rank.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    verbose = "--verbose" in words
    try:
        with screen.only_our_lines(verbose):
            return _run(options.parse(words), words)
    except Exception as error:
        is_mistake = isinstance(error, ValueError | OSError | WrapperError) and not verbose
        report = f"dit-wrapper: {error}\n" if is_mistake else traceback.format_exc()
        if _is_first_to_fail():
            # Another rank cannot close the first one's progress bar.
            print("" if screen.is_first_rank() else "\n", report, sep="", end="", file=sys.stderr, flush=True)
        return 1


def _run(settings: Namespace, words: Sequence[str]) -> int:
    if settings.command == "serve":
        return import_quietly("cli.serve", settings.verbose).run(settings)
    if settings.command != "plan" and not launch.is_rank():
        prompts.from_options(settings)  # For its errors. Each rank reads the prompts for itself.
        return launch.start_ranks(settings, words)
    rows = prompts.from_options(settings)
    import_quietly(f"cli.{settings.command}", settings.verbose).run(settings, rows)
    return 0


def _is_first_to_fail() -> bool:
    """torchrun gives each rank of a node a folder, side by side. One report there is enough."""
    if own_file := os.environ.get("TORCHELASTIC_ERROR_FILE"):
        try:
            (Path(own_file).parents[1] / "reported").touch(exist_ok=False)
        except FileExistsError:
            return False
    return True
