"""Times whole requests, from prompts to files, for a model whose stages have the proportions of a four-step one."""

import argparse
import json
import os
import random
import statistics
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import diffusers
import torch
import transformers

from benchmarks import contenders, measures, saved
from harness import ranks
from wrapper.cli.making import Making
from wrapper.cli.options import parse
from wrapper.cli.requests import read_requests
from wrapper.cli.resuming import Ledger
from wrapper.engine.starting import start_engine
from wrapper.results.folder import Folder

SHAPES = Path(__file__).parents[1] / "examples/shapes"
COLOURS, SEEDS = ("red", "green", "blue", "yellow"), 4
CALL = {"height": 256, "width": 256, "num_inference_steps": 4, "max_sequence_length": 64}


def build():
    """The tiny FLUX's tokenizers and CLIP, with a larger T5, transformer and VAE."""
    pipe = diffusers.FluxPipeline.from_pretrained(SHAPES)
    sizes = {"d_model": 512, "d_ff": 1280, "num_layers": 12, "num_heads": 8, "feed_forward_proj": "gated-gelu"}
    text = transformers.T5EncoderModel(transformers.T5Config(vocab_size=pipe.text_encoder_2.config.vocab_size, **sizes))
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    vae = diffusers.AutoencoderKL(
        **blocks, block_out_channels=(8, 16, 32, 64), norm_num_groups=8, latent_channels=16, shift_factor=0.0
    )
    transformer = diffusers.FluxTransformer2DModel(
        **{"num_layers": 2, "num_single_layers": 3, "num_attention_heads": 4, "attention_head_dim": 64},
        **{"joint_attention_dim": 512, "axes_dims_rope": (16, 24, 24)},
        pooled_projection_dim=pipe.transformer.config.pooled_projection_dim,
    )
    return diffusers.FluxPipeline(**pipe.components | {"text_encoder_2": text, "vae": vae, "transformer": transformer})


def prompts(round_):
    """New ones in each round, so that none is remembered from the round before."""
    return [f"a {colour} circle on white{' on white' * round_}" for colour in COLOURS]


def _load(folder, is_divided):
    pipe = measures.prepared["pipe"] = diffusers.FluxPipeline.from_pretrained(folder)
    pipe.set_progress_bar_config(disable=True)
    if is_divided:
        contenders.diffusers_own(pipe, 2, 1)
    pipe("a circle", **CALL)


def _loop(texts):
    """As a user would write it. Returns the seconds of each stage for one result."""
    pipe, seconds = measures.prepared["pipe"], Counter()

    @contextmanager
    def timing(stage):
        start = time.perf_counter()
        yield
        seconds[stage] += (time.perf_counter() - start) / (len(texts) * SEEDS)

    for holder, name, stage in ((pipe, "encode_prompt", "text"), (pipe.vae, "decode", "decoding")):
        setattr(holder, name, timing(stage)(getattr(type(holder), name).__get__(holder)))
    with tempfile.TemporaryDirectory() as folder:
        for text, seed in ((text, seed) for text in texts for seed in range(SEEDS)):
            with timing("denoising"):
                image = pipe(text, **CALL, generator=torch.Generator().manual_seed(seed)).images[0]
            with timing("file"):
                if ranks.world.should_save:
                    image.save(Path(folder, f"{seed}.png"))
    return dict(seconds, denoising=seconds["denoising"] - seconds["text"] - seconds["decoding"])


def _words(folder, texts):
    flags = [f"--{name}={value}" for name, value in CALL.items()]
    words = [f"--model={folder}", "--dtype=float32", "--nproc_per_node=2", f"--num_images_per_prompt={SEEDS}", *flags]
    return parse([*words, "--prompt", *texts])


def _command(engine, folder, texts):
    """What `generate` does once the model is loaded."""
    options = _words(folder, texts)
    with tempfile.TemporaryDirectory() as output, ThreadPoolExecutor(8) as threads:
        requests, results = read_requests(options)[0], Folder(output)
        making = Making(engine, options.batch, requests, Ledger(engine, results), results)
        making.run(list(range(len(requests))), threads)
        making.write_timings()
        each = json.loads(Path(output, "timings.json").read_text())["stages"].values()
    return {stage: statistics.mean(stages.get(stage, 0) for stages in each) for stage in next(iter(each))}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    rounds, alone, divided = parser.parse_args().rounds, ranks.Ranks(), ranks.Ranks()
    os.environ.update(measures.KEEPING_MEMORY, OMP_NUM_THREADS="1")
    with tempfile.TemporaryDirectory() as folder:
        torch.manual_seed(0)
        build().save_pretrained(folder)
        alone.run("U1", _load, folder, False)
        divided.run("U2", _load, folder, True)
        options = _words(folder, prompts(0))
        with start_engine(options.config) as engine:
            first, *others = read_requests(options)[0]
            engine.choose_layout(first, 1 + len(others))
            engine.load(first)
            engine.warm_up(first._replace(prompt="a circle"), 1)
            runs = {
                "diffusers, one rank": lambda texts: alone.run("U1", _loop, texts)[0],
                "diffusers, context parallelism": lambda texts: divided.run("U2", _loop, texts)[0],
                "dit-wrapper": lambda texts: _command(engine, folder, texts),
            }
            results = {name: {"seconds": [], "stages": []} for name in runs}
            for round_ in range(rounds):
                for name in random.Random(round_).sample(list(runs), len(runs)):
                    start = time.perf_counter()
                    results[name]["stages"].append(runs[name](prompts(round_)))
                    results[name]["seconds"].append(time.perf_counter() - start)
    for name, result in results.items():
        pairs = zip(results["diffusers, one rank"]["seconds"], result["seconds"], strict=True)
        result["fractions"] = [plain / own for plain, own in pairs]
        print(name, f"{statistics.median(result['fractions']):.2f}", result["seconds"], result["stages"][-1])
    saved.update("requests", results)
    alone.close(), divided.close()


if __name__ == "__main__":
    main()
