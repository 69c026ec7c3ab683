"""What is changed after a first call, whose findings about the model are remembered."""

from contextlib import ExitStack
from unittest.mock import patch

import pytest
import torch
from diffusers.models.transformers import transformer_flux

import wrapper
from harness import ranks as rank_process
from harness.tensors import distance, noise
from tests.parity import TOLERANCE, build, error_of, result_of
from tests.tiny.parts import WIDTH
from wrapper.devices.current import platform


def _block(pipe):
    return pipe.transformer.transformer_blocks[0]


def _centred(function):
    def centred(*args, **kwargs):
        output = function(*args, **kwargs)
        return output - output.mean(1, keepdim=True)

    return centred


class CentredLinear(torch.nn.Linear):
    forward = _centred(torch.nn.Linear.forward)


ON_ONE_RANK = {
    "eps": lambda pipe: patch.object(_block(pipe).norm2, "eps", 0.1),
    "processor": lambda pipe: patch.object(_block(pipe).attn.processor, "_attention_backend", "_native_math"),
    "attn.to_q.weight": lambda pipe: patch.dict(
        _block(pipe).attn.to_q._parameters, weight=torch.nn.Parameter(2 * _block(pipe).attn.to_q.weight)
    ),
    "ff.net.1": lambda pipe: patch.dict(_block(pipe).ff.net._modules, {"1": torch.nn.Tanh()}),
}


@pytest.mark.parametrize("layout", ["U2"])
def test_a_change_on_one_rank_is_refused(ranks, layout):
    for errors in ranks.run(layout, _changed_on_one_rank):
        assert all("The ranks disagree" in error and name in error for name, error in errors.items()), errors


def _changed_on_one_rank():
    pipe, errors = wrapper.parallelize(build("flux")), {}
    for name, change in ON_ONE_RANK.items():
        result_of("flux", pipe)
        with change(pipe) if rank_process.world.rank else ExitStack():
            errors[name] = error_of(result_of, "flux", pipe)
    return errors


def _reclassed(layer):
    stack = ExitStack()
    stack.callback(setattr, layer, "__class__", type(layer))
    layer.__class__ = CentredLinear
    return stack


def _patched(owner, name):
    return patch.object(owner, name, _centred(getattr(owner, name)))


MIXING_TOKENS = {
    "a hook": lambda pipe: _block(pipe).ff.register_forward_hook(_centred(lambda module, args, output: output)),
    "a layer's class": lambda pipe: _reclassed(_block(pipe).ff.net[2]),
    "a class's forward": lambda pipe: _patched(type(_block(pipe).ff), "forward"),
    "another method": lambda pipe: _patched(type(_block(pipe).ff.net[0]), "gelu"),
    "a function of diffusers'": lambda pipe: _patched(transformer_flux, "apply_rotary_emb"),
}


@pytest.mark.parametrize("layout", ["U2"])
def test_code_that_mixes_tokens_is_found(ranks, layout):
    for results in ranks.run(layout, _mixing_later):
        assert all(error < TOLERANCE < effect for error, effect in results.values()), results


def _mixing_later():
    stock, pipe, results = build("flux"), wrapper.parallelize(build("flux")), {}
    for name, change in MIXING_TOKENS.items():
        before = result_of("flux", pipe)
        with change(stock):
            expected = result_of("flux", stock)
        with change(pipe):
            results[name] = distance(result_of("flux", pipe), expected), distance(before, expected)
    return results


@pytest.mark.parametrize("layout", ["U2"])
def test_ranks_that_round_alike_may_not_differ_by_rounding(ranks, layout):
    for error, with_other_kernels in ranks.run(layout, _half_a_percent):
        assert "disagree on `prompt_embeds`" in error and with_other_kernels


def _half_a_percent():
    pipe, rank = wrapper.parallelize(build("wan").to(torch.bfloat16)), rank_process.world.rank
    embeddings = (noise(1, 7, WIDTH) * (1 + rank / 200)).bfloat16()
    text = {"prompt": None, "negative_prompt": None, "prompt_embeds": embeddings, "guidance_scale": 1.0}
    error = error_of(result_of, "wan", pipe, **text)
    with patch.object(type(platform()), "rounding", return_value=f"card {rank}"):
        return error, bool(result_of("wan", pipe, **text).isfinite().all())
