"""Ranks that are asked for different things all raise, and the next sound call works."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

import wrapper
from harness import ranks as rank_process
from harness.tensors import noise
from tests.parity import assert_exact, build, call, error_of, forward_arguments, outcome
from tests.tiny.parts import picture
from tests.tiny.qwen import embeddings

_EMBEDDINGS = embeddings([7], [5])["prompt_embeds"]
DIFFERENCES = {
    "height": {"height": 64},
    "num_inference_steps": {"num_inference_steps": 3},
    "generator": {"seed": 2},
    "prompt": {"prompt": "a dog"},
    "prompt_embeds": {"prompt_embeds": _EMBEDDINGS.flip(1)},  # the same numbers in another order
    "prompt_embeds_mask": {"prompt_embeds_mask": (torch.arange(7) < 6).long()[None]},
    "image": {"image": picture(80, 48, seed=5)},
    "sigmas": {"sigmas": np.array([1.0, 0.3])},
    "attention_kwargs": {"attention_kwargs": {"scale": 0.5}},
}


@pytest.mark.parametrize("layout", ["U3", "C2"])
def test_the_argument_that_differs_is_named_on_every_rank(ranks, layout):
    for messages, recovered in ranks.run(layout, _disagree):
        assert all(f"disagree on `{name}`" in message for name, message in zip(DIFFERENCES, messages, strict=True))
        assert_exact([[recovered]], layout)


def _disagree():
    pipe, is_odd_one = build("qwen-img2img"), rank_process.world.rank == 1
    stock = call("qwen-img2img", pipe)
    wrapper.parallelize(pipe)
    messages = [
        error_of(call, "qwen-img2img", pipe, **(change if is_odd_one else {})) for change in DIFFERENCES.values()
    ]
    # Rounding, and a callback on one rank only, are no disagreement.
    harmless = {"prompt_embeds": _EMBEDDINGS * (1 + 1e-7), "callback_on_step_end": lambda *arguments: arguments[3]}
    return messages, outcome(call("qwen-img2img", pipe, **(harmless if is_odd_one else {})), stock)


@pytest.mark.parametrize("layout", ["U2"])
def test_a_direct_call_with_different_noise_is_refused(ranks, layout):
    assert all("disagree on `hidden_states`" in message for message in ranks.run(layout, _different_noise))


def _different_noise():
    pipe = build("flux")
    _, kwargs = forward_arguments("flux", pipe)
    kwargs["hidden_states"] = noise(1, 15, 16, seed=rank_process.world.rank).to(rank_process.world.device)
    return error_of(wrapper.parallelize(pipe).transformer, **kwargs)


@pytest.mark.parametrize("layout", ["U2"])
def test_objects_of_the_users_own_are_compared_by_what_they_hold(ranks, layout):
    for messages, recovered in ranks.run(layout, _own_objects):
        assert all("disagree on `attention_kwargs`" in message for message in messages), messages
        assert_exact([[recovered]], layout)


def _own_objects():
    def regions(mask=0, words=0):
        holder = SimpleNamespace(mask=noise(3, seed=mask), words={"cat", words}, device=rank_process.world.device)
        holder.itself = holder
        return {"attention_kwargs": {"regions": holder}}

    pipe, rank = wrapper.parallelize(build("wan")), rank_process.world.rank
    messages = [error_of(call, "wan", pipe, **regions(**{name: rank})) for name in ("mask", "words")]
    return messages, outcome(call("wan", pipe, **regions()), call("wan", build("wan")))


@pytest.mark.parametrize("layout", ["U2"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_edit_of_any_one_row_is_found_and_rounding_is_not(ranks, layout, dtype):
    for messages in ranks.run(layout, _one_row, dtype):
        assert all("ffn.net.2.weight" in message for message in messages), messages


@torch.no_grad()
def _one_row(dtype):
    pipe, messages = wrapper.parallelize(build("wan").to(dtype)), []
    weight, is_odd_one = pipe.transformer.blocks[0].ffn.net[2].weight, rank_process.world.rank == 1
    weight.view(-1)[::50] *= 1 + is_odd_one * torch.finfo(dtype).eps / 2
    call("wan", pipe)
    for row in weight:
        row *= 1 + is_odd_one
        messages.append(error_of(call, "wan", pipe))
        row /= 1 + is_odd_one
    return messages
