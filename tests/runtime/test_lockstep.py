"""What scripts do under `if rank == 0`. Each call gives the stock result on every rank, or an error on every rank."""

import random
from contextlib import ExitStack, contextmanager
from functools import partial
from unittest.mock import patch

import diffusers
import pytest
import torch

import wrapper
from harness import ranks as rank_process
from harness.tensors import distance
from tests.parity import TOLERANCE, build, error_of, result_of
from tests.runtime.test_changes import _lora_weights

STEPS = {"num_inference_steps": 3}


def _pipeline(name="flux"):
    pipe = build(name)
    if name == "flux":
        pipe.scheduler = diffusers.FlowMatchEulerDiscreteScheduler(stochastic_sampling=True)
        pipe.load_lora_weights(_lora_weights("flux", 0), adapter_name="a")
    return pipe


# Changes around a call, each of which is undone afterwards.


@contextmanager
def another_lora(pipe):
    pipe.load_lora_weights(_lora_weights("flux", 1000), adapter_name="b")
    yield
    pipe.delete_adapters("b")
    pipe.set_adapters("a")


@contextmanager
def lora_strength(pipe):
    pipe.set_adapters("a", 0.3)
    yield
    pipe.set_adapters("a", 1.0)


def scheduler_config(pipe):
    return patch.dict(vars(pipe), scheduler=pipe.scheduler.from_config(pipe.scheduler.config, shift=3.0))


def scheduler_shift(pipe):
    return patch.object(pipe.scheduler, "_shift", 3.0)


def scheduler_step(pipe):
    step = pipe.scheduler.step
    return patch.object(pipe.scheduler, "step", lambda output, *args, **kwargs: step(1.1 * output, *args, **kwargs))


@contextmanager
def _scaled(weight):
    before = weight.detach().clone()
    weight.data *= 1.1
    yield
    weight.data.copy_(before)


def weights(pipe):
    return _scaled(pipe.transformer.single_transformer_blocks[-1].proj_mlp.weight)


def text_encoder(pipe):
    return _scaled(pipe.text_encoder_2.encoder.final_layer_norm.weight)


def text_length(pipe):
    encode = pipe._get_t5_prompt_embeds
    return patch.object(pipe, "_get_t5_prompt_embeds", lambda *args, **kwargs: encode(*args, **kwargs)[:, :-1])


def steering_hook(pipe):
    return pipe.transformer.x_embedder.register_forward_hook(lambda _, args, output: 2 * output)


def looking_hook(pipe):
    return pipe.transformer.x_embedder.register_forward_hook(lambda _, args, output: output)


def layers_forward(pipe):
    forward = pipe.transformer.x_embedder.forward
    return patch.object(pipe.transformer.x_embedder, "forward", lambda tokens: 2 * forward(tokens))


def attention_backend(pipe):
    return diffusers.attention_backend("_native_math")


def autocast(pipe):
    return torch.autocast(rank_process.world.device.type, torch.bfloat16)


# What a callback does after the first step.


def looks(pipe, tensors):
    pipe.preview = tensors["latents"].mean()
    tensors["latents"] = tensors["latents"].clone()


def stops(pipe, tensors):
    pipe._interrupt = True


def draws(pipe, tensors):
    torch.rand(3, device=rank_process.world.device)


def replaces_latents(pipe, tensors):
    tensors["latents"] = 1.1 * tensors["latents"]


def edits_latents(pipe, tensors):
    tensors["latents"].data[:, 0] += 1


def edits_sigmas(pipe, tensors):
    pipe.scheduler.sigmas = 0.9 * pipe.scheduler.sigmas


def sets_lora_scale(pipe, tensors):
    pipe._joint_attention_kwargs = {"scale": 0.5}


def turns_lora_down(pipe, tensors):
    pipe.set_adapters("a", 0.3)


def edits_weights(pipe, tensors):
    pipe.transformer.context_embedder.bias.data += 1


# What the error says if only one rank does it. None if all ranks then have that rank's stock result.
AROUND = {
    another_lora: "disagree on `transformer`",
    lora_strength: "scaling",
    scheduler_config: "shift",
    scheduler_shift: "the scheduler's steps",
    scheduler_step: "the last latents",
    weights: "proj_mlp.weight",
    text_encoder: "encoder_hidden_states",
    text_length: "encoder_hidden_states",
    steering_hook: "FluxTransformer2DModel at x_embedder",
    looking_hook: None,
    layers_forward: "x_embedder.forward",
    attention_backend: "attention backend",
    autocast: "autocast",
}
IN_CALLBACK = {
    looks: None,
    stops: None,
    draws: None,
    replaces_latents: "step callback changed`: rank 0 has latents",
    edits_latents: "step callback changed`: rank 0 has latents",
    edits_sigmas: "scheduler.sigmas",
    sets_lora_scale: "pipe._joint_attention_kwargs",
    turns_lora_down: "scaling",
    edits_weights: "The step callback has changed it",
}
EXPECTED = AROUND | IN_CALLBACK


def _callback(action, at_step, pipe, step, timestep, tensors):
    if step == at_step:
        action(pipe, tensors)
    return tensors


