"""`dit-wrapper plan`: the layouts for a rank count and size, from the model's configuration."""

import os
from argparse import Namespace

import torch

from ..costs import LINKS, estimate_forward
from ..degrees import Degrees
from ..errors import UsageError
from ..memory.shards import weights_per_rank
from ..runtime.adapter import denoisers_of
from ..runtime.division import plan_of
from .outline import Outline, head_count, self_attention
from .prompts import Prompt

_COLUMNS = ("Work", "MB a step", *(f"On {link}" for link in LINKS), "Weights, GB", "--shard_dit")
_LEGEND = """
* is what `generate` would use. Figures are estimates for one rank, and for the denoisers alone.
Work is the rank's share of one result.
The speed-ups on each link are a projection for H100s, and have not been measured."""


def run(options: Namespace, prompts: list[Prompt]) -> None:
    ranks = int(os.environ.get("WORLD_SIZE", (options.nproc_per_node or torch.cuda.device_count()) * options.nnodes))
    if not ranks:
        raise UsageError("There is no GPU here to count. Give the number of ranks as --nproc_per_node.")
    outline = Outline.of(options, prompts)
    workload, chosen = outline.workload, outline.degrees(options, ranks)
    itemsize = getattr(torch, options.dtype).itemsize
    guidance = "guided" if workload.guided else "unguided"
    print(f"{type(outline.pipe).__name__}: about {workload.tokens:,} tokens, {guidance}, {ranks} ranks\n")
    print(_row(" ", "Layout", *_COLUMNS))
    for degrees in dict.fromkeys([*workload.layouts(ranks), chosen]):
        cells = (*_step_cells(outline, degrees, itemsize), *_weight_cells(outline, degrees, itemsize))
        print(_row("*" if degrees == chosen else " ", str(degrees), *cells))
    print(_LEGEND)


def _step_cells(outline: Outline, degrees: Degrees, itemsize: int) -> list[str]:
    """A rank's work and traffic, and the speed-up of a step on each link."""
    workload, model = outline.workload, denoisers_of(outline.pipe)[0]
    branches = 2 if workload.guided else 1
    halves = min(degrees.cfg_degree, branches)
    sequence_ranks = degrees.ranks // degrees.data_parallel_degree // halves
    work = f"{-(-workload.tokens // sequence_ranks) / workload.tokens / halves:.1%}"
    if plan_of(model).layers:  # A UNet's maps have several sizes.
        return [work, "-", *("-" for _ in LINKS)]

    layers = self_attention(model)
    width = layers[0].to_q.out_features
    sent = workload.traffic(degrees) * len(layers) * itemsize * width / head_count(layers[0])
    forwards = branches // halves  # that this rank makes in a step
    alone = estimate_forward(len(layers), width, workload.tokens, ranks=1, sent=0)
    divided = estimate_forward(len(layers), width, workload.tokens, sequence_ranks, sent / forwards)
    speed_ups = [halves * alone.seconds(link) / divided.seconds(link) for link in LINKS.values()]
    return [work, f"{sent / 1e6:,.0f}", *(f"{speed_up:.1f}x" for speed_up in speed_ups)]


def _weight_cells(outline: Outline, degrees: Degrees, itemsize: int) -> list[str]:
    """A rank's weights, whole and sharded."""
    models, replica = denoisers_of(outline.pipe), degrees.ranks // degrees.data_parallel_degree
    sizes = [itemsize * sum(weights_per_rank(model, ranks) for model in models) for ranks in (1, replica)]
    return [f"{size / 1e9:.1f}" for size in sizes]


def _row(mark: str, layout: str, *cells: str) -> str:
    return f"{mark} {layout:38}" + "".join(f"{cell:>13}" for cell in cells)
