"""`dit-wrapper plan`: the layouts for a rank count and size, from the model's configuration."""

import torch
from torch import nn

from ..costs import LINKS, estimate_forward
from ..degrees import Degrees, Workload
from ..engine import checks
from ..engine.advice import gigabytes_of_weights
from ..engine.calls import call_for
from ..engine.pipeline_spec import PipelineSpec, head_count, self_attention
from ..engine.request import Request
from ..errors import UsageError
from ..wrapping.division import plan_of
from .options import Options

_COLUMNS = ("Work", "MB a step", *(f"On {link}" for link in LINKS), "Weights, GB", "--shard_dit")
_LEGEND = """
* is what `generate` would use. Figures are estimates for one rank, and for the denoisers alone.
Work is the rank's share of one result.
The speed-ups on each link are a projection for H100s, and have not been measured."""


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
        cells = (*_step_cells(spec.denoiser, workload, degrees, itemsize), *_weight_cells(spec, degrees))
        print(_row("*" if degrees == chosen else " ", str(degrees), *cells))
    print(_LEGEND)


def _step_cells(model: nn.Module, workload: Workload, degrees: Degrees, itemsize: int) -> list[str]:
    """A rank's work and traffic, and the speed-up of a step on each link."""
    branches = 2 if workload.guided else 1
    halves = min(degrees.cfg_degree, branches)
    sequence_ranks = degrees.ranks // degrees.data_parallel_degree // halves
    work = f"{-(-workload.tokens // sequence_ranks) / workload.tokens / halves:.1%}"
    if plan_of(model).layers:  # A UNet's maps have several sizes.
        return [work, "-", *("-" for _ in LINKS)]

    layers = self_attention(model)
    width = next(layer for layer in layers[0].modules() if isinstance(layer, nn.Linear)).in_features
    sent = workload.traffic(degrees) * len(layers) * itemsize * width / head_count(layers[0])
    forwards = branches // halves  # that this rank makes in a step
    alone = estimate_forward(len(layers), width, workload.tokens, ranks=1, sent=0)
    divided = estimate_forward(len(layers), width, workload.tokens, sequence_ranks, sent / forwards)
    speed_ups = [halves * alone.seconds(link) / divided.seconds(link) for link in LINKS.values()]
    return [work, f"{sent / 1e6:,.0f}", *(f"{speed_up:.1f}x" for speed_up in speed_ups)]


def _weight_cells(spec: PipelineSpec, degrees: Degrees) -> list[str]:
    """A rank's weights, whole and sharded."""
    replica = degrees.ranks // degrees.data_parallel_degree
    return [f"{gigabytes_of_weights(spec, ranks):.1f}" for ranks in (1, replica)]


def _row(mark: str, layout: str, *cells: str) -> str:
    return f"{mark} {layout:38}" + "".join(f"{cell:>13}" for cell in cells)
