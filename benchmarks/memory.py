"""Measures a rank's peak memory in a forward of one block, at the reference length and at ten times that."""

import os

import diffusers
import torch

import wrapper
from benchmarks import measures, saved, work
from harness.ranks import Ranks

MASKS = {"flux": "no mask", "qwen": "a mask over keys", "chroma": "Chroma's query x key mask"}


@torch.no_grad()
def peak(name, factor):
    tokens = work.REFERENCE_TOKENS | {"rows": 32 * factor, "text": 128 * factor}
    family = "qwen" if name == "qwen" else "flux"
    config = work.REFERENCE[family] | {"num_layers": 1} | ({"num_single_layers": 0} if family == "flux" else {})
    model = work.build_model(family, config)
    arguments = work.forward_arguments(family, model, **tokens)
    is_text = torch.arange(tokens["text"])[None] < 100
    if name == "qwen":
        arguments["encoder_hidden_states_mask"] = is_text
    if name == "chroma":
        model = diffusers.ChromaTransformer2DModel(**config, approximator_hidden_dim=64, approximator_layers=1)
        arguments["attention_mask"] = torch.cat([is_text, torch.ones(1, 2048 * factor)], 1)
        del arguments["pooled_projections"]
    wrapper.parallelize_model(model)
    return measures.peak_megabytes(lambda: model(**arguments))


def main():
    os.environ.update(measures.PROMPT_FREEING)
    ranks = Ranks()
    for layout in ("U2", "R2"):
        for name, mask in MASKS.items():
            ranks.run(layout, peak, name, 1)  # Warms up.
            short, long = (max(ranks.run(layout, peak, name, factor)) for factor in (1, 10))
            print(f"{layout}, {mask}: {short:.0f} MB, and {long:.0f} MB at ten times the length")
            saved.update("memory", {f"{layout}, {mask}": [short, long]})
    ranks.close()


if __name__ == "__main__":
    main()
