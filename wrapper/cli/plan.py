"""`dit-wrapper plan`: the layouts for a rank count and size, from the model's configuration."""

from collections.abc import Iterator, Mapping
from math import inf
from typing import Any

from ..costs import ASSUMED, Hardware
from ..degrees import Degrees
from ..devices.current import cards
from ..engine import checks
from ..engine.advice import gigabytes_of_weights
from ..engine.calls import call_for
from ..engine.layouts import Layouts
from ..engine.pipeline_spec import PipelineSpec
from ..engine.preparing import given_parts
from ..engine.request import Request
from ..errors import UsageError
from ..memory.blocks import size_in, slots_of
from ..memory.choice import in_words
from .options import Options

_USUAL = "4090, PCIe 4 x16"
_LEGEND = """
Speed-ups are over one such card with the same room, and * marks the layout that `generate` would take on such cards.
On yours, it measures the cards and their link first. All figures are a projection, for the denoisers alone."""


def run(options: Options, requests: list[Request], _: list[str]) -> None:
    config, first = options.config, requests[0]
    if not (ranks := config.rank_count):
        raise UsageError("There is no GPU here to count. Give the number of ranks as --nproc_per_node.")
    spec = PipelineSpec(config)
    checks.check_config(spec)
    checks.check_call(spec, call := call_for(spec, first.settings))
    arguments = call.whole(first.negative_prompt)
    layouts = Layouts(spec, arguments, len(requests), given_parts(config, spec.denoiser_classes, config.commits()))
    room = min((card.room() for card in cards()), default=inf)
    machines = {name: card.times(ranks, room) for name, card in ASSUMED.items()}
    chosen = {name: layouts.best(hardware) for name, hardware in machines.items()}
    checks.check_layout(spec, chosen[_USUAL])

    workload = layouts.workload
    guidance = "guided" if workload.guided else "unguided"
    print(f"{call.pipeline_class.__name__}: about {workload.tokens:,} tokens, {guidance}, {ranks} ranks\n")
    print(_row("Layout", "MB sent a step", *machines))
    alone = {name: layouts.seconds(Degrees(), card.times(1, room)) for name, card in ASSUMED.items()}
    for degrees in dict.fromkeys([*workload.layouts(ranks), chosen[_USUAL]]):
        cells = [
            _speed_up(alone[name], layouts.seconds(degrees, hardware)) + (" *" if degrees == chosen[name] else "  ")
            for name, hardware in machines.items()
        ]
        print(_row(str(degrees), f"{workload.traffic(degrees) / 1e6:,.0f}", *cells))
    print(f"\nWith {chosen[_USUAL]}, on {_USUAL}:")
    print(*_placement_lines(spec, layouts, arguments, chosen[_USUAL], machines[_USUAL]), _LEGEND, sep="\n")


def _speed_up(alone: float, seconds: float) -> str:
    return "no room" if seconds == inf else "fits" if alone == inf else f"{alone / seconds:.1f}x"


def _placement_lines(
    spec: PipelineSpec, layouts: Layouts, arguments: Mapping[str, Any], degrees: Degrees, hardware: Hardware
) -> Iterator[str]:
    config, room = spec.config, hardware.rooms[0]
    if not config.places_itself:
        weights = gigabytes_of_weights(spec, degrees.replica_ranks if config.is_sharded else 1)
        yield f"Placement: as the flags say. The denoisers weigh {weights:.1f} GB a rank."
        return
    if placement := layouts.placement(hardware, degrees, room):
        yield f"Placement within {in_words(layouts.limit(room))}: {placement}"
    elif layouts.limit(room) == inf:
        yield "Placement: there is no GPU here. Give a card's room as --memory_limit."
    else:
        yield "Placement: only the loader knows the size of a denoiser that was saved quantised."
    on_the_host = sum(size_in(slots_of(parts.model)) for parts in layouts.parts.values())
    yield f"Host: at most {in_words(on_the_host)}, for all ranks"
    if placement and (steps := arguments.get("num_inference_steps")):
        calls = -(-layouts.workload.prompts // degrees.data_parallel_degree)
        seconds = steps * layouts.seconds(degrees, hardware) + calls * placement.call_seconds
        yield f"Time: {seconds:,.1f} s for {layouts.workload.prompts:,} x {steps} steps, with the weights' transfers"


def _row(layout: str, *cells: str) -> str:
    return f"{layout:40}" + "".join(f"{cell:>19}" for cell in cells)
