"""`dit-wrapper plan`: the layouts for a rank count and size, from the model's configuration."""

import os
from argparse import Namespace

import torch

from wrapper.cli.outline import Outline, self_attention
from wrapper.cli.prompts import Prompt
from wrapper.memory.shards import weights_per_rank
from wrapper.patching.components import denoisers_of
from wrapper.patching.division import plan_of


def run(options: Namespace, prompts: list[Prompt]) -> None:
    ranks = int(os.environ.get("WORLD_SIZE", (options.nproc_per_node or torch.cuda.device_count()) * options.nnodes))
    if not ranks:
        raise ValueError("There is no GPU here to count. Give the number of ranks as --nproc_per_node.")
    outline = Outline.of(options, prompts)
    workload, chosen, models = outline.workload, outline.degrees(options, ranks), denoisers_of(outline.pipe)
    itemsize, layers = getattr(torch, options.dtype).itemsize, self_attention(models[0])
    vector_bytes = itemsize * layers[0].to_q.out_features // layers[0].heads
    guidance = "guided" if workload.guided else "unguided"
    print(f"{type(outline.pipe).__name__}: about {workload.tokens:,} tokens, {guidance}, {ranks} ranks\n")
    print(f"  {'Layout':40}{'Work':>8}{'MB a step':>12}{'Weights, GB':>14}{'--shard_dit':>14}")
    for degrees in dict.fromkeys([*workload.layouts(ranks), chosen]):
        replica = ranks // degrees.data_parallel_degree
        halves = degrees.cfg_degree if workload.guided else 1
        work = -(-workload.tokens // (replica // halves)) / workload.tokens / halves
        sent = workload.traffic(degrees) * len(layers) * vector_bytes / 1e6
        traffic = "-" if plan_of(models[0]).layers else f"{sent:,.0f}"  # A UNet's maps have several sizes.
        whole, part = (itemsize * sum(weights_per_rank(model, count) for model in models) for count in (1, replica))
        mark = "*" if degrees == chosen else " "
        print(f"{mark} {degrees!s:40}{work:8.1%}{traffic:>12}{whole / 1e9:14.1f}{part / 1e9:14.1f}")
    print("\n* is what `generate` would use. Figures are estimates for one rank, and for the denoisers alone.")
    print("Work is the rank's share of one result.")
