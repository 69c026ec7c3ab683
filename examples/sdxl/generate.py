"""SDXL on several GPUs: torchrun --nproc_per_node=2 examples/sdxl/generate.py --prompt 'A fox in the snow'"""

import argparse

import torch
from diffusers import DiffusionPipeline

import wrapper
from wrapper.sdxl.sdxl_xfuser import parallelize_unet

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="stabilityai/stable-diffusion-xl-base-1.0", help="a hub id or a folder")
parser.add_argument("--prompt", required=True)
parser.add_argument("--negative-prompt")
parser.add_argument("--guidance-scale", type=float, default=5.0)
parser.add_argument("--height", type=int, default=1024)
parser.add_argument("--width", type=int, default=1024)
parser.add_argument("--steps", type=int, default=50)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--output", default="sdxl.png")
parser.add_argument("--mode", default="full_sync", choices=["full_sync", "corrected_async_gn"])
parser.add_argument("--warmup-steps", type=int, default=5)
parser.add_argument("--ulysses-degree", type=int)
parser.add_argument("--ring-degree", type=int)
parser.add_argument("--cfg-degree", type=int, default=1)
args = parser.parse_args()

world = wrapper.initialize(ulysses_degree=args.ulysses_degree, ring_degree=args.ring_degree, cfg_degree=args.cfg_degree)
pipe = DiffusionPipeline.from_pretrained(args.model, torch_dtype=torch.bfloat16).to(world.device)
parallelize_unet(pipe, mode=args.mode, warmup_steps=args.warmup_steps)

image = pipe(
    prompt=args.prompt,
    negative_prompt=args.negative_prompt,
    guidance_scale=args.guidance_scale,
    height=args.height,
    width=args.width,
    num_inference_steps=args.steps,
    generator=torch.Generator().manual_seed(args.seed),
).images[0]
if world.should_save:
    image.save(args.output)
wrapper.shutdown()
