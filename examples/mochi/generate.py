"""Mochi on several GPUs: torchrun --nproc_per_node=2 examples/mochi/generate.py --prompt 'A fox in the snow'"""

import argparse

import torch
from diffusers import MochiPipeline

import wrapper
from wrapper.mochi.mochi_xfuser import parallelize_transformer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="genmo/mochi-1-preview", help="a hub id or a folder")
parser.add_argument("--prompt", required=True)
parser.add_argument("--negative-prompt", default="")
parser.add_argument("--guidance-scale", type=float, default=4.5)
parser.add_argument("--height", type=int, default=480)
parser.add_argument("--width", type=int, default=848)
parser.add_argument("--frames", type=int, default=85)
parser.add_argument("--steps", type=int, default=64)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--output", default="mochi.mp4")
parser.add_argument("--ulysses-degree", type=int)
parser.add_argument("--ring-degree", type=int)
parser.add_argument("--cfg-degree", type=int, default=1)
args = parser.parse_args()

world = wrapper.initialize(ulysses_degree=args.ulysses_degree, ring_degree=args.ring_degree, cfg_degree=args.cfg_degree)
pipe = MochiPipeline.from_pretrained(args.model, torch_dtype=torch.bfloat16).to(world.device)
pipe.vae.enable_tiling()
parallelize_transformer(pipe)

video = pipe(
    prompt=args.prompt,
    negative_prompt=args.negative_prompt,
    guidance_scale=args.guidance_scale,
    height=args.height,
    width=args.width,
    num_frames=args.frames,
    num_inference_steps=args.steps,
    generator=torch.Generator().manual_seed(args.seed),
).frames[0]
if world.should_save:
    wrapper.save_video(video, args.output, fps=30)
wrapper.shutdown()
