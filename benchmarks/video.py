"""Measures what previews cost, the memory of a long video, and a VAE that works on bands in turn."""

import os
import random
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import diffusers
import numpy as np
import psutil
import torch
from PIL import Image
from torch.utils.flop_counter import FlopCounterMode

import wrapper
from benchmarks import measures, requests, saved, streaming, work
from harness.server import COMMAND
from harness.tensors import distance, noise
from wrapper.engine.previews import Previewer
from wrapper.memory.activations import peak_of
from wrapper.memory.choice import VAE_TURNS
from wrapper.memory.placement import placing_of
from wrapper.memory.vae_turns import taking_turns
from wrapper.runtime.hooks import attached

WINDOWS = (2, 20)
_STEPS, _ROUNDS = 4, 9
_CLIP = {"height": 96, "width": 160, "num_frames": 33}


def build_wan():
    """Image to video, with a tiny VAE."""
    shapes = diffusers.FluxPipeline.from_pretrained(requests.SHAPES)
    latents = {"z_dim": 16, "latents_mean": [0.0] * 16, "latents_std": [1.0] * 16}
    shape = {"num_attention_heads": 2, "attention_head_dim": 32, "ffn_dim": 256, "num_layers": 8, "in_channels": 36}
    return diffusers.WanImageToVideoPipeline(
        shapes.tokenizer_2,
        shapes.text_encoder_2,
        diffusers.AutoencoderKLWan(base_dim=4, dim_mult=[1, 1, 1, 1], num_res_blocks=1, **latents).eval(),
        diffusers.FlowMatchEulerDiscreteScheduler(),
        transformer=work.build_model("wan", shape | {"text_dim": shapes.text_encoder_2.config.d_model}),
    )


def _time_previews(_):
    """On the ranks."""
    stock, seconds = Previewer.watcher, measures.prepared.setdefault("seconds", [])

    def watcher(*args):
        def timed(step):
            start = time.perf_counter()
            show(step)
            seconds.append(time.perf_counter() - start)

        show = stock(*args)
        return timed

    Previewer.watcher = watcher


def _take_seconds(pipe):
    seconds, measures.prepared["seconds"][:] = sum(measures.prepared["seconds"]), []
    return seconds, getattr(placing_of(pipe).placement, "kind", "resident")


def previews(folder, arguments, **settings):
    """With one after each step but the last, in a call as short as a few-step recipe's."""

    def seconds(count):
        start = time.perf_counter()
        pool.submit(prompt="a red circle", **arguments, on_preview=lambda _: None, previews=count).result()
        return time.perf_counter() - start

    arguments = {**arguments, "num_inference_steps": _STEPS, "max_sequence_length": 32}
    with wrapper.Pool(folder, dtype=torch.float32, ulysses_degree=2, **settings) as pool:
        pool.apply(_time_previews, once=True), seconds(1), pool.apply(_take_seconds, once=True)
        rounds = [
            {count: seconds(count) for count in random.Random(index).sample([0, _STEPS - 1], 2)}
            for index in range(_ROUNDS)
        ]
        own, placement = pool.apply(_take_seconds, once=True)
    whole = sum(times[_STEPS - 1] for times in rounds)
    return {
        "fractions": [times[_STEPS - 1] / times[0] for times in rounds],
        "share": own / whole,
        "ms": 1000 * own / (_ROUNDS * (_STEPS - 1)),
        "placement": placement,
    }


def peaks_of_windows(folder, count):
    """The most memory of their own that the command, and any rank, have held."""
    words = ["--model", folder, "--input_images", folder / "start.png", "--prompt", "a", "--windows", count]
    words += [f"--{name}={value}" for name, value in _CLIP.items()]
    words += ["--num_inference_steps", 1, "--guidance_scale", 1, "--dtype", "float32", "--ulysses_degree", 2]
    line, peaks = [COMMAND, *map(str, words), "--output_directory", folder / "out"], {}
    command = psutil.Popen(line, env=os.environ | measures.PROMPT_FREEING, stdout=subprocess.DEVNULL)
    while command.poll() is None:
        with suppress(psutil.Error):
            for process in (command, *command.children(recursive=True)):
                memory = process.memory_info()
                peaks[process.pid] = max(peaks.get(process.pid, 0), (memory.rss - memory.shared) / 1e6)
        time.sleep(0.01)
    assert command.returncode == 0
    return {"command": peaks.pop(command.pid), "rank": max(peaks.values())}


@torch.no_grad()
def vae_in_turns():
    """Wan 2.1's. Memory and operations are counted at 720p, and the distance is of a narrow strip of that height."""
    torch.manual_seed(0)
    real, strip, rows = diffusers.AutoencoderKLWan().eval(), noise(1, 16, 2, 90, 1), {}
    with torch.device("meta"):
        vae, latents, video = (
            diffusers.AutoencoderKLWan(),
            torch.empty(1, 16, 21, 90, 160),
            torch.empty(1, 3, 81, 720, 1280),
        )
    stock = real.decode(strip).sample
    for turns in (1, *VAE_TURNS):
        with attached([*taking_turns(vae, turns), *taking_turns(real, turns)] if turns > 1 else []):
            with FlopCounterMode(display=False) as flops:
                vae.decode(latents)
            peaks = {"decoding": peak_of(lambda: vae.decode(latents)), "encoding": peak_of(lambda: vae.encode(video))}
            rows[turns] = peaks | {
                "flops": flops.get_total_flops(),
                "distance": distance(real.decode(strip).sample, stock),
            }
    return rows


def main():
    with tempfile.TemporaryDirectory() as root:
        flux, wan = Path(root, "flux"), Path(root, "wan")
        (pipe := streaming.build("flux", 192)).save_pretrained(flux), build_wan().save_pretrained(wan)
        Image.fromarray(np.random.default_rng(0).integers(0, 256, (96, 160, 3), np.uint8)).save(wan / "start.png")
        limit = int(streaming.LIMIT * streaming.weights_of(pipe))
        costs = {
            "A picture": previews(flux, {"height": 288, "width": 288}, memory_limit=limit),
            "A video": previews(wan, {**_CLIP, "image": wan / "start.png", "guidance_scale": 1}),
        }
        results = {"previews": costs, "windows": {count: peaks_of_windows(wan, count) for count in WINDOWS}}
    print(results := results | {"turns": vae_in_turns()})
    saved.update("video", results)


if __name__ == "__main__":
    main()
