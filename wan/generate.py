"""Wan on several GPUs: torchrun --nproc_per_node=2 wan/generate.py --prompt 'A fox in the snow'"""

import argparse

import torch
from diffusers import WanPipeline

import wrapper

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="Wan-AI/Wan2.1-T2V-1.3B-Diffusers", help="a hub id or a folder")
parser.add_argument("--prompt", required=True)
parser.add_argument("--negative-prompt", default="")
parser.add_argument("--guidance-scale", type=float, default=5.0)
parser.add_argument("--height", type=int, default=480)
parser.add_argument("--width", type=int, default=832)
parser.add_argument("--frames", type=int, default=81)
parser.add_argument("--steps", type=int, default=50)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--output", default="wan.mp4")
parser.add_argument("--ulysses-degree", type=int)
parser.add_argument("--ring-degree", type=int)
parser.add_argument("--cfg-degree", type=int, default=1)
parser.add_argument("--memory-limit", default="auto", help="what a rank may take of its card, such as 20GB")
args = parser.parse_args()

world = wrapper.initialize(ulysses_degree=args.ulysses_degree, ring_degree=args.ring_degree, cfg_degree=args.cfg_degree)
pipe = wrapper.load_pipeline(args.model, pipeline_class=WanPipeline, memory_limit=args.memory_limit)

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
    wrapper.save_video(video, args.output, fps=24 if pipe.config.expand_timesteps else 16)  # TI2V 5B, or the others
wrapper.shutdown()
