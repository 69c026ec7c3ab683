"""Previews: they read the latents as the pipeline would, come near the result, and change nothing."""

import functools
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import diffusers
import numpy as np
import pytest
import torch
from torch.nn import functional

from harness.tensors import distance, noise
from tests.cli.test_commands import after_a_call, saved  # noqa: F401
from tests.memory.placed import kind_of, lowered, only_weights_count
from tests.tiny import CASES
from wrapper.distributed.mesh import ALONE
from wrapper.engine import latents, previews
from wrapper.engine.calls import call_for
from wrapper.engine.on_ranks import Text, job_for
from wrapper.engine.request import Settings
from wrapper.engine.runner import Listeners
from wrapper.plans.geometry import Geometry
from wrapper.runtime.adapter import denoisers_of, models_of
from wrapper.runtime.watching import Step

SHAPES = Path(__file__).parents[2] / "examples/shapes"
ONE_OF_EACH_WAY = "flux flux2 qwen qwen-edit qwen21 wan wan-vace zimage cogvideox mochi sdxl ltx2 cosmos3"


class _Decoding(Exception):
    pass


@pytest.mark.parametrize("name", ONE_OF_EACH_WAY.split())
def test_the_last_latents_are_read_as_the_pipeline_reads_them(name):
    pipe, seen = CASES[name].build(), []
    vae, stock = pipe.vae, type(pipe.scheduler).step
    geometry = Geometry(denoisers_of(pipe)[0], vae)
    mean, spread = noise(geometry.latent_channels), 1.5 + noise(geometry.latent_channels, seed=1).abs()
    if hasattr(vae, "bn"):
        vae.bn.running_mean, vae.bn.running_var = mean.repeat_interleave(4), spread.repeat_interleave(4)
    elif "latents_mean" in dict(vae.named_buffers()):
        vae.latents_mean, vae.latents_std = mean, spread
    elif vae.config.get("latents_mean") and name != "cosmos3":  # That one copies them as it is built.
        vae.register_to_config(latents_mean=mean.tolist(), latents_std=spread.tolist())
    elif name == "sdxl":
        vae.register_to_config(shift_factor=None)  # The real one has none, and the pipeline would not use it.

    @functools.wraps(stock)
    def step(*args, **kwargs):
        output = stock(*args, **kwargs)
        seen[:] = output[:1] if args[0] is pipe.scheduler else seen  # Sound has a scheduler of its own.
        return output

    arguments = CASES[name].call_arguments(pipe, output_type="pt")
    arguments |= {"height": None, "width": None} if name == "qwen-edit" else {}  # Its picture gives the shape.
    with (
        patch.object(type(pipe.scheduler), "step", step),
        patch.object(vae, "decode", side_effect=_Decoding) as decode,
        suppress(_Decoding),
    ):
        pipe(**arguments)
    expected = decode.call_args.args[0]
    shapes = previews._shapes(type(pipe).__name__, arguments, geometry)
    maps = latents.as_maps(seen[0], geometry, arguments.get("num_frames", 1), shapes)
    expected = expected.transpose(1, 2) if expected.ndim == 5 else expected[:, None]
    factor, offset = latents.scaling_of(vae, geometry.latent_channels)
    assert maps.shape == expected.shape and distance(maps * factor + offset, expected) < 1e-3
    assert latents.fit_colours(geometry, torch.device("cpu")).shape == (geometry.latent_channels + 1, 3)


@pytest.mark.parametrize(
    "scheduler",
    [
        diffusers.FlowMatchEulerDiscreteScheduler(shift=3),
        diffusers.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True),
        diffusers.DPMSolverMultistepScheduler(),
        diffusers.DDIMScheduler(clip_sample=False),
        diffusers.PNDMScheduler(skip_prk_steps=True),
    ],
    ids=lambda scheduler: type(scheduler).__name__,
)
def test_the_estimate_is_the_clean_latents_of_a_model_that_makes_no_error(scheduler):
    clean, drawn = noise(1, 4, 8, 8), noise(1, 4, 8, 8, seed=1)
    scheduler.set_timesteps(10)
    is_flow = "Flow" in type(scheduler).__name__ or scheduler.config.get("use_flow_sigmas")
    add = getattr(
        scheduler, "add_noise", lambda sample, drawn, timestep: scheduler.scale_noise(sample, timestep, drawn)
    )
    sample, prediction = add(clean, drawn, scheduler.timesteps[:1]), drawn - clean if is_flow else drawn
    for done, timestep in enumerate(scheduler.timesteps[:4], 1):
        sample = (output := scheduler.step(prediction, timestep, sample, return_dict=False))[0]
        step = Step(done, len(scheduler.timesteps), ALONE, scheduler, prediction, output)
    assert distance(latents.finished_latents(step), clean) < 1e-3 < distance(sample, clean)


