"""Measures each of four ranks' peak memory while it loads a 2 GB model and makes one call."""

import tempfile

import diffusers
import torch

import wrapper
from benchmarks import saved
from benchmarks.measures import peak_megabytes
from harness.ranks import Ranks
from harness.tensors import distance, noise

# FLUX.1's 57 blocks, at a width of 640.
CONFIG = {"num_attention_heads": 10, "attention_head_dim": 64, "axes_dims_rope": (16, 24, 24)}


def call(pipe):
    pipe.set_progress_bar_config(disable=True)
    text = {"prompt_embeds": noise(1, 32, 4096), "pooled_prompt_embeds": noise(1, 768)}
    return pipe(**text, latents=noise(1, 256, 64), height=256, width=256, num_inference_steps=2, output_type="latent")[
        0
    ]


def load_and_call(folder):
    load, results = wrapper.load_pipeline, []  # An idle rank has its imports behind it.
    absent = dict.fromkeys(("vae", "text_encoder", "tokenizer", "text_encoder_2", "tokenizer_2"))
    return peak_megabytes(lambda: results.append(call(load(folder, dtype=torch.float32, **absent)))), results[0].numpy()


def main():
    torch.manual_seed(0)
    model, ranks = diffusers.FluxTransformer2DModel(**CONFIG).eval(), Ranks()
    pipe = diffusers.FluxPipeline(diffusers.FlowMatchEulerDiscreteScheduler(), *[None] * 5, model)
    with tempfile.TemporaryDirectory() as folder:
        pipe.save_pretrained(folder)
        peaks, outputs = zip(*ranks.run("U4", load_and_call, folder), strict=True)
    ranks.close()
    stock = call(pipe)
    weights = sum(weight.nbytes for weight in model.parameters()) / 1e6
    result = {"weights": weights, "peak": max(peaks), "distance": max(distance(output, stock) for output in outputs)}
    print(result, f"{max(peaks) / weights:.3f} of the weights")
    saved.update("loading", result)


if __name__ == "__main__":
    main()
