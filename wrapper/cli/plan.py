"""`dit-wrapper plan`: the layouts for a rank count and size, from the model's configuration."""

import torch
from torch import nn

from ..costs import HOST_BANDWIDTH, LINKS, ForwardCost, estimate_forward
from ..degrees import Degrees, Workload
from ..engine import checks
from ..engine.advice import gigabytes_of_weights
from ..engine.calls import Call, call_for
from ..engine.pipeline_spec import PipelineSpec, head_count, self_attention
from ..engine.preparing import form_of, given_parts
from ..engine.request import Request
from ..errors import UsageError
from ..hub import commit_of
from ..memory.activations import Demand
from ..memory.blocks import size_in, slots_of
from ..memory.choice import Machine, in_words, read_limit
from ..memory.fitting import models_to_be, placement_for
from ..plans.registry import registered_plan
from ..runtime.adapter import DENOISERS
from ..wrapping.division import plan_of
from .options import Options

_COLUMNS = ("Work", "MB a step", *(f"On {link}" for link in LINKS))
_LEGEND = """
* is what `generate` would use. Figures are estimates for one rank, and for the denoisers alone.
Work is the rank's share of one result.
The times, and the speed-ups on each link, are a projection for H100s, and have not been measured."""


def run(options: Options, requests: list[Request], _: list[str]) -> None:
    if not (ranks := options.config.rank_count):
        raise UsageError("There is no GPU here to count. Give the number of ranks as --nproc_per_node.")
    spec, first = PipelineSpec(options.config), requests[0]
    checks.check_config(spec)
    checks.check_call(spec, call := call_for(spec, first.settings))
    workload = spec.workload(call.whole(first.negative_prompt), len(requests))
    chosen, name = spec.degrees(workload, ranks), call.pipeline_class.__name__
    itemsize = getattr(torch, options.config.dtype).itemsize
    guidance = "guided" if workload.guided else "unguided"
    print(f"{name}: about {workload.tokens:,} tokens, {guidance}, {ranks} ranks\n")
    print(_row(" ", "Layout", *_COLUMNS))
    for degrees in dict.fromkeys([*workload.layouts(ranks), chosen]):
        cells = _step_cells(spec.denoiser, workload, degrees, itemsize)
        print(_row("*" if degrees == chosen else " ", str(degrees), *cells))
    print("", *_placement_lines(spec, call, first, workload, chosen), sep="\n")
    print(_LEGEND)


def _step_cells(model: nn.Module, workload: Workload, degrees: Degrees, itemsize: int) -> list[str]:
    """A rank's work and traffic, and the speed-up of a step on each link."""
    branches = 2 if workload.guided else 1
    halves = min(degrees.cfg_degree, branches)
    sequence_ranks = degrees.ranks // degrees.data_parallel_degree // halves
    work = f"{-(-workload.tokens // sequence_ranks) / workload.tokens / halves:.1%}"
    if plan_of(model).layers:  # A UNet's maps have several sizes.
        return [work, "-", *("-" for _ in LINKS)]

    _, alone = _forward_cost(model, workload, Degrees(), itemsize)
    forwards, divided = _forward_cost(model, workload, degrees, itemsize)
    speed_ups = [halves * alone.seconds(link) / divided.seconds(link) for link in LINKS.values()]
    return [work, f"{forwards * divided.sent / 1e6:,.0f}", *(f"{speed_up:.1f}x" for speed_up in speed_ups)]


def _forward_cost(model: nn.Module, workload: Workload, degrees: Degrees, itemsize: int) -> tuple[int, ForwardCost]:
    """With the number of forwards that a rank makes in a step."""
    branches, layers = 2 if workload.guided else 1, self_attention(model)
    halves = min(degrees.cfg_degree, branches)
    forwards, ranks = branches // halves, degrees.ranks // degrees.data_parallel_degree // halves
    width = next(layer for layer in layers[0].modules() if isinstance(layer, nn.Linear)).in_features
    sent = workload.traffic(degrees) * len(layers) * itemsize * width / head_count(layers[0])
    return forwards, estimate_forward(len(layers), width, workload.tokens, ranks, sent / forwards)


def _placement_lines(spec: PipelineSpec, call: Call, first: Request, workload: Workload, degrees: Degrees) -> list[str]:
    config, arguments = spec.config, call.whole(first.negative_prompt)
    if not config.places_itself:
        ranks = degrees.ranks // degrees.data_parallel_degree if config.is_sharded else 1
        return [f"Placement: as the flags say. The denoisers weigh {gigabytes_of_weights(spec, ranks):.1f} GB a rank."]
    commits = {source: commit_of(source) for source in (config.source, config.controlnet) if source}
    form = form_of(config, call.pipeline_class, spec.revision)
    models = models_to_be(config.source, form, given_parts(config, spec.denoiser_classes, commits))
    lines = [f"Host: at most {in_words(sum(size_in(slots_of(model)) for model in models.values()))}, for all ranks"]
    if (limit := read_limit(config.memory_limit or "auto") or _free_on_the_cards()) is None:
        return ["Placement: there is no GPU here. Give a card's room as --memory_limit.", *lines]
    if not models.keys() & DENOISERS:
        return ["Placement: only the loader knows the size of a denoiser that was saved quantised."]
    machine = Machine(limit, degrees.ulysses_degree * degrees.ring_degree, 1, 1, HOST_BANDWIDTH)
    placement = placement_for(models, Demand.of(arguments, spec.geometry), degrees, machine)
    lines.insert(0, f"Placement within {in_words(limit)}, over PCIe: {placement}")
    plan = registered_plan(spec.denoiser)
    if plan is not None and not plan.layers and (steps := arguments.get("num_inference_steps")):
        forwards, cost = _forward_cost(spec.denoiser, workload, degrees, form.dtype.itemsize)
        seconds = steps * forwards * max(cost.seconds(LINKS["PCIe"]), placement.step_seconds) + placement.call_seconds
        lines.append(f"Time: {seconds:.1f} s for {steps} steps, with the weights' transfers")
    return lines


def _free_on_the_cards() -> float | None:
    return min((torch.cuda.mem_get_info(card)[0] for card in range(torch.cuda.device_count())), default=None)


def _row(mark: str, layout: str, *cells: str) -> str:
    return f"{mark} {layout:38}" + "".join(f"{cell:>13}" for cell in cells)
