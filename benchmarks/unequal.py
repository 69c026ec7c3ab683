"""Times two ranks of which one has half the speed, against the fast one alone."""

import argparse
import multiprocessing
import os
import statistics
from pathlib import Path

import torch

import wrapper
from benchmarks import measures, saved, work
from harness.ranks import Ranks
from harness.tensors import distance
from wrapper.distributed.mesh import current_mesh

SHARES = {"measured shares": None, "equal shares": (1, 1), "stated 5 : 2": (5, 2)}


def _take_half_of(core):
    os.sched_setaffinity(0, {core})
    while True:
        pass


def _start(cores):
    for thread in Path("/proc/self/task").iterdir():
        os.sched_setaffinity(int(thread.name), {cores[int(os.environ["RANK"])]})
    wrapper.initialize()
    return current_mesh().replica_grid.weights


def _prepare(family):
    stock, model = (work.build_model(family, work.PROPORTIONAL[family]) for _ in range(2))
    arguments = work.forward_arguments(family, model, **work.PROPORTIONAL_TOKENS[family])
    wrapper.parallelize_model(model)

    @torch.no_grad()
    def run(model, shares=None):
        current_mesh().choose_shares(shares)
        return model(**arguments, return_dict=False)[0][0]

    rank = int(os.environ["RANK"])
    measures.prepared["stock"] = lambda: rank == 0 and run(stock)
    measures.prepared["the slow rank alone"] = lambda: rank == 1 and run(stock)
    measures.prepared |= {name: lambda shares=shares: run(model, shares) for name, shares in SHARES.items()}
    return distance(run(model), run(stock))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--families", nargs="+", choices=work.MODELS, default=["flux"])
    options, cores, ranks = parser.parse_args(), sorted(os.sched_getaffinity(0))[:2], Ranks()
    multiprocessing.get_context("spawn").Process(target=_take_half_of, args=[cores[1]], daemon=True).start()
    os.environ.update(measures.KEEPING_MEMORY)
    shares, _ = ranks.run_uninitialised(2, _start, cores)
    for family in options.families:
        error = max(ranks.run_again(2, _prepare, family))
        names = ["stock", "the slow rank alone", *SHARES]
        timed = measures.interleave(
            lambda name: [max(ranks.run_again(2, measures.seconds, name))], names, options.rounds
        )
        print(family, shares, error, {name: statistics.median(item["fractions"]) for name, item in timed.items()})
        saved.update("unequal", {family: {"shares": shares, "distance": error, **timed}})
    ranks.close()


if __name__ == "__main__":
    main()