def _with_and_without(runner, settings, prompt="a cat"):
    """The previews, and of each call its pixels, the random state that it leaves, and how often each model has run."""
    shown, calls, runs = [], [], []
    job = functools.partial(job_for, call_for(runner.spec(), settings), [Text(prompt, None, 1)])
    runner.run(job(previews=1), Listeners())  # The colours are fitted, and the prompt is encoded.
    for count in (0, 3):
        with patch.object(torch.nn.Module, "__call__", lambda *a, **k: runs.append(1) or a[0]._call_impl(*a[1:], **k)):
            (result,) = runner.results_of(job(previews=count), Listeners(on_preview=shown.append))
        calls.append((result.pixels.tobytes(), torch.get_rng_state().tolist(), result.skipped_steps, len(runs)))
        runs.clear()
    return shown, calls, result.pixels


def test_previews_of_a_trained_model_come_nearer_to_its_picture(ranks):
    settings = Settings(height=64, width=64, max_sequence_length=6, num_inference_steps=20)
    look = functools.partial(_with_and_without, settings=settings, prompt="a red circle on white")
    words = ["--model", SHAPES, "--prompt", "a", "--dtype", "float32", "--height", 16, "--width", 16]
    ((shown, _, picture),) = ranks.run_uninitialised(1, after_a_call, look, *words, "--num_inference_steps", 1)
    # This toy's VAE is far from linear, so its hues are lost.
    likeness = [np.corrcoef(np.ravel(preview.picture()), picture.ravel())[0, 1] for preview in shown]
    assert len(likeness) == 3 and 0.7 < likeness[0] < likeness[2], likeness


def test_the_colours_of_a_linear_vae_are_found():
    mixing, vae = 0.1 * noise(4, 3), CASES["flux"].build().vae

    def encode(pixels):
        return [(functional.avg_pool2d(pixels, 8).movedim(1, -1) @ mixing.pinverse()).movedim(-1, 1)]

    def decode(maps, return_dict):
        return [functional.interpolate((maps.movedim(1, -1) @ mixing).movedim(-1, 1), scale_factor=8)]

    with patch.multiple(vae, encode=encode, decode=decode):
        found = latents.fit_colours(Geometry(None, vae), torch.device("cpu"))
    assert distance(found, torch.cat([mixing / 1.5, 0.1 * mixing.sum(0, keepdim=True)])) < 1e-3  # with its scaling


@pytest.mark.cards
@pytest.mark.parametrize(
    ("name", "how", "cache"),
    [
        ("flux", "streamed", "taylorseer"),
        ("wan-two-experts", "in turn", None),
        ("qwen", "--enable_model_cpu_offload", None),
        ("zimage", "--shard_dit", None),
    ],
)
def test_they_run_no_model_and_change_nothing_wherever_the_weights_are(ranks, saved, folders, name, how, cache):
    words = [*saved(name), "--model", folders(name), "--prompt", "a", "--ulysses_degree", 2, "--use_parallel_vae"]
    frames = {"num_frames": 9} if name.startswith("wan") else {}
    settings = Settings(height=80, width=48, num_inference_steps=8, max_sequence_length=8, cache_method=cache, **frames)
    look = functools.partial(_in_a_placement, how, settings)
    shown, (plain, previewed), _ = ranks.run_uninitialised(2, after_a_call, look, *words, *[how] * (how[0] == "-"))[0]
    assert plain == previewed and (plain[2][0] > 0) == bool(cache)
    assert [preview.pixels.shape for preview in shown] == [(1, 3 if frames else 1, 10, 6, 3)] * 3


@only_weights_count()
def _in_a_placement(how, settings, runner):
    if not how.startswith("-"):
        lowered(runner.pipe, how)
    found = _with_and_without(runner, settings)
    assert how.startswith("-") or kind_of(runner.pipe) == how
    assert how != "--enable_model_cpu_offload" or {model.device.type for model in models_of(runner.pipe).values()} == {
        "cpu"
    }
    return found


@pytest.mark.parametrize("part", ["fit_colours", "as_maps"])
def test_latents_that_cannot_be_read_cost_only_the_previews(ranks, saved, part):
    look = functools.partial(_failing, part)
    ((shown, (plain, previewed), _),) = ranks.run_uninitialised(1, after_a_call, look, *saved("flux"), "--prompt", "a")
    assert shown == [] and plain == previewed


def _failing(part, runner):
    with patch.object(previews, part, side_effect=TypeError):
        return _with_and_without(runner, Settings(height=32, width=32, num_inference_steps=2, max_sequence_length=8))
