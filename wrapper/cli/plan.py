"""`dit-wrapper plan`: the layouts, the placement and the time for each size, from the model's description alone."""

from collections import Counter
from collections.abc import Iterator, Mapping
from math import inf

import torch

from ..costs import ASSUMED, CARDS, Hardware
from ..degrees import Degrees
from ..devices.current import cards
from ..engine import checks
from ..engine.calls import call_for
from ..engine.layouts import Choice, Layouts
from ..engine.pipeline_spec import PipelineSpec
from ..engine.request import Request
from ..errors import UsageError
from ..memory.choice import in_words
from ..memory.machine import ram_needed, usable_ram
from ..memory.sharded_weights import weights_per_rank
from ..plans.geometry import Demand
from ..runtime.adapter import denoisers_of
from .options import Options

_USUAL = "4090, PCIe 4 x16"
_MOST_SIZES = 12
_LEGEND = """
Speed-ups are over one such card with the same room, and * marks the layout that `generate` would take on such cards.
On yours, it measures the cards and their link first. All figures are a projection."""


def run(options: Options, requests: list[Request], _: list[str]) -> None:
    config = options.config
    if not (ranks := config.rank_count):
        raise UsageError("There is no GPU here to count. Give the number of ranks as --nproc_per_node.")
    spec = PipelineSpec(config, config.commits())
    checks.check_config(spec)
    if card := options.batch.card:
        machines = {card: CARDS[card].times(ranks, CARDS[card].rooms[0])}
    else:
        room = min((card.room() for card in cards()), default=inf)
        machines = {name: hardware.times(ranks, room) for name, hardware in ASSUMED.items()}
    sizes = _by_size(spec, requests)
    for request, count in list(sizes.values())[:_MOST_SIZES]:
        print(*_lines(spec, options, request, count, machines), "", sep="\n")
    if len(sizes) > _MOST_SIZES:
        print(f"{len(sizes) - _MOST_SIZES:,} more sizes are left out.")
    cast, mapped = spec.checkpoint.host_bytes()
    cast += ranks // config.nnodes * spec.checkpoint.bytes_of_a_rank()
    needed, usable = ram_needed(cast, mapped), usable_ram()
    verdict = (
        "too little"
        if needed > usable
        else "so some are read from the disk again"
        if cast + mapped > usable
        else "enough"
    )
    print(f"Host: at most {in_words(cast + mapped)}, for all ranks. This one may use {in_words(usable)}: {verdict}.")
    print(_LEGEND)


def _by_size(spec: PipelineSpec, requests: list[Request]) -> dict[Demand, tuple[Request, int]]:
    """The first request of each size, and how many there are."""
    firsts = {request.settings: request for request in reversed(requests)}
    sizes: dict[Demand, tuple[Request, int]] = {}
    for settings, count in Counter(request.settings for request in requests).items():
        checks.check_call(spec, call := call_for(spec, settings))
        first, earlier = sizes.get(demand := spec.demand(call.whole()), (firsts[settings], 0))
        sizes[demand] = first, earlier + count
    return sizes


def _lines(
    spec: PipelineSpec, options: Options, request: Request, count: int, machines: Mapping[str, Hardware]
) -> Iterator[str]:
    config, call, size = spec.config, call_for(spec, request.settings), options.batch.batch_size
    layouts = spec.layouts(arguments := call.whole(request.negative_prompt), count)
    workload, demand, usual = layouts.workload, layouts.demand, _USUAL if _USUAL in machines else next(iter(machines))
    may_batch = size is None and request.settings.may_share_a_call
    chosen = {
        name: layouts.best(each, config.degrees, checks.needs_several_ranks(config), may_batch)
        for name, each in machines.items()
    }
    choice, hardware = Choice(chosen[usual].degrees, size or chosen[usual].batch), machines[usual]
    checks.check_layout(spec, choice.degrees)
    shape = " x ".join(map(str, [demand.width, demand.height, *([demand.frames] if spec.makes_video else [])]))
    guidance = "guided" if workload.guided else "unguided"
    subject = f"{call.pipeline_class.__name__} at {shape}"
    yield f"{subject}: about {workload.tokens:,} tokens, {guidance}, {config.rank_count} ranks\n"
    yield _row("Layout", "MB sent a step", *machines)
    for degrees in dict.fromkeys([*workload.layouts(config.rank_count), choice.degrees]):
        cells = [
            _speed_up(layouts, Choice(degrees, chosen[name].batch), each)
            + (" *" if degrees == chosen[name].degrees else "  ")
            for name, each in machines.items()
        ]
        yield _row(str(degrees), f"{workload.traffic(degrees) / 1e6:,.0f}", *cells)
    yield f"\nWith {choice.degrees}{f' and batches of {choice.batch}' if choice.batch > 1 else ''}, on {usual}:"
    yield _placement_line(spec, layouts, choice, hardware)
    if layouts.placement(choice, hardware) and (steps := arguments.get("num_inference_steps")):
        time = layouts.project(choice, hardware, steps)
        stages = f"text {time.text:,.1f}, denoising {time.denoising:,.1f}, decoding {time.decoding:,.1f}"
        each = f", in each of {call.windows.count} windows" if call.windows and call.windows.count > 1 else ""
        yield f"Time: {time.seconds:,.1f} s for {count:,} x {steps} steps ({stages}){each}"
        yield f"Pace: {time.fraction:.2f} of the cards' limit in the steps, set by {time.pace}"
        yield f"Stock diffusers, with group offloading on one such card: {time.offloaded:,.1f} s"
        yield from filter(None, [layouts.advice(choice, hardware)])


def _speed_up(layouts: Layouts, choice: Choice, hardware: Hardware) -> str:
    alone = layouts.seconds(choice._replace(degrees=Degrees()), hardware.times(1, hardware.rooms[0]))
    seconds = layouts.seconds(choice, hardware)
    return "no room" if seconds == inf else "fits" if alone == inf else f"{alone / seconds:.1f}x"


def _placement_line(spec: PipelineSpec, layouts: Layouts, choice: Choice, hardware: Hardware) -> str:
    config, limit = spec.config, layouts.limit or hardware.rooms[0]
    if not config.places_itself:
        ranks, itemsize = (
            choice.degrees.replica_ranks if config.is_sharded else 1,
            getattr(torch, config.dtype).itemsize,
        )
        weights = itemsize * sum(weights_per_rank(model, ranks) for model in denoisers_of(spec.shell))
        return f"Placement: as the flags say. The denoisers weigh {weights / 1e9:.1f} GB a rank."
    if placement := layouts.placement(choice, hardware):
        return f"Placement within {in_words(limit)}: {placement}"
    if limit == inf:
        return "Placement: there is no GPU here. Name one with --card, or give its room as --memory_limit."
    return "Placement: only the loader knows the size of a denoiser that another library has quantised."


def _row(layout: str, *cells: str) -> str:
    return f"{layout:40}" + "".join(f"{cell:>19}" for cell in cells)
