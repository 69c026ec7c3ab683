"""Times a mid-size UNet's steps on two ranks, with guidance off so that the latent is cut into bands."""

import argparse
import time

import diffusers
import torch
import torch.distributed as dist

import wrapper
from benchmarks import measures, saved
from harness.ranks import Ranks
from harness.tensors import distance, noise
from wrapper.compat import process_group_named
from wrapper.distributed.mesh import current_mesh
from wrapper.sdxl.sdxl_xfuser import MODES, parallelize_unet

# SDXL's three levels at two fifths of their width, with 2 and 4 transformer layers where it has 2 and 10.
CONFIG = {
    "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
    "up_block_types": ("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
    "block_out_channels": (128, 256, 512), "attention_head_dim": (2, 4, 8), "transformer_layers_per_block": (1, 2, 4),
    "cross_attention_dim": 512, "use_linear_projection": True, "sample_size": 128,
}  # fmt: skip
IDEAL = "ideal bands"
_pipes = {}


def _call(contender, steps, side, callback=None):
    rows = side // 2 if contender == IDEAL else side
    arguments = {"prompt_embeds": noise(1, 77, 512), "latents": noise(1, 4, rows, side), "guidance_scale": 1.0}
    return _pipes[contender](
        **arguments, num_inference_steps=steps, output_type="latent", callback_on_step_end=callback
    )[0]


def _work_like_a_band(unet):
    """On half a latent, do the arithmetic of an exact band and wait where it must, but send nothing.

    The result is meaningless. The time shows what two of this machine's cores allow.
    """
    for name, module in unet.named_modules():
        if name.endswith(("attn1.to_k", "attn1.to_v")):
            module.register_forward_hook(wrapper.tokenwise(lambda _, args, tokens: tokens.repeat(1, 2, 1)))
        if isinstance(module, torch.nn.GroupNorm):
            module.register_forward_pre_hook(wrapper.tokenwise(lambda *_: dist.barrier()))


def prepare():
    """Each mode's distance from the stock result after 25 steps, with the default warm-up, on a small latent."""
    for contender in ("stock", IDEAL, *MODES):
        torch.manual_seed(0)
        unet, scheduler = (
            diffusers.UNet2DConditionModel(**CONFIG).eval(),
            diffusers.EulerDiscreteScheduler(steps_offset=1),
        )
        pipe = _pipes[contender] = diffusers.StableDiffusionPipeline(
            *[None] * 3, unet, scheduler, None, None, None, False
        )
        pipe.set_progress_bar_config(disable=True)
    _work_like_a_band(_pipes[IDEAL].unet)
    stock, distances = _call("stock", 25, 32), {}
    for mode in MODES:
        parallelize_unet(_pipes[mode], mode)
        distances[mode] = distance(_call(mode, 25, 32), stock)
        parallelize_unet(_pipes[mode], mode, warmup_steps=1)
    return distances


def seconds_per_step(contender):
    """Of a 1024 x 1024 picture, without the warm-up. What it leaves in flight is counted."""
    ends = []
    _call(contender, 3, 128, lambda pipe, step, timestep, tensors: ends.append(time.perf_counter()) or tensors)
    dist.barrier(process_group_named(current_mesh().replica_grid.ranks.name))  # It follows the group's transfers.
    return (time.perf_counter() - ends[0]) / 2


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--link", choices=["loopback", "slow"], required=True, help="what to file the results under")
    parser.add_argument("--rounds", type=int, default=9)
    options, ranks = parser.parse_args(), Ranks()
    distances = ranks.run("U2", prepare)[0]
    contenders = (*MODES, IDEAL) if options.link == "loopback" else MODES
    times = measures.interleave(
        lambda name: ranks.run("U2", seconds_per_step, name), ("stock", *contenders), options.rounds
    )
    ranks.close()
    results = {name: times[name] | {"distance": distances.get(name)} for name in contenders}
    print(results)
    saved.update("unet", {options.link: results})


if __name__ == "__main__":
    main()
