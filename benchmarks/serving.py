"""What the pool adds to a call, and what the server loses beside a plain loop."""

import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import diffusers
import numpy as np
import PIL.Image
import torch

import wrapper
from benchmarks import saved
from harness.ranks import Ranks
from harness.server import Server
from wrapper.results.result import Result, encode

SHAPES = str(Path(__file__).parents[1] / "examples/shapes")
PROMPT = "a red circle on white"
CALL = {"height": 256, "width": 256, "num_inference_steps": 8, "max_sequence_length": 6}
RESULTS_IN_A_ROUND, ROUNDS = 4, 11


def seconds_of(function, *args):
    start = time.perf_counter()
    function(*args)
    return time.perf_counter() - start


def video():
    """Wan's default, as its pipeline returns it: 81 frames of 480 x 832 in fp32, with channels last only in name."""
    still = np.asarray(PIL.Image.open(Path(SHAPES).parents[1] / "docs/shapes.png").convert("RGB").resize((832, 480)))
    frames = torch.from_numpy(np.stack([np.roll(still, 4 * frame, 1) for frame in range(81)])).permute(0, 3, 1, 2)
    return (frames.contiguous() / 255).permute(0, 2, 3, 1).numpy()


def instant_pipeline():
    class Instant(diffusers.FluxPipeline):
        """It returns what it has ready, so that all of a call's time is the pool's."""

        def __call__(self, kind):
            return self.ready[kind]

    pipe = Instant(**diffusers.FluxPipeline.from_pretrained(SHAPES).components)
    picture = PIL.Image.fromarray(np.random.default_rng(0).integers(0, 256, (1024, 1024, 3), dtype=np.uint8))
    pipe.ready = {"picture": picture, "video": video()}
    return pipe


def pool_costs():
    def own_time(pipe):
        return statistics.median(seconds_of(pipe, "picture") for _ in range(51))

    with wrapper.Pool(instant_pipeline, ulysses_degree=2) as pool:
        pool.set_progress_bar_config(disable=True)
        added = statistics.median(own_time(pool) - pool.apply(own_time) for _ in range(5))
        frames, cold, warm = pool("video"), [], []
        for _ in range(5):
            encoding = seconds_of(encode, Result(frames), {})
            cold.append(seconds_of(pool, "video") / encoding)
            np.ones(4 * frames.nbytes, np.uint8)  # A virtual machine's host takes back memory that has lain free.
            warm.append(seconds_of(pool, "video") / encoding)
    return {"picture ms": 1000 * added, "video": statistics.median(warm), "video, cold": statistics.median(cold)}


_pipe = None


def plain_loop():
    """As a user would write it: make a picture, save it, and go on."""
    global _pipe
    if _pipe is None:
        _pipe = wrapper.parallelize(diffusers.FluxPipeline.from_pretrained(SHAPES))
        _pipe.set_progress_bar_config(disable=True)
    for seed in range(RESULTS_IN_A_ROUND):
        pixels = _pipe(PROMPT, **CALL, generator=torch.Generator().manual_seed(seed), output_type="np").images[0]
        if torch.distributed.get_rank() == 0:
            encode(Result(pixels), {})


def server_throughput():
    flags = [f"--{name}={value}" for name, value in CALL.items()]
    ranks, ratios = Ranks(), []
    ranks.exchange = "packed"
    with Server("--model", SHAPES, *flags, "--dtype=float32", "--ulysses_degree=2", "--exchange=packed") as server:

        def clients():
            with ThreadPoolExecutor(2) as threads:
                list(threads.map(lambda seed: server.draw(PROMPT, seed=seed), range(RESULTS_IN_A_ROUND)))

        contenders = {"server": clients, "loop": lambda: ranks.run("U2", plain_loop)}
        for _ in range(1 + ROUNDS):
            seconds = {name: seconds_of(contenders[name]) for name in random.sample(sorted(contenders), 2)}
            ratios.append(seconds["loop"] / seconds["server"])
    ranks.close()
    low, median, high = statistics.quantiles(ratios[1:])
    return {"throughput": median, "quartiles": [low, high], "seconds a picture": seconds["loop"] / RESULTS_IN_A_ROUND}


if __name__ == "__main__":
    torch.set_num_threads(1)
    results = pool_costs() | server_throughput()
    print(results)
    saved.update("serving", results)
