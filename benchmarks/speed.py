"""Times every contender on the same work, in interleaved rounds, and checks each result against the stock one."""

import argparse
import os
import statistics
import subprocess
from contextlib import contextmanager

import torch

from benchmarks import measures, saved, work
from benchmarks.contenders import CONTENDERS
from harness import ranks
from harness.tensors import distance

# The family, whether it is a whole guided call, and the layout.
CASES = {
    f"{family} forward, {name}": (family, False, letter)
    for name, letter in (("Ulysses", "U"), ("Ring", "R"))
    for family in work.MODELS
}
CASES |= {
    f"{family} guided call{suffix}": (family, True, letter)
    for suffix, letter in (("", "U"), (", peers on Ring", "R"))
    for family in ("qwen", "wan")
}
COMPILED = "flux forward, Ulysses, compiled blocks"
CASES[COMPILED] = CASES["flux forward, Ulysses"]
TIGHT_CASES = [case for case in CASES if "forward, Ulysses" in case]


def prepare(contender, family, is_guided, is_compiled, layout, size):
    """Get a contender ready on this rank and run it once. Returns its result, or why it has none."""
    configs, tokens, dtype = work.SIZES[size]
    model = work.build_model(family, configs[family]).to(ranks.world.device, dtype)
    pipe = work.guided_pipeline(family, model) if is_guided else work.Holder(model)
    arguments = (work.guided_arguments if is_guided else work.forward_arguments)(family, model, **tokens[family])

    @torch.no_grad()
    def run():
        if is_guided:
            return pipe(**arguments, generator=torch.Generator().manual_seed(0))[0][0]
        forward = pipe if contender == "dit-wrapper fp8" else pipe.transformer  # fp8 holds in a pipeline's calls.
        # The copy waits for a result that is still on its way.
        return forward(**arguments, return_dict=False)[0][0].clone()

    try:
        degrees = ranks.degrees(layout)
        CONTENDERS[contender][0](pipe, degrees["ulysses_degree"], degrees["ring_degree"])
        if is_compiled:
            pipe.transformer.compile_repeated_blocks(dynamic=False)
            run()
        measures.prepared[contender] = run
        return run().float().cpu().numpy()
    except Exception as error:
        if CONTENDERS[contender][1] == "ours":
            raise
        return f"{type(error).__name__}: {error}"


def shape_the_link(bits):
    """It fails outside `slow_link.sh`, which makes the queue."""
    shaping = ["tbf", "rate", f"{bits:.0f}bit", "burst", "256kb", "latency", "2s"]
    subprocess.run(["tc", "qdisc", "change", "dev", "lo", "root", *shaping], check=True)


def tighten_the_link(pools, case):
    """So that Ulysses' bytes take half of a rank's ideal time."""
    stock = measure(pools, case, ["stock"], 3, size="proportional")["stock"]["seconds"]
    bits = 8 * 2 * work.PROPORTIONAL_BYTES / (stock / 4)  # Both directions share the rate.
    shape_the_link(bits)
    pools["ours"].layout = None  # The ranks start again, and measure it.
    return bits


def measure(pools, case, contenders, rounds, rank_count=2, size="reference"):
    """For each contender, its fraction of the limit in every round, or why it cannot run the case."""
    family, is_guided, letter = CASES[case]

    def on_ranks(contender, function, *args):
        pool = CONTENDERS[contender][1]
        # No peer has CFG parallelism for these pipelines.
        layout = f"C2xU{rank_count // 2}" if is_guided and pool == "ours" else f"{letter}{rank_count}"
        args = (*args, layout, size) if function is prepare else args
        return pools.setdefault(pool, ranks.Ranks()).run(layout, function, contender, *args)

    outputs = {contender: on_ranks(contender, prepare, family, is_guided, case == COMPILED) for contender in contenders}
    results = {name: {"error": output[0]} for name, output in outputs.items() if isinstance(output[0], str)}
    able = [contender for contender in contenders if contender not in results]
    for contender, timed in measures.interleave(lambda name: on_ranks(name, measures.seconds), able, rounds).items():
        errors = [distance(output, outputs["stock"][0]) for output in outputs[contender]]
        results[contender] = timed | {"distance": max(errors)}
    return {contender: results[contender] for contender in contenders}


def describe(result):
    if "error" in result:
        return f"cannot run ({result['error'][:90]})"
    fraction = statistics.median(result["fractions"])
    return f"{fraction:.3f} of the limit, {1000 * result['seconds']:.0f} ms, distance {result['distance']:.1e}"


def measure_case(pools, case, contenders, rounds, **settings):
    link = {"bits": tighten_the_link(pools, case)} if settings.get("size") == "proportional" else {}
    results = measure(pools, case, list(dict.fromkeys(["stock", *contenders])), rounds, **settings)
    results["stock"] |= link
    print(case, *(f"  {name}: {describe(item)}" for name, item in results.items()), sep="\n", flush=True)
    return results


@contextmanager
def rank_pools():
    """Those of each library, as they are needed."""
    pools = {}
    try:
        yield pools
    finally:
        for pool in pools.values():
            pool.close()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--link", choices=saved.SPEEDS, required=True, help="what to file the results under")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--cases", nargs="+", choices=CASES, metavar="CASE")
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    options = parser.parse_args()
    cases, size = (TIGHT_CASES, "proportional") if options.link == "tight" else (list(CASES), "reference")
    os.environ.update(measures.KEEPING_MEMORY if options.link == "tight" else {})
    with rank_pools() as pools:
        for case in options.cases or cases:
            items = measure_case(pools, case, options.contenders, options.rounds, size=size)
            # A fraction is paired within its own round, so an earlier one of a peer's still holds.
            saved.update(options.link, {case: saved.read(options.link).get(case, {}) | items})


if __name__ == "__main__":
    main()
