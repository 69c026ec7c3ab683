"""Which card offloading uses. `cpu:1` stands for a card other than the first."""

from unittest.mock import patch

import pytest
import torch

import wrapper
from tests.parity import assert_exact, build, call, compare, error_of
from tests.tiny import CASES
from wrapper.wrapping import offload

pytestmark = pytest.mark.cards

OWN = torch.device("cpu", 1)


@pytest.mark.parametrize("layout", ["U2"])
@pytest.mark.parametrize("method", ["enable_model_cpu_offload", "enable_sequential_cpu_offload"])
@pytest.mark.parametrize("before", [True, False])
def test_offloading_uses_the_ranks_own_card(ranks, layout, method, before):
    assert ranks.run(layout, _devices, method, before) == [{OWN}] * 2


def _devices(method, before):
    pipe = CASES["qwen"].build()
    with patch.object(offload, "own_device", return_value=OWN):
        if before:
            getattr(pipe, method)(device="cpu")  # As "cuda" does, this means number 0.
            wrapper.parallelize(pipe)
        else:
            getattr(wrapper.parallelize(pipe), method)()
        pipe.maybe_free_model_hooks()  # What the end of each call does.
    hooks = [module._hf_hook for module in pipe.transformer.modules() if hasattr(module, "_hf_hook")]
    return {torch.device(hook.execution_device) for hook in hooks if hook.execution_device is not None}


@pytest.mark.parametrize("layout", ["U2"])
def test_a_pipeline_on_another_ranks_card_is_refused(ranks, layout):
    assert all("this rank's card is cpu:1" in message for message in ranks.run(layout, _on_card_0))


def _on_card_0():
    pipe = CASES["qwen"].build()
    pipe.transformer.enable_group_offload(torch.device("cpu", 0), num_blocks_per_group=1)
    with patch.object(offload, "own_device", return_value=OWN):
        return error_of(wrapper.parallelize, pipe)


@pytest.mark.parametrize("layout", ["U2"])
def test_a_controlnet_that_shares_modules_with_the_parallel_vae(ranks, layout):
    assert_exact(ranks.run(layout, _offloaded_controlnet), layout)


def _offloaded_controlnet():
    stock, pipe = (CASES["zimage-controlnet"].build() for _ in range(2))
    wrapper.parallelize_vae(wrapper.parallelize(pipe)).enable_model_cpu_offload(device="cpu")
    return [compare("zimage-controlnet", stock, pipe, output_type="pt") for _ in range(2)]


@pytest.mark.parametrize("layout", ["U2"])
def test_a_call_that_fails_takes_its_models_off_the_card(ranks, layout):
    assert ranks.run(layout, _moves_after_a_failure) == [["cpu"]] * 2


def _moves_after_a_failure():
    def fail(*_):
        move.reset_mock()
        raise ValueError("Stop.")

    pipe = wrapper.parallelize(CASES["qwen"].build())
    pipe.enable_model_cpu_offload(device="cpu")
    with patch.object(type(pipe), "to", autospec=True) as move:
        assert error_of(call, "qwen", pipe, callback_on_step_end=fail) == "Stop."
    return [item.args[1] for item in move.call_args_list]


@pytest.mark.parametrize("layout", ["U2"])
def test_a_device_map_may_name_each_ranks_own_card(ranks, layout):
    assert_exact(ranks.run(layout, _with_a_device_map), layout)


def _with_a_device_map():
    stock, pipe = build("qwen"), wrapper.parallelize(build("qwen"))
    pipe.transformer.hf_device_map = {"": torch.distributed.get_rank()}  # As bitsandbytes' loader leaves it.
    return [compare("qwen", stock, pipe)]
