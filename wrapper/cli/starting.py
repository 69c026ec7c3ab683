"""What `generate` and `verify` do before they load: the checks, the layout, and the process groups."""

import os
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import asdict

from ..degrees import Degrees, Workload
from ..distributed.world import World, initialize
from .arguments import check_setup, idle_flags, one_of_each_kind, whole_call
from .outline import Outline
from .prompts import Prompt
from .screen import say


def examine(options: Namespace, prompts: Sequence[Prompt], ranks: int) -> tuple[Outline, Workload, Degrees]:
    """Refuses all that can be refused without weights, and adds to the options' notices."""
    outline = Outline(options)
    check_setup(outline)
    calls = [whole_call(outline, prompt) for prompt in one_of_each_kind(prompts)]
    workload = outline.workload(calls[0], len(prompts))
    degrees = outline.degrees(workload, ranks)
    options.notices += idle_flags(outline, calls, degrees)
    return outline, workload, degrees


def announce(options: Namespace, degrees: Degrees) -> None:
    say(f"Layout: {degrees}{'' if options.degrees else ' (chosen; `dit-wrapper plan` lists the others)'}")
    for notice in dict.fromkeys(options.notices):
        say(f"Note: {notice}")


def start(options: Namespace, prompts: Sequence[Prompt]) -> tuple[Outline, Degrees, World]:
    outline, _, degrees = examine(options, prompts, int(os.environ["WORLD_SIZE"]))
    world = initialize(**asdict(degrees), timeout=options.timeout, exchange=options.exchange)
    announce(options, degrees)
    return outline, degrees, world
