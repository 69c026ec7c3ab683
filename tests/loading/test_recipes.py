"""A recipe's name gives what its publisher's own script does, in the command, the pool and `load_pipeline`."""

import math
import os
from unittest.mock import patch

import diffusers
import numpy as np
import pytest
import torch

import wrapper
from harness.tensors import distance
from tests.cli.test_commands import generate
from tests.hub import publish
from tests.loading.test_loras import saved
from tests.parity import TOLERANCE
from tests.runtime.test_changes import _lora_weights
from tests.test_scripts import pixels
from tests.tiny import CASES

pytestmark = pytest.mark.cards
PROMPT, SIZE = "a cat " * 9, {"height": 48, "width": 32, "max_sequence_length": 64}
WAN_LORAS = "Wan2.2-T2V-A14B-4steps-lora-rank64-Seko-V1.1"


def seeded():
    return {"generator": torch.Generator().manual_seed(3)}


def test_qwen_image_lightning_with_a_lora_of_the_users(ranks, two_cards, tmp_path):
    stock, dynamic = CASES["qwen"].build(), {"use_dynamic_shifting": True}
    stock.scheduler = stock.scheduler.from_config(stock.scheduler.config, shift_terminal=0.02, **dynamic)
    stock.save_pretrained(tmp_path / "model")
    (tmp_path / "loras").mkdir()
    lightning = saved(_lora_weights("qwen", 0), tmp_path / "loras/Qwen-Image-Lightning-4steps-V2.0-bf16.safetensors")
    own = saved(_lora_weights("qwen", 1000), tmp_path / "own.safetensors")
    (
        publish(tmp_path / "model", "Qwen/Qwen-Image", "c" * 40),
        publish(tmp_path / "loras", "lightx2v/Qwen-Image-Lightning"),
    )
    shifts = {"base_shift": math.log(3), "max_shift": math.log(3), "shift_terminal": None}
    stock.scheduler = stock.scheduler.from_config(stock.scheduler.config, **shifts)
    stock.load_lora_weights(lightning, adapter_name="lightning"), stock.load_lora_weights(own, adapter_name="own")
    stock.set_adapters(["lightning", "own"], [1, 0.5])
    expected = np.asarray(stock(PROMPT, **SIZE, num_inference_steps=4, true_cfg_scale=1, **seeded()).images[0], int)

    ranks.close()  # They may know another commit of that id.
    words = ["--model", "Qwen-Image-Lightning", "--prompt", PROMPT, "--seed", 3, "--lora", own, "--lora_scale", 0.5]
    words += [f"--{name}={value}" for name, value in SIZE.items()]
    (file,), _ = generate(ranks, 2, tmp_path, *words, "--dtype", "float32", "--ulysses_degree", 2)
    pictures = [pixels(file), *ranks.run("U2", _loaded, "Qwen-Image-Lightning", lora=own, lora_scale=0.5)]
    with (
        patch.dict(os.environ, two_cards),
        wrapper.Pool("Qwen-Image-Lightning", dtype=torch.float32, ulysses_degree=2) as pool,
    ):
        pictures.append(pool(PROMPT, **SIZE, lora=own, lora_scale=0.5, seed=3).images[0])
    assert all(np.abs(np.asarray(picture) - expected).max() <= 1 for picture in pictures)


def _loaded(name, call=None, **options):
    pipe = wrapper.load_pipeline(name, dtype=torch.float32, memory_limit="auto", **options)
    return pipe(PROMPT, **SIZE, **call or {}, **seeded())[0][0]


def test_wan_lightning_steps_at_its_own_timesteps_with_a_lora_for_each_expert(ranks, tmp_path):
    (stock := CASES["wan-two-experts"].build()).register_to_config(boundary_ratio=0.875)
    stock.save_pretrained(tmp_path / "model")
    (tmp_path / "loras" / WAN_LORAS).mkdir(parents=True)
    for seed, name in enumerate(("high", "low")):
        file = saved(_lora_weights("wan", 1000 * seed), tmp_path / f"loras/{WAN_LORAS}/{name}_noise_model.safetensors")
        stock.load_lora_weights(file, adapter_name=name, load_into_transformer_2=name == "low")
    publish(tmp_path / "model", "Wan-AI/Wan2.2-T2V-A14B-Diffusers", "c" * 40)
    publish(tmp_path / "loras", "lightx2v/Wan2.2-Lightning")
    stock.scheduler = scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    own = np.array([1000, 937.5, 2500 / 3, 625]) / 1000
    scheduler.set_timesteps = lambda _, device: type(scheduler).set_timesteps(scheduler, device=device, sigmas=own)
    call = {"num_frames": 5, "output_type": "np"}
    expected = stock(PROMPT, **SIZE, **call, num_inference_steps=4, guidance_scale=1, **seeded()).frames[0]
    ranks.close()
    for frames in ranks.run("U2", _loaded, "Wan2.2-T2V-Lightning", call):
        assert distance(torch.tensor(frames), torch.tensor(expected)) < TOLERANCE
