"""Trains the tiny FLUX pipeline in examples/shapes, on generated pictures such as "a red circle on white".

    python -m examples.train_shapes [FOLDER]

Every part is the real class, and all start from random weights. The run is seeded, and uses one thread.
"""

import itertools
import math
import random
import sys
from pathlib import Path

import diffusers
import numpy as np
import torch
import transformers
from PIL import Image, ImageDraw
from tokenizers import Tokenizer, models, pre_tokenizers, processors

FOLDER = Path(__file__).with_name("shapes")
SIZE = 64  # pixels, which makes 8 x 8 tokens
TEXT_TOKENS = 6
COLOURS = {"red": "#e02020", "green": "#20b040", "blue": "#2860f0", "yellow": "#f0d020", "pink": "#f060d0"}
GROUNDS = {"white": "#f4f4f4", "black": "#101010"}
SHAPES = ("circle", "square", "triangle", "cross")
PROMPTS = [f"a {colour} {shape} on {ground}" for shape, colour, ground in itertools.product(SHAPES, COLOURS, GROUNDS)]


def draw(prompt):
    """(3, SIZE, SIZE) in -1..1, with the shape at a random place and size."""
    _, colour, shape, _, ground = prompt.split()
    side = 4 * SIZE  # Drawn large and scaled down, for smooth edges.
    radius = random.uniform(0.24, 0.36) * side
    x, y = (random.uniform(radius + 8, side - radius - 8) for _ in range(2))
    picture = Image.new("RGB", (side, side), GROUNDS[ground])
    pen, fill = ImageDraw.Draw(picture), COLOURS[colour]
    if shape == "circle":
        pen.circle((x, y), radius, fill)
    elif shape == "triangle":
        pen.polygon([(x, y - radius), (x + radius, y + radius), (x - radius, y + radius)], fill)
    else:
        for across, down in [(0.85, 0.85)] if shape == "square" else [(1, 0.35), (0.35, 1)]:
            pen.rectangle((x - across * radius, y - down * radius, x + across * radius, y + down * radius), fill)
    return torch.from_numpy(np.array(picture.reduce(4))).permute(2, 0, 1) / 127.5 - 1


def untrained_pipeline():
    words = ["<pad>", "<unk>", "</s>", "a", "on", *COLOURS, *SHAPES, *GROUNDS]
    splitter = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<unk>"))
    splitter.pre_tokenizer = pre_tokenizers.Whitespace()
    splitter.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 2)])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=splitter, pad_token="<pad>", unk_token="<unk>", eos_token="</s>", model_max_length=TEXT_TOKENS
    )
    clip = transformers.CLIPTextConfig(
        vocab_size=len(words), hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=4,
        max_position_embeddings=TEXT_TOKENS, pad_token_id=0, bos_token_id=1, eos_token_id=2,
    )  # fmt: skip
    t5 = transformers.T5Config(vocab_size=len(words), d_model=32, d_kv=8, d_ff=32, num_layers=1, num_heads=4)
    vae = diffusers.AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 3, up_block_types=("UpDecoderBlock2D",) * 3, latent_channels=4,
        block_out_channels=(12, 16, 24), layers_per_block=1, norm_num_groups=1, mid_block_add_attention=False,
    )  # fmt: skip
    transformer = diffusers.FluxTransformer2DModel(
        in_channels=16, num_layers=2, num_single_layers=6, attention_head_dim=24, num_attention_heads=4,
        joint_attention_dim=32, pooled_projection_dim=32, axes_dims_rope=(0, 12, 12),
    )  # fmt: skip
    encoders = transformers.CLIPTextModel(clip).eval(), transformers.T5EncoderModel(t5).eval()
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0)
    return diffusers.FluxPipeline(scheduler, vae, encoders[0], tokenizer, encoders[1], tokenizer, transformer)


def optimise(modules, loss_of_a_batch, steps, rate):
    weights = [weight for module in modules for weight in module.parameters()]
    optimiser = torch.optim.AdamW(weights, rate, betas=(0.9, 0.98), weight_decay=0, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimiser, lambda step: min((step + 1) / 50, (1 + math.cos(math.pi * step / steps)) / 2)
    )
    for step in range(steps):
        loss = loss_of_a_batch()
        optimiser.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimiser.step()
        schedule.step()
        if step % 100 == 0:
            print(f"{type(modules[0]).__name__} step {step}: loss {loss.item():.4f}", flush=True)


def train_vae(vae, steps=2000):
    def loss():
        pictures = torch.stack([draw(prompt) for prompt in random.choices(PROMPTS, k=6)])
        posterior = vae.encode(pictures).latent_dist
        return (vae.decode(posterior.sample()).sample - pictures).square().mean() + 1e-6 * posterior.kl().mean()

    optimise([vae], loss, steps, 3e-3)


def train_transformer(pipe, steps=3600, batch=24):
    prompts, side = PROMPTS * 200, SIZE // pipe.vae_scale_factor
    with torch.no_grad():
        batches = (torch.stack([draw(prompt) for prompt in PROMPTS]) for _ in range(len(prompts) // len(PROMPTS)))
        latents = torch.cat([pipe.vae.encode(pictures).latent_dist.mode() for pictures in batches])
    pipe.vae.register_to_config(shift_factor=latents.mean().item(), scaling_factor=1 / latents.std().item())
    tokens = pipe._pack_latents((latents - latents.mean()) / latents.std(), len(latents), 4, side, side)
    places = pipe._prepare_latent_image_ids(1, side // 2, side // 2, "cpu", torch.float32)

    def loss():
        chosen = random.sample(range(len(prompts)), batch)
        text, pooled, text_places = pipe.encode_prompt([prompts[i] for i in chosen], max_sequence_length=TEXT_TOKENS)
        clean, noise = tokens[chosen], torch.randn(batch, *tokens.shape[1:])
        time = (1.2 * torch.randn(batch) + 1).sigmoid()  # Mostly noisy, which is where the shape is decided.
        noisy = torch.lerp(clean, noise, time[:, None, None])
        velocity = pipe.transformer(noisy, text, pooled, time, places, text_places).sample
        return (velocity - (noise - clean)).square().mean()

    optimise([pipe.transformer, pipe.text_encoder, pipe.text_encoder_2], loss, steps, 2e-3)


def main(folder=FOLDER):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    random.seed(0)
    pipe = untrained_pipeline()
    train_vae(pipe.vae)
    train_transformer(pipe)
    pipe.save_pretrained(folder)


if __name__ == "__main__":
    main(*sys.argv[1:])
