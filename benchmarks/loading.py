"""Measures the ranks' memory while they load a 2 GB model and make one call: in shards, and from quantised files."""

import ctypes
import gc
import tempfile
from contextlib import closing
from pathlib import Path

import diffusers
import psutil
import torch

import wrapper
from benchmarks import measures, placement, saved
from harness import shared_files
from harness.ranks import Ranks
from harness.tensors import distance, noise
from wrapper.loading.checkpoint import Checkpoint

# FLUX.1's 57 blocks, at a width of 640.
CONFIG = {"num_attention_heads": 10, "attention_head_dim": 64, "axes_dims_rope": (16, 24, 24)}


def call(pipe):
    pipe.set_progress_bar_config(disable=True)
    inputs = {"prompt_embeds": noise(1, 32, 4096), "pooled_prompt_embeds": noise(1, 768), "latents": noise(1, 256, 64)}
    inputs = {name: tensor.to(pipe.transformer.dtype) for name, tensor in inputs.items()}
    return pipe(**inputs, height=256, width=256, num_inference_steps=2, output_type="latent")[0]


def _in_shards(folder):
    return call(wrapper.load_pipeline(folder, dtype=torch.float32, **placement.absent("flux"))).numpy()


def _from_a_file(folder, file):
    absent = placement.absent("flux")
    measures.prepared["pipe"] = pipe = wrapper.load_pipeline(folder, transformer=file, memory_limit="auto", **absent)
    call(pipe)


def _become_idle():
    """An idle rank has its imports and its first kernels behind it, which are those for bf16."""
    placement.become_idle("flux", torch.bfloat16)


def _proportional_set(folder):
    """This process's share of the pages that it holds, but for libraries', once it has returned what it has freed."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    maps = psutil.Process().memory_maps()
    return sum(item.pss if item.path.startswith((folder, "/memfd")) else item.anonymous for item in maps)


def measure_files(pipe, folder):
    """What all ranks hold after a call. CPU ranks have no card, and so read every weight on the host."""
    rows = {}
    for form in ("fp8", "scaled", "Q4_0"):
        file = shared_files.write(pipe.transformer, Path(folder, form), form, shared_files.FLUX)
        checkpoint = Checkpoint(folder, replacements={"transformer": file})
        for count in (2, 4):
            with closing(Ranks()) as ranks:  # Used ones would have room left over from the last case.
                ranks.run(f"U{count}", _become_idle)
                idle = sum(ranks.run(f"U{count}", _proportional_set, folder))
                ranks.run(f"U{count}", _from_a_file, folder, file)
                held = sum(ranks.run(f"U{count}", _proportional_set, folder)) - idle
            planned = sum(checkpoint.host_bytes()) + count * checkpoint.bytes_of_a_rank()
            rows[f"{form}, {count}"] = {"held": held / Path(file).stat().st_size, "planned": planned / held}
            print(form, count, rows[f"{form}, {count}"], flush=True)
    return rows


def main():
    torch.manual_seed(0)
    model, ranks = diffusers.FluxTransformer2DModel(**CONFIG).eval(), Ranks()
    pipe = diffusers.FluxPipeline(diffusers.FlowMatchEulerDiscreteScheduler(), *[None] * 5, model)
    with tempfile.TemporaryDirectory() as folder:
        pipe.save_pretrained(folder)
        ranks.run("U4", placement.become_idle, "flux")
        outputs, peak, _ = placement.watching(ranks, 4, _in_shards, folder)
        ranks.close()
        stock = call(pipe)
        saved.update("files", measure_files(pipe, folder))
    weights = sum(weight.nbytes for weight in model.parameters()) / 1e6
    result = {"weights": weights, "peak": peak / 1e6, "distance": max(distance(output, stock) for output in outputs)}
    print(result, f"{peak / 1e6 / weights:.3f} of the weights")
    saved.update("loading", result)


if __name__ == "__main__":
    main()
