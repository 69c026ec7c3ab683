"""Qwen-Image on several GPUs: torchrun --nproc_per_node=2 qwen/generate.py --prompt 'A fox in the snow'"""

import argparse

import torch
from diffusers import QwenImagePipeline

import wrapper

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="Qwen/Qwen-Image", help="a hub id or a folder")
parser.add_argument("--prompt", required=True)
parser.add_argument("--negative-prompt", default=" ")
parser.add_argument("--true-cfg-scale", type=float, default=4.0)
parser.add_argument("--height", type=int, default=1328)
parser.add_argument("--width", type=int, default=1328)
parser.add_argument("--steps", type=int, default=50)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--output", default="qwen.png")
parser.add_argument("--ulysses-degree", type=int)
parser.add_argument("--ring-degree", type=int)
parser.add_argument("--cfg-degree", type=int, default=1)
parser.add_argument("--memory-limit", default="auto", help="what a rank may take of its card, such as 20GB")
args = parser.parse_args()

world = wrapper.initialize(ulysses_degree=args.ulysses_degree, ring_degree=args.ring_degree, cfg_degree=args.cfg_degree)
pipe = wrapper.load_pipeline(args.model, pipeline_class=QwenImagePipeline, memory_limit=args.memory_limit)

image = pipe(
    prompt=args.prompt,
    negative_prompt=args.negative_prompt,
    true_cfg_scale=args.true_cfg_scale,
    height=args.height,
    width=args.width,
    num_inference_steps=args.steps,
    generator=torch.Generator().manual_seed(args.seed),
).images[0]
if world.should_save:
    image.save(args.output)
wrapper.shutdown()
