"""Times a decode on two ranks, and measures a rank's peak memory in it."""

import os

import diffusers
import torch

import wrapper
from benchmarks import measures, saved
from harness.ranks import Ranks
from harness.tensors import distance, noise, randomise_zeros

# The real models' layers and widths. In narrower ones, a band gets torch's slow CPU kernel for small 3D convolutions.
_IMAGE = {
    "down_block_types": ("DownEncoderBlock2D",) * 4, "up_block_types": ("UpDecoderBlock2D",) * 4,
    "block_out_channels": (128, 256, 512, 512), "layers_per_block": 2, "latent_channels": 16,
}  # fmt: skip
CASES = {
    "FLUX.1 and Z-Image, 256 x 128": (diffusers.AutoencoderKL, _IMAGE, (1, 16, 32, 16)),
    "Qwen-Image, 256 x 128": (diffusers.AutoencoderKLQwenImage, {}, (1, 16, 1, 32, 16)),
    "Wan, 5 frames of 256 x 64": (diffusers.AutoencoderKLWan, {}, (1, 16, 2, 32, 8)),
}


class _Holder(diffusers.DiffusionPipeline):
    def __init__(self, vae):
        self.register_modules(vae=vae)


def prepare(case):
    vae_class, config, shape = CASES[case]
    for contender in ("stock", "dit-wrapper"):
        torch.manual_seed(0)
        pipe = _Holder(vae_class(**config).eval())
        randomise_zeros(pipe.vae)
        vae = (pipe if contender == "stock" else wrapper.parallelize_vae(pipe)).vae.requires_grad_(False)
        measures.prepared[contender] = torch.no_grad()(lambda vae=vae: vae.decode(noise(*shape)).sample)
    return distance(measures.prepared["dit-wrapper"](), measures.prepared["stock"]())


def peaks():
    return [measures.peak_megabytes(measures.prepared[contender]) for contender in ("stock", "dit-wrapper")]


def main(rounds=7):
    results, ranks = {}, Ranks()
    for case in CASES:
        error = max(ranks.run("U2", prepare, case))
        times = measures.interleave(
            lambda name: ranks.run("U2", measures.seconds, name), ("stock", "dit-wrapper"), rounds
        )
        results[case] = times["dit-wrapper"] | {"distance": error}
    ranks.close()
    os.environ.update(measures.PROMPT_FREEING)
    for case in CASES:
        ranks.run("U2", prepare, case)
        results[case]["megabytes"] = [max(column) for column in zip(*ranks.run("U2", peaks), strict=True)]
        print(case, results[case])
    ranks.close()
    saved.update("vae", results)


if __name__ == "__main__":
    main()
