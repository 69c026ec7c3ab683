"""An approximate backend, through the command. A kernel that rounds coarsely stands in for Sage's."""

import re
from unittest.mock import patch

import numpy as np
import pytest
import torch
from diffusers.models import attention_dispatch

from tests.cli.test_commands import _reset_backend, command, saved  # noqa: F401
from tests.test_scripts import pixels
from tests.tiny import CASES
from wrapper.results.result import read_record


def _rough(query, key, value, attn_mask=None, scale=None, **_):
    rounded = (4 * tensor.sign().transpose(1, 2) for tensor in (query, key, value))
    return torch.nn.functional.scaled_dot_product_attention(*rounded, scale=scale).transpose(1, 2)


def _with_sage(function, *args):
    backends = attention_dispatch._AttentionBackendRegistry._backends
    with (
        patch.dict(backends, {attention_dispatch.AttentionBackendName.SAGE: _rough}),
        patch.object(attention_dispatch, "_CAN_USE_SAGE_ATTN", True),
    ):
        try:
            return function(*args)
        finally:
            _reset_backend()


def _by_hand(exact_steps):
    def after_step(pipe, step, timestep, tensors):
        pipe.transformer.set_attention_backend("sage" if step + 1 >= exact_steps else "native")
        return tensors

    after_step(pipe := CASES["flux"].build(), -1, None, None)
    call = {"height": 80, "width": 48, "num_inference_steps": 3, "max_sequence_length": 8}
    return np.asarray(
        pipe("a", **call, generator=torch.Generator().manual_seed(42), callback_on_step_end=after_step)[0][0]
    )


def test_the_first_steps_stay_exact_and_the_record_says_so(ranks, saved, tmp_path):
    words = [*saved("flux"), "--prompt", "a", "--attention_backend", "sage", "--exact_attention_steps", 2, 0, 3]
    results = ranks.run_uninitialised(
        2, _with_sage, command, *words, "--ulysses_degree", 2, "--output_directory", tmp_path
    )
    assert results[0][0] == 0, results[0][1]
    expected = {steps: _with_sage(_by_hand, steps).astype(int) for steps in (2, 0, 3)}
    for path, steps in zip(sorted(tmp_path.glob("0*")), expected, strict=True):
        errors = {own: np.abs(pixels(path) - picture).mean() for own, picture in expected.items()}
        assert errors.pop(steps) < 0.01 < 0.05 < min(errors.values())
        assert (
            read_record(path)["flags"].items() >= {"attention_backend": "sage", "exact_attention_steps": steps}.items()
        )


def test_verify_checks_the_division_with_exact_attention_and_gives_the_backends_cost(ranks, saved, tmp_path):
    words = ["verify", *saved("flux"), "--prompt", "a", "--attention_backend", "sage", "--output_directory", tmp_path]
    (status, screen), _ = ranks.run_uninitialised(2, _with_sage, command, *words)
    exact, rough = (_with_sage(_by_hand, steps) / 255 for steps in (3, 0))
    psnr = float(re.search(r"With sage: PSNR (\S+) dB, speed-up \d", screen)[1])
    assert status == 0 and psnr == pytest.approx(-10 * np.log10(np.mean((exact - rough) ** 2)), abs=1)
    assert np.abs(pixels(tmp_path / "verify-attention.png") / 255 - np.concatenate([exact, rough], 1)).mean() < 1e-4


def test_a_backend_that_a_model_cannot_take_is_named(ranks, saved, tmp_path):
    words = [*saved("sd"), "--prompt", "a", "--attention_backend", "sage", "--output_directory", tmp_path]
    ((_, screen),) = ranks.run_uninitialised(1, _with_sage, command, *words)
    assert "--attention_backend has no effect on this model" in screen
