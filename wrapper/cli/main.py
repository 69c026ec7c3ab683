"""The command's entry point. Everything that can be checked without torch is checked before it is imported."""

import os
import signal
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path

from ..engine.starting import follow, is_follower
from ..errors import RankTraceback, WrapperError
from ..processes import import_quietly
from ..screen import forgive_the_screen, only_our_lines
from .options import Options, parse, ranks_for_doctor
from .requests import read_requests
from .stopping import Stopped, stopping_on_signals


def main(words: Sequence[str] | None = None) -> int:
    if words is None:
        words = sys.argv[1:]
        # Python's own handler would wait for a collective to return, and print a traceback on every rank.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        forgive_the_screen()
    verbose = "--verbose" in words
    try:
        with only_our_lines(verbose):
            if words and words[0] == "doctor":
                ranks = ranks_for_doctor(words[1:])
                return import_quietly("cli.doctor", verbose).run(ranks)
            return _run(parse(words))
    except Stopped as stop:
        _report("dit-wrapper: Stopped. Finished results are kept, and the same command goes on.\n")
        return 128 + stop.signal_number
    except Exception as error:
        if verbose:
            _report(traceback.format_exc())
        elif isinstance(error, ValueError | OSError | WrapperError):
            _report(f"dit-wrapper: {error}\n")
        else:
            _report(str(error.__cause__) if isinstance(error.__cause__, RankTraceback) else traceback.format_exc())
        return 1


def _run(options: Options) -> int:
    if options.command == "serve":
        return import_quietly("cli.serve", options.config.verbose).run(options)
    requests, notices = read_requests(options)  # On every rank and node, so that each has the error.
    if options.command != "plan" and is_follower(options.config):
        del requests
        return 0 if follow(options.config) else 1
    with stopping_on_signals():
        import_quietly(f"cli.{options.command}", options.config.verbose).run(options, requests, notices)
    return 0


def _report(text: str) -> None:
    """torchrun gives each rank of a node a folder, side by side. One report there is enough."""
    if own_file := os.environ.get("TORCHELASTIC_ERROR_FILE"):
        try:
            (Path(own_file).parents[1] / "reported").touch(exist_ok=False)
        except FileExistsError:
            return
    print("\n", text, sep="", end="", file=sys.stderr, flush=True)
