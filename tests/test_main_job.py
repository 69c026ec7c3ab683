"""The README's first command and its script, in processes of their own, on two cards."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch

from harness import card, forks
from tests.cli.test_doctor import PROGRAM
from tests.hub import publish
from tests.test_scripts import pixels
from tests.tiny import CASES

ROOT = Path(__file__).parents[1]
README = (ROOT / "README.md").read_text()


def run(*words, variables, folder):
    done = subprocess.run(words, env=os.environ | variables, cwd=folder, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stdout + done.stderr
    return done.stdout + done.stderr


def qwen_image():
    """Its 210 MB are nearly all in the text encoder, which keeps 50 steps of 4,096 tokens short."""
    torch.manual_seed(0)
    pipe, width = CASES["qwen"].build(heads=1), 512
    config = pipe.text_encoder.config.to_dict()
    config["text_config"] |= {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": 25}
    config["text_config"] |= {"num_attention_heads": 64, "num_key_value_heads": 64, "layer_types": None}
    config["text_config"]["initializer_range"] = 0.02
    encoder = type(pipe.text_encoder)(type(pipe.text_encoder.config).from_dict(config))
    transformer = type(pipe.transformer).from_config(pipe.transformer.config, joint_attention_dim=width)
    vae = type(pipe.vae).from_config(pipe.vae.config, dim_mult=[1, 1, 1, 2])  # A card's kernels take heads of 8.
    models = {"text_encoder": encoder.eval(), "transformer": transformer.eval(), "vae": vae.eval()}
    return type(pipe)(**pipe.components | models).to(torch.bfloat16)


@pytest.mark.simulated
def test_the_first_command_on_two_cards_that_are_too_small(tmp_path):
    qwen_image().save_pretrained(tmp_path / "model")
    publish(tmp_path / "model", "Qwen/Qwen-Image", "b" * 40)
    words = shlex.split(re.findall(r"^dit-wrapper (.*)", README, re.MULTILINE)[0])
    assert words[::2] == ["--model", "--prompt"]
    screen = run(PROGRAM, *words, variables=card.environment(size=170 * 10**6), folder=tmp_path)
    assert "on 2 x Simulated card" in screen and "Layout: CFG 2" in screen and "wait on the host" in screen
    stock = diffusers.QwenImagePipeline.from_pretrained(tmp_path / "model", torch_dtype=torch.bfloat16)
    expected = stock(words[3], negative_prompt=" ", generator=torch.Generator().manual_seed(42)).images[0]
    assert np.abs(pixels(*tmp_path.glob("0*.png")).astype(int) - np.asarray(expected)).mean() < 1


def test_the_script_under_torchrun_gives_the_stock_picture_and_ends_cleanly(two_cards, tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    script = re.findall(r"```python\n(.*?)```", README, re.DOTALL)[0]
    script = script.replace("image = ", "import torch; torch.manual_seed(0); image = ")
    stock = script.replace("wrapper.parallelize(pipe)", "")
    saving = 'image.save(f"{}{{world.rank}}.png")\n'
    (tmp_path / "script.py").write_text(script + saving.format("divided") + stock + saving.format("stock"))
    torchrun = sys.executable, ROOT / "harness/torchrun.py", "--nproc_per_node=2"
    screen = run(*torchrun, "script.py", variables=two_cards | forks.COLD, folder=tmp_path)
    assert "atexit" not in screen
    for rank in range(2):
        assert np.abs(pixels(tmp_path / f"divided{rank}.png").astype(int) - pixels(tmp_path / "stock0.png")).max() <= 1
