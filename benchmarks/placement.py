"""Measures ranks' memory under a limit, from outside them."""

import argparse
import ctypes
import gc
import re
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import diffusers
import torch
from torch.utils._pytree import tree_map_only

import wrapper
from benchmarks import measures, saved, work
from harness.ranks import Ranks
from harness.tensors import distance, noise
from wrapper.memory.placement import placing_of

# The real models' depth, at a width that gives each about 1.2 GB in fp32.
_ROPE = {"attention_head_dim": 64, "axes_dims_rope": (16, 24, 24), "joint_attention_dim": 512}
CONFIGS = {
    "flux": {**_ROPE, "num_attention_heads": 8},
    "qwen": {**_ROPE, "num_attention_heads": 6},
    "wan": {"num_attention_heads": 8, "attention_head_dim": 64, "ffn_dim": 1408, "text_dim": 512},
    "zimage": {"dim": 768, "n_heads": 12, "n_kv_heads": 12, "cap_feat_dim": 512, "axes_dims": [16, 24, 24]},
}
LIMITS = (0.8, 0.35)  # of the weights
_OPTIONAL = ("vae", "text_encoder", "tokenizer")
_ABSENT = {"flux": (*_OPTIONAL, "text_encoder_2", "tokenizer_2")}


def build(family, config):
    model, scheduler = work.build_model(family, config), diffusers.FlowMatchEulerDiscreteScheduler()
    if family == "wan":
        second = work.build_model(family, config)
        return diffusers.WanPipeline(None, None, None, scheduler, model, second, boundary_ratio=0.6)
    classes = {"flux": diffusers.FluxPipeline, "qwen": diffusers.QwenImagePipeline, "zimage": diffusers.ZImagePipeline}
    return classes[family](scheduler=scheduler, transformer=model, **absent(family))


def absent(family):
    return dict.fromkeys(_ABSENT.get(family, _OPTIONAL))


def call(family, pipe, side=256):
    """Two unguided steps, one for each of Wan's experts."""
    own = {
        "flux": {"pooled_prompt_embeds": noise(1, 768)},
        "qwen": {"true_cfg_scale": 1},
        "wan": {"guidance_scale": 1, "num_frames": 1},
        "zimage": {"guidance_scale": 0, "prompt_embeds": [noise(32, 512)], "max_sequence_length": 32},
    }
    arguments = {"prompt_embeds": noise(1, 32, 512), "height": side, "width": side, **own[family]}
    arguments = tree_map_only(torch.Tensor, lambda tensor: tensor.to(pipe.transformer.dtype), arguments)
    pipe.set_progress_bar_config(disable=True)
    return pipe(**arguments, num_inference_steps=2, generator=torch.Generator().manual_seed(0), output_type="latent")[0]


def load(family, folder, limit, dtype=torch.float32):
    return wrapper.load_pipeline(folder, dtype=dtype, memory_limit=int(limit), **absent(family))


def become_idle(family, dtype=torch.float32):
    """An idle rank has its imports and its first kernels behind it."""
    with tempfile.TemporaryDirectory() as folder:
        build(family, work.REFERENCE[family]).save_pretrained(folder)
        call(family, load(family, folder, 1e9, dtype), 64)


def forget():
    measures.prepared.clear()
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)


def _load_and_call(family, folder, limit):
    pipe = measures.prepared["pipe"] = load(family, folder, limit)
    output = call(family, pipe).numpy()
    return output, placing_of(pipe).placement.kind, placing_of(pipe).placement.peak


def _bytes(file, field):
    return 1024 * int(re.search(rf"^{field}:\s+(\d+)", Path(file).read_text(), re.MULTILINE)[1])


def watching(ranks, count, function, *args):
    """The ranks' results, the highest rise of any rank's private memory, and that of all that they share."""
    ranks.run(f"U{count}", forget)
    files = [f"/proc/{process.pid}/status" for process, _ in ranks.workers[:count]]

    def look():
        shared = _bytes("/proc/meminfo", "Shmem") + _bytes("/proc/meminfo", "Mapped")
        # Shared memory that is mapped is in both of those.
        shared -= max(_bytes(file, "RssShmem") for file in files)
        return [*(_bytes(file, "RssAnon") for file in files), shared]

    idle = peaks = look()
    with ThreadPoolExecutor(1) as thread:
        job = thread.submit(ranks.run, f"U{count}", function, *args)
        while not job.done():
            peaks = list(map(max, peaks, look()))
            time.sleep(0.002)
    *private, shared = (peak - start for peak, start in zip(peaks, idle, strict=True))
    return job.result(), max(private), shared


def measure_memory(ranks, family, folder, weights, stock):
    rows = {}
    for count, share in [(2, limit) for limit in LIMITS] + [(4, LIMITS[-1])] * (family == "flux"):
        ranks.run(f"U{count}", become_idle, family)
        results, private, shared = watching(ranks, count, _load_and_call, family, folder, share * weights)
        _, kind, planned = results[0]
        row = {"placement": kind, "of the limit": private / (share * weights), "planned": planned / private}
        row |= {"copies": shared / weights, "distance": max(distance(output, stock) for output, *_ in results)}
        rows[f"{family}, {count} ranks, {share}"] = row
        print(family, count, share, row, flush=True)
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--families", nargs="+", choices=CONFIGS, default=list(CONFIGS))
    options, ranks = parser.parse_args(), Ranks()
    for family in options.families:
        with tempfile.TemporaryDirectory() as folder:
            build(family, CONFIGS[family]).to(torch.bfloat16).save_pretrained(folder)
            pipe = diffusers.DiffusionPipeline.from_pretrained(folder, torch_dtype=torch.float32, **absent(family))
            models = [model for model in pipe.components.values() if isinstance(model, torch.nn.Module)]
            weights = sum(weight.nbytes for model in models for weight in model.parameters())
            saved.update("placement", measure_memory(ranks, family, folder, weights, call(family, pipe)))
    ranks.close()


if __name__ == "__main__":
    main()
