"""Times each exchange on links of two speeds, and with nothing sent, which bounds what any link could give.

Run it within `slow_link.sh`. The work is short and the link is set anew in each round, so it bears a noisy machine.
"""

import argparse
import os
import random
import statistics
from collections import defaultdict
from contextlib import nullcontext
from unittest.mock import patch

import torch

import wrapper
from benchmarks import measures, saved, speed, work
from harness.ranks import Ranks
from wrapper.costs import EXCHANGES
from wrapper.distributed.collectives import Route, Transfer
from wrapper.distributed.mesh import current_mesh

# How long Ulysses' bytes take, over a rank's ideal time.
LOADS = {"Nothing sent": 0, "The tight link": 0.5, "Half of its rate": 1}


def _not_sent(route, tensor, options, launch=Route._launch):
    if route.group_name is None or not tensor.is_floating_point():  # The ranks' checks still talk.
        return launch(route, tensor, options)
    tensor, rows = tensor.contiguous(), sum(route.receive)
    return Transfer(tensor[:rows] if rows <= len(tensor) else tensor.new_zeros(rows, *tensor.shape[1:]))


def _prepare():
    model = work.build_model("flux", work.PROPORTIONAL["flux"] | {"num_layers": 1, "num_single_layers": 2})
    arguments, stock = work.forward_arguments("flux", model, **work.PROPORTIONAL_TOKENS["flux"]), model.forward
    wrapper.parallelize_model(model)

    @torch.no_grad()
    def run(exchange, load):
        current_mesh().choose_exchange(exchange)
        with nullcontext() if load else patch.object(Route, "_launch", _not_sent):
            model(**arguments)

    measures.prepared["stock"] = torch.no_grad()(lambda: stock(**arguments))
    for exchange, load in ((exchange, load) for exchange in EXCHANGES for load in LOADS.values()):
        measures.prepared[exchange, load] = lambda exchange=exchange, load=load: run(exchange, load)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    rounds, ranks, times = parser.parse_args().rounds, Ranks(), defaultdict(list)
    os.environ.update(measures.KEEPING_MEMORY)
    ranks.run("U2", _prepare)
    recent = [max(ranks.run("U2", measures.seconds, "stock")) for _ in range(4)]
    cases = ["stock", *((exchange, load) for exchange in EXCHANGES for load in LOADS.values())]
    for round_ in range(rounds):
        for case in random.Random(round_).sample(cases, len(cases)):
            if case != "stock" and case[1]:  # Both directions of three blocks.
                speed.shape_the_link(8 * work.PROPORTIONAL_BYTES / (case[1] * statistics.median(recent[-3:]) / 2))
            times[case].append(max(ranks.run("U2", measures.seconds, case)))
        recent.append(times["stock"][-1])
    ranks.close()
    limit = sum(times["stock"]) / 2
    results = {title: {name: limit / sum(times[name, load]) for name in EXCHANGES} for title, load in LOADS.items()}
    print(results)
    saved.update("lanes", results)


if __name__ == "__main__":
    main()
