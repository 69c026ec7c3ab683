"""CogVideoX on several GPUs: torchrun --nproc_per_node=2 examples/cogvideox/generate.py --prompt 'A fox in the snow'"""

import argparse

import torch
from diffusers import CogVideoXPipeline

import wrapper
from wrapper.cogvideox.cogvideox_xfuser import parallelize_transformer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="zai-org/CogVideoX-5b", help="a hub id or a folder")
parser.add_argument("--prompt", required=True)
parser.add_argument("--negative-prompt", default="")
parser.add_argument("--guidance-scale", type=float, default=6.0)
parser.add_argument("--height", type=int, default=480)
parser.add_argument("--width", type=int, default=720)
parser.add_argument("--frames", type=int, default=49)
parser.add_argument("--steps", type=int, default=50)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--output", default="cogvideox.mp4")
parser.add_argument("--ulysses-degree", type=int)
parser.add_argument("--ring-degree", type=int)
parser.add_argument("--cfg-degree", type=int, default=1)
args = parser.parse_args()

world = wrapper.initialize(ulysses_degree=args.ulysses_degree, ring_degree=args.ring_degree, cfg_degree=args.cfg_degree)
pipe = CogVideoXPipeline.from_pretrained(args.model, torch_dtype=torch.bfloat16).to(world.device)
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
    wrapper.save_video(video, args.output, fps=8)
wrapper.shutdown()
