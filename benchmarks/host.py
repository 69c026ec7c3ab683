"""Times the Python that one of eight ranks runs in a forward, over the stock model's on that rank's share.

The models have their real depth but almost no width and tokens, and transfers are fake. So kernels cost nothing, and
what is left is the time that a host needs to issue the work.
"""

import argparse
import random
import statistics
import time
from functools import partial

import torch
from diffusers.models.transformers import transformer_z_image

import wrapper
from benchmarks import contenders, saved, work
from harness.simulation import fake_mesh, fake_ranks
from wrapper.costs import SCHEDULES

RANKS = 8
RINGS = {"Ulysses 8": 1, "Ring 2 x Ulysses 4": 2}
_HEADS = {"num_attention_heads": 8, "attention_head_dim": 6}
_ROPE = {"axes_dims_rope": (2, 2, 2), "joint_attention_dim": 16}
CONFIGS = {
    "flux": {**_HEADS, **_ROPE, "pooled_projection_dim": 16},
    "qwen": {**_HEADS, **_ROPE},
    "wan": {**_HEADS, "text_dim": 16, "ffn_dim": 96, "freq_dim": 16},
    "zimage": {"dim": 48, "n_heads": 8, "n_kv_heads": 8, "cap_feat_dim": 16, "axes_dims": [2, 2, 2]},
}


def _arguments(family, model, ranks):
    """One token of each kind for each rank. Wan's text is not divided."""
    return work.forward_arguments(family, model, 1, 1, ranks, text=1 if family == "wan" else ranks)


def _seconds(model, arguments):
    start = time.process_time()  # The second lane is a thread of its own.
    model(**arguments, return_dict=False)
    return time.process_time() - start


class _Timer(work.Holder):
    def __call__(self, measure):
        """Users' forwards run within a pipeline's call, whose own checks are made once for all steps."""
        return measure()


def _model(family, is_compiled):
    model = work.build_model(family, CONFIGS[family])
    if is_compiled:
        model.compile_repeated_blocks(fullgraph=True, dynamic=False)
    return model


def _stock(family, is_compiled=False):
    model = _model(family, is_compiled)
    return partial(_seconds, model, _arguments(family, model, 1))


def _ours(family, ring, exchange, is_compiled=False):
    model = _model(family, is_compiled)
    tokens = RANKS * (3 if exchange == "lanes" else 1)  # Each lane needs one.
    mesh, measure = partial(fake_mesh, ring, exchange), partial(_seconds, model, _arguments(family, model, tokens))
    with mesh():
        pipe = wrapper.parallelize(_Timer(model))

    def second_forward():
        measure()  # The first also works out the call's schedules.
        return measure()

    def run():
        with mesh():
            return pipe(second_forward)

    return run


def _diffusers(family, ring):
    pipe = work.Holder(_model(family, is_compiled=False))
    contenders.diffusers_own(pipe, RANKS // ring, ring)
    return partial(_seconds, pipe.transformer, _arguments(family, pipe.transformer, RANKS))


def _second_run(run):
    """Ours is timed warm, so the others are too."""
    run()
    return run()


def measure(family, rounds, with_compiled):
    """Each contender's milliseconds in every round, or why it cannot run."""
    runs, results = {"stock": partial(_second_run, _stock(family))}, {}
    for layout, ring in RINGS.items():
        for exchange in SCHEDULES:
            runs[f"{layout}, {exchange}"] = _ours(family, ring, exchange)
        try:
            run = _diffusers(family, ring)
            run()
            runs[f"{layout}, diffusers"] = partial(_second_run, run)
        except (ValueError, RuntimeError) as error:
            results[f"{layout}, diffusers"] = {"error": f"{type(error).__name__}: {error}"}
    runs["Ulysses 8, lanes"] = _ours(family, 1, "lanes")
    if with_compiled:
        torch._dynamo.reset()
        runs["compiled stock"] = partial(_second_run, _stock(family, is_compiled=True))
        runs["compiled Ulysses 8, packed"] = _ours(family, 1, "packed", is_compiled=True)
    for run in runs.values():
        run()
    times = {name: [] for name in runs}
    for index in range(rounds):
        for name in random.Random(index).sample(list(runs), len(runs)):
            times[name].append(1000 * runs[name]())
    return results | {name: {"milliseconds": items} for name, items in times.items()}


def ratio(results, name):
    pairs = zip(results[name]["milliseconds"], results["stock"]["milliseconds"], strict=True)
    return statistics.median(own / stock for own, stock in pairs)


def added_milliseconds(results, name):
    stock = "compiled stock" if name.startswith("compiled") else "stock"
    pairs = zip(results[name]["milliseconds"], results[stock]["milliseconds"], strict=True)
    return statistics.median(own - stock for own, stock in pairs)


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--families", nargs="+", choices=CONFIGS, default=list(CONFIGS))
    parser.add_argument("--uncompiled", action="store_true", help="keep the saved figures of the compiled cases")
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # Fake transfers leave whatever was in memory, and denormals are slow.
    transformer_z_image.SEQ_MULTI_OF = 1  # With tokens padded to 32, its kernels would take real time.
    for family in options.families:
        with fake_ranks(RANKS):
            results = measure(family, options.rounds, with_compiled=not options.uncompiled)
        print(f"{family}: the stock model takes {statistics.median(results['stock']['milliseconds']):.1f} ms")
        for name, result in results.items():
            if "error" in result:
                print(f"  {name}: cannot run ({result['error'][:90]})")
            else:
                print(f"  {name}: {ratio(results, name):.2f} times, {added_milliseconds(results, name):+.1f} ms")
        saved.update("host", {family: saved.read("host").get(family, {}) | results})


if __name__ == "__main__":
    main()
