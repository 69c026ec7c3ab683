"""What users are told: `describe`, the log of fallbacks, and the kinds of error."""

import builtins
import re
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

import wrapper
from harness.tensors import distance
from tests.parity import TOLERANCE, build, counting_tokens, error_of, forward_arguments, result_of
from tests.tiny import CASES
from wrapper import errors, reports
from wrapper.plans.from_diffusers import plan_from_diffusers
from wrapper.sdxl.sdxl_xfuser import parallelize_unet


@pytest.mark.parametrize("layout", ["C2xU2"])
def test_a_pipeline_before_and_after_a_call(ranks, layout):
    ranks.exchange = None
    before, after, unet = ranks.run(layout, _descriptions)[0]
    for expected in (
        "FluxPipeline runs on 4 ranks: Ulysses 2 x CFG 2",
        "Exchange: chosen for each attention. The link: ",
        "Guidance: each half of the ranks takes one of the two forwards",
        "Divided: FluxTransformer2DModel, by tokens",
        "Whole on each rank: text_encoder, because",
        "Whole on each rank: vae, because wrapper.parallelize_vae has not been called",
    ):
        assert expected in before
    assert "Last call" not in before
    for expected in (
        "Divided: vae",
        "FirstBlockCache(threshold=0.08), an approximation",
        "fp8 transfers, an approximation",
        "this rank had 8 of the 15 image tokens",
        "the overlapped exchange, for attention over 16 keys",
        "text has too few tokens to divide",
    ):
        assert expected in after
    assert "into bands of rows" in unet and "half of the batch" in unet and "stale bands after 5 steps" in unet


def _descriptions():
    wrapper.initialize(cfg_degree=2, timeout=300)
    pipe = wrapper.parallelize(build("flux"))
    before = wrapper.describe(pipe)
    wrapper.enable_cache(wrapper.enable_fp8_transfers(wrapper.parallelize_vae(pipe)), wrapper.FirstBlockCache())
    result_of("flux", pipe, max_sequence_length=1)
    return before, wrapper.describe(pipe), wrapper.describe(parallelize_unet(build("sd"), "corrected_async_gn"))


def test_what_is_not_wrapped_needs_no_ranks():
    pipe = CASES["wan"].build()
    assert all("runs whole on this rank" in wrapper.describe(subject) for subject in (pipe, pipe.transformer))
    assert "not a DiffusionPipeline" in error_of(wrapper.describe, "FLUX.1-dev")


@pytest.mark.parametrize("layout", ["C2"])
def test_a_fallback_is_logged_once_and_described(ranks, layout):
    for logged, description in ranks.run(layout, _fallback):
        (message,) = logged
        assert "Guidance is not split, because the plan for LTXVideoTransformer3DModel does not say how" in message
        assert message in description and "Guidance: not split, because the plan" in description


def _fallback():
    reports._log_once.cache_clear()
    pipe = build("ltx")
    wrapper.parallelize(pipe, plan_from_diffusers(pipe.transformer))
    with patch.object(reports.logging.getLogger("wrapper"), "warning") as warning:
        result_of("ltx", pipe), result_of("ltx", pipe)
    return [item.args[0] for item in warning.call_args_list], wrapper.describe(pipe)


@pytest.mark.parametrize("layout", ["U3", "C2"])
def test_a_bare_model(ranks, layout):
    for error, work, description, restored_work in ranks.run(layout, _bare_model):
        assert error < TOLERANCE and work < 0.55 and restored_work == 1
        assert "WanTransformer3DModel runs on" in description and "of the 45 video tokens" in description


@torch.no_grad()
def _bare_model():
    pipe = build("wan")
    model, (args, kwargs) = pipe.transformer, forward_arguments("wan", pipe)

    def forward():
        with counting_tokens(pipe) as counts:
            return model(*args, **kwargs), counts[0]

    expected, stock_work = forward()
    assert wrapper.parallelize_model(model) is model and "use wrapper.parallelize" in error_of(
        wrapper.parallelize_model, pipe
    )
    (actual, work), description = forward(), wrapper.describe(model)
    wrapper.restore(model)
    return distance(actual, expected), work / stock_work, description, forward()[1] / stock_work


def test_every_error_has_the_base_class_and_a_built_in_one():
    for name in set(errors.__all__) - {"WrapperError"}:
        base, built_in = getattr(wrapper, name).__bases__
        assert base is wrapper.WrapperError and built_in in (ValueError, TypeError, RuntimeError, TimeoutError)
    source = "".join(file.read_text() for file in Path(wrapper.__file__).parent.rglob("*.py"))
    untyped = {name for name in re.findall(r"raise (\w+)\(", source) if hasattr(builtins, name)}
    assert untyped <= {"AttributeError", "NotImplementedError"}  # Python's own protocols ask for these.


def test_every_public_function_has_an_example():
    for name in wrapper.__all__:
        subject = getattr(wrapper, name)
        assert name in (*errors.__all__, "World") or ">>> " in subject.__doc__, name
