"""The command's entry point. Everything that can be checked without torch is checked before it is imported."""

import importlib
import json
import os
import signal
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path

from ..errors import WrapperError
from . import launch, options, prompts


def main(words: Sequence[str] | None = None) -> int:
    if words is None:
        words = json.loads(os.environ.get(launch.ARGUMENTS_VARIABLE, "null")) or sys.argv[1:]
        launch.end_with_the_command()
        # Python's own handler would wait for a collective to return, and print a traceback on every rank.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        settings = options.parse(words)
        rows = prompts.from_options(settings)
        if settings.command != "plan" and not launch.is_rank():
            return launch.start_ranks(settings, words)
        importlib.import_module(f"wrapper.cli.{settings.command}").run(settings, rows)
    except Exception as error:
        is_mistake = isinstance(error, ValueError | OSError | WrapperError)
        report = f"dit-wrapper: {error}\n" if is_mistake else traceback.format_exc()
        if _is_first_to_fail():
            print(report, end="", file=sys.stderr, flush=True)
        return 1
    return 0


def _is_first_to_fail() -> bool:
    """torchrun gives each rank of a node a folder, side by side. One report there is enough."""
    if own_file := os.environ.get("TORCHELASTIC_ERROR_FILE"):
        try:
            (Path(own_file).parents[1] / "reported").touch(exist_ok=False)
        except FileExistsError:
            return False
    return True
