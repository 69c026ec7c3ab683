"""Wan 2.2's two experts, through the command."""

from unittest.mock import patch

import diffusers
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import wrapper
from harness.tensors import distance, noise
from tests.cli.test_commands import after_a_call, generate, saved  # noqa: F401
from tests.parity import TOLERANCE
from tests.test_scripts import pixels
from tests.tiny import CASES
from tests.tiny.parts import picture
from wrapper.engine import runner
from wrapper.inputs.media import read_inputs
from wrapper.wan.video_to_video import WanExpertsVideoToVideoPipeline

pytestmark = pytest.mark.cards

CALL = {"height": 80, "width": 48, "num_inference_steps": 6, "max_sequence_length": 8}
EXPERTS = ("transformer", "transformer_2")


@pytest.fixture
def words(saved):
    return [*saved("wan-two-experts"), "--num_inference_steps", 6, "--prompt", "a cat"]


def assert_is(result, frames, tmp_path):
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr("wrapper.results.videos.CRF", "0")
        wrapper.save_video(frames, tmp_path / "stock.mp4", 16)
    assert np.abs(pixels(result).astype(int) - pixels(tmp_path / "stock.mp4")).mean() < 0.3


def stock_video_to_video(video, scheduler=None):
    """diffusers' own loop, with the expert changed between steps."""
    pipe = CASES["wan-two-experts"].build()
    parts = {name: part for name, part in pipe.components.items() if name != "transformer_2"}
    stock, used = diffusers.WanVideoToVideoPipeline(**parts | ({"scheduler": scheduler} if scheduler else {})), set()

    def forward(**arguments):
        used.add(name := EXPERTS[bool(arguments["timestep"][0] < 600)])
        return type(pipe.transformer).forward(getattr(pipe, name), **arguments)

    stock.transformer.forward = forward
    frames = stock(
        video=video, prompt="a cat", **CALL, strength=0.9, generator=torch.Generator().manual_seed(42)
    ).frames[0]
    assert used == set(EXPERTS)
    return frames


def test_video_to_video_uses_both(ranks, words, tmp_path):
    wrapper.save_video([picture(80, 48, seed) for seed in range(5)], clip := tmp_path / "clip.mp4", 16)
    (result,), screens = generate(ranks, 2, tmp_path, *words, "--input_video", clip, "--strength", 0.9)
    assert_is(result, stock_video_to_video(read_inputs({"video": [str(clip)]}, None, None, False)["video"]), tmp_path)
    assert "CFG 2" in screens[0] and "not split" not in screens[0]


def test_video_to_video_with_another_scheduler_and_too_little_strength():
    video, scheduler = [picture(80, 48, seed) for seed in range(5)], diffusers.FlowMatchEulerDiscreteScheduler
    parts = CASES["wan-two-experts"].build().components | {"scheduler": scheduler()}
    pipe = WanExpertsVideoToVideoPipeline(**parts, boundary_ratio=0.6)
    frames = pipe(video, "a cat", **CALL, strength=0.9, generator=torch.Generator().manual_seed(42)).frames[0]
    assert distance(torch.tensor(frames), torch.tensor(stock_video_to_video(video, scheduler()))) < TOLERANCE
    with pytest.raises(wrapper.UsageError, match="leaves none of the 6 steps"):
        pipe(video, "a cat", **CALL, strength=0.1)


def lora(path, seed):
    shapes = {"A": (2, 32), "B": (32, 2)}
    names = {f"transformer.blocks.0.ffn.net.2.lora_{part}.weight": shape for part, shape in shapes.items()}
    save_file({name: noise(*shape, seed=seed) for name, shape in names.items()}, path)
    return path


@pytest.mark.parametrize("loras", [{"a": EXPERTS}, {"a": EXPERTS[1:]}, {"a": EXPERTS[:1], "b": EXPERTS[1:]}])
def test_a_lora_reaches_both_or_the_one_that_it_is_named_for(ranks, words, loras, tmp_path):
    pipe, named = CASES["wan-two-experts"].build(), []
    for seed, (name, experts) in enumerate(loras.items()):
        file = lora(tmp_path / f"{name}.safetensors", seed)
        named.append(file if len(experts) == 2 else f"{experts[0]}:{file}")
        for expert in experts:
            pipe.load_lora_weights(file, name, load_into_transformer_2=expert == "transformer_2")
    (result,), _ = generate(ranks, 1, tmp_path, *words, "--num_frames", 5, "--lora", *named)
    frames = pipe("a cat", **CALL, num_frames=5, generator=torch.Generator().manual_seed(42)).frames[0]
    assert_is(result, frames, tmp_path)


def test_single_files_and_a_cache_reach_both(ranks, words, tmp_path):
    pipe, files = CASES["wan-two-experts"].build(), []
    for shift, name in enumerate(EXPERTS, 1):
        getattr(pipe, name).proj_out.bias.data.fill_(shift)
        save_file(getattr(pipe, name).state_dict(), file := tmp_path / f"{name}.safetensors")
        files += [f"--{name}", file]
    cache = ["--cache_method", "fbcache", "--cache_config", '{"threshold": 100}']
    ((biases, skipped),) = ranks.run_uninitialised(1, _biases_and_skips, *words, "--num_frames", 1, *files, *cache)
    assert biases == [1, 2] and skipped == (1, 2, 4, 5)  # Each computes its first step.


def _biases_and_skips(*words):
    with patch.object(runner, "cache_summary", wraps=wrapper.cache_summary) as summary:
        biases = after_a_call(lambda own: [getattr(own.pipe, name).proj_out.bias[0].item() for name in EXPERTS], *words)
    return biases, wrapper.cache_summary(*summary.call_args.args)[0].skipped_steps


def test_compiling_reaches_both(ranks, words, tmp_path):
    from tests.cli.test_commands import _compiled

    assert ranks.run_uninitialised(2, _compiled, *words, "--num_frames", 1, "--output_directory", tmp_path) == [4, 4]
