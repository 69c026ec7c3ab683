"""The command's flags, from the declarations. Names and meanings are xDiT's, where it has them."""

import argparse
import functools
from importlib.metadata import version
from typing import Any, NoReturn

from ..engine.config import EngineConfig
from ..engine.declarations import Declaration, declarations_of
from ..engine.request import NUMBERS, Settings
from ..errors import UsageError
from ..server.config import ServerConfig
from . import xdit
from .batch import Batch

COMMANDS = {
    "generate": "make images or videos (the default)",
    "verify": "run on one rank and in parallel, and compare",
    "plan": "list the possible layouts, from the model's configuration alone",
    "serve": "answer OpenAI's API for images and videos, with the other flags as defaults",
    "doctor": "check this machine with a tiny model, in about a minute; it takes only --nproc_per_node",
}
SWEPT = (*NUMBERS, "seed")  # Several values of these give a result for each combination.


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See dit-wrapper --help.")


def build_parser() -> argparse.ArgumentParser:
    """A flag that is not given is None, so that its declaration's default holds."""
    commands = "\n".join(f"  {name:10}{purpose}" for name, purpose in COMMANDS.items())
    parser = _Parser(
        prog="dit-wrapper",
        usage="dit-wrapper [generate | verify | plan | serve] --model MODEL [--prompt TEXT] [flags]\n"
        "       dit-wrapper doctor",
        description=f"Run a diffusers pipeline on several GPUs, with the result of one.\n\n{commands}",
        epilog="Dashes and underscores are alike in a flag's name.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"dit-wrapper {version('dit-wrapper')}")
    group_named = functools.cache(parser.add_argument_group)
    for holder in (Batch, Settings, EngineConfig, ServerConfig):
        for name, declared in declarations_of(holder).items():
            _add(group_named(declared.group), name, declared)

    # These change nothing in xDiT either, for any model and layout that we run.
    parser.add_argument("--warmup_steps", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--no_use_resolution_binning", action="store_true", default=None, help=argparse.SUPPRESS)
    for name in xdit.HARMLESS_VALUES:
        parser.add_argument(f"--{name}", help=argparse.SUPPRESS)
    return parser


def given_for(holder: type, parsed: argparse.Namespace) -> dict[str, Any]:
    """The values of those of its fields whose flags were given."""
    values = {name: getattr(parsed, name) for name in declarations_of(holder)}
    return {
        name: tuple(value) if isinstance(value, list) else value for name, value in values.items() if value is not None
    }


def _add(group: Any, name: str, declared: Declaration) -> None:
    flags = [f"--{each}" for each in (declared.flag or name, *declared.also)]
    if not declared.has_own_flag:
        group = group.add_mutually_exclusive_group()
    elif declared.default is False:
        group.add_argument(*flags, action="store_true", default=None, help=declared.help)
    else:
        several = (
            {"nargs": "+", "action": "extend"} if declared.default == () else {"nargs": "+"} if name in SWEPT else {}
        )
        number = declared.limit and ("N" if declared.limit.kind is int else "X")
        group.add_argument(
            *flags,
            **several,
            type=functools.partial(_read, declared),
            choices=declared.choices,
            metavar=declared.metavar or number,
            dest=name,
            help=_help(declared),
        )
    for shortcut, value in declared.shortcuts.items():
        meaning = f"--{name} {value}" if declared.has_own_flag else declared.help
        group.add_argument(f"--{shortcut}", action="store_const", const=value, dest=name, help=meaning)


def _read(declared: Declaration, word: str) -> Any:
    try:
        return declared.limit.read(word) if declared.limit else declared.read(word)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _help(declared: Declaration) -> str:
    most = f", up to {declared.limit.most:,}" if declared.limit and declared.limit.most < 10**9 else ""
    return declared.help + most + (f" ({declared.default})" if declared.default else "")