def _result_with(pipe, change, at_step=0):
    with ExitStack() as undo:
        if change in AROUND:
            undo.enter_context(change(pipe))
        bias = pipe.transformer.context_embedder.bias.data
        undo.callback(bias.copy_, bias.clone())
        if change is turns_lora_down:
            undo.callback(pipe.set_adapters, "a", 1.0)
        callback = partial(_callback, change, at_step) if change in IN_CALLBACK else None
        try:
            return result_of("flux", pipe, **STEPS, seed=None, callback_on_step_end=callback)
        except wrapper.DisagreementError as error:
            return str(error)


@rank_process.once
def _stock_with(change, at_step):
    return _result_with(_pipeline(), change, at_step)


def _play(moves):
    """A move is a change, the rank that makes it (or None for all), and a step. Each gives an error or a distance."""
    pipe, results = wrapper.parallelize(_pipeline()), []
    for change, rank, at_step in moves:
        actual = _result_with(pipe, change if rank in (None, rank_process.world.rank) else None, at_step)
        is_ignored = change is draws and rank not in (None, 0)
        if not isinstance(actual, str):
            actual = distance(actual, _stock_with(None if is_ignored else change, at_step))
        results.append(actual)
    return results


def _check(moves, each_rank):
    for results in each_rank:
        for move, result in zip(moves, results, strict=True):
            change, rank, _ = move
            if rank is None or EXPECTED.get(change) is None:
                assert isinstance(result, float) and result < (0.02 if change is autocast else TOLERANCE), (
                    move,
                    result,
                )
            else:
                assert isinstance(result, str) and EXPECTED[change] in result, (move, result)


@pytest.mark.parametrize("layout", ["U2", "C2"])
def test_each_change_on_one_rank(ranks, layout):
    moves = [*((change, int(layout == "C2"), 0) for change in EXPECTED), (None, None, 0)]
    _check(moves, ranks.run(layout, _play, moves))


@pytest.mark.parametrize("layout", ["U3", "R2", "C2"])
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.exhaustive) for seed in range(1, 8))])
def test_drawn_changes_on_all_ranks_or_on_one(ranks, layout, seed):
    chance, actors = random.Random(f"{layout}/{seed}"), range(rank_process.world_size(layout))
    changes = chance.sample(list(EXPECTED), 10)
    moves = [
        (change, chance.choice([None, None, *actors]), chance.randrange(3) * (change in IN_CALLBACK))
        for change in changes
    ]
    _check(moves, ranks.run(layout, _play, moves))


@pytest.mark.parametrize("layout", ["C2"])
def test_the_second_expert_and_the_controlnet_are_compared(ranks, layout):
    for messages in ranks.run(layout, _other_denoisers):
        assert [message.split("`")[1] for message in messages] == ["transformer_2", "controlnet"]


def _other_denoisers():
    messages = []
    for name, model in (("wan-two-experts", "transformer_2"), ("flux-controlnet-several", "controlnet")):
        pipe = wrapper.parallelize(build(name))
        list(getattr(pipe, model).parameters())[-1].data += rank_process.world.rank
        messages.append(error_of(result_of, name, pipe))
    return messages


@pytest.mark.parametrize("layout", ["U2"])
def test_a_stop_from_outside_any_callback_and_a_callback_that_draws_from_the_generator(ranks, layout):
    assert all(max(distances) < TOLERANCE for distances in ranks.run(layout, _button_and_generator))


def _button_and_generator():
    def results(pipe, is_acting):
        generator = torch.Generator().manual_seed(3)

        def draw(pipe, step, timestep, tensors):
            torch.rand(3, generator=generator)
            return tensors

        drawn = result_of("flux", pipe, **STEPS, generator=generator, callback_on_step_end=draw if is_acting else None)
        with pipe.transformer.register_forward_hook(lambda *_: setattr(pipe, "_interrupt", is_acting)):
            return drawn, result_of("flux", pipe, **STEPS)

    stock = results(_pipeline(), True)
    return list(map(distance, results(wrapper.parallelize(_pipeline()), rank_process.world.rank == 0), stock))


@pytest.mark.parametrize("layout", ["U2"])
def test_the_older_kind_of_callback_the_last_step_and_a_forward_on_one_rank(ranks, layout):
    for older, last, forward, recovered in ranks.run(layout, _other_callbacks):
        assert "step callback changed" in older and "step callback changed" in last and "different places" in forward
        assert recovered < TOLERANCE


def _other_callbacks():
    def on_first_rank(callback):
        return callback if rank_process.world.rank == 0 else None

    def predict(pipe, tensors):
        pipe.unet(tensors["latents"], 1, torch.zeros(1, 3, 16, device=pipe.device))

    pipe = wrapper.parallelize_vae(wrapper.parallelize(build("sd")))
    calls = [
        {"callback": on_first_rank(lambda step, timestep, latents: latents.mul_(2)), "callback_steps": 1},
        {"callback_on_step_end": on_first_rank(partial(_callback, replaces_latents, 1)), "output_type": "pt"},
        {"callback_on_step_end": on_first_rank(partial(_callback, predict, 0))},
    ]
    messages = [error_of(result_of, "sd", pipe, **changes) for changes in calls]
    return *messages, distance(result_of("sd", pipe), result_of("sd", build("sd")))
