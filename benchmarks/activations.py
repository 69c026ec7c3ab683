"""Measures a rank's peak activations in a forward of all 57 of FLUX's blocks, with the garbage collector off."""

import gc
import os

import torch

import wrapper
from benchmarks import measures, saved, work
from harness.ranks import Ranks, insist_on
from wrapper.costs import SCHEDULES


@torch.no_grad()
def peaks():
    """Megabytes for the stock model, and under each schedule."""
    model = work.build_model("flux", work.REFERENCE["flux"] | {"num_layers": 19, "num_single_layers": 38})
    arguments = work.forward_arguments("flux", model, **work.REFERENCE_TOKENS)
    warm_up = work.forward_arguments("flux", model, frames=1, rows=8, columns=8, text=8)

    def peak():
        model(**warm_up)
        return measures.peak_megabytes(lambda: model(**arguments))

    gc.disable()
    results = {"stock": peak()}
    wrapper.parallelize_model(model)
    for exchange in SCHEDULES:
        insist_on(exchange, None)
        results[exchange] = peak()
    return results


def main():
    os.environ.update(measures.PROMPT_FREEING)
    ranks = Ranks()
    each_rank = ranks.run("U2", peaks)
    ranks.close()
    results = {name: max(rank[name] for rank in each_rank) for name in each_rank[0]}
    print({name: f"{size:.0f} MB, {size / results['stock']:.2f}" for name, size in results.items()})
    saved.update("activations", results)


if __name__ == "__main__":
    main()
