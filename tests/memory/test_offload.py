"""diffusers' own offloading, on each rank's card."""

import pytest
import torch

import wrapper
from harness import ranks as rank_process
from tests.parity import assert_exact, build, call, compare, error_of
from tests.tiny import CASES

pytestmark = pytest.mark.cards


@pytest.mark.parametrize("layout", ["U2"])
@pytest.mark.parametrize("method", ["enable_model_cpu_offload", "enable_sequential_cpu_offload"])
@pytest.mark.parametrize("before", [True, False])
def test_offloading_uses_the_ranks_own_card(ranks, layout, method, before):
    assert ranks.run(layout, _devices, method, before) == [{torch.device("cuda", rank)} for rank in range(2)]


def _devices(method, before):
    pipe = CASES["qwen"].build()
    if before:
        getattr(pipe, method)()
        wrapper.parallelize(pipe)
    else:
        getattr(wrapper.parallelize(pipe), method)()
    pipe.maybe_free_model_hooks()  # What the end of each call does.
    hooks = [module._hf_hook for module in pipe.transformer.modules() if hasattr(module, "_hf_hook")]
    return {torch.device(hook.execution_device) for hook in hooks if hook.execution_device is not None}


@pytest.mark.parametrize("layout", ["U2"])
def test_a_pipeline_on_another_ranks_card_is_refused(ranks, layout):
    for rank, message in enumerate(ranks.run(layout, _on_the_other_card)):
        assert f"this rank's card is cuda:{rank}" in message


def _on_the_other_card():
    pipe = CASES["qwen"].build()
    pipe.transformer.enable_group_offload(torch.device("cuda", 1 - rank_process.world.rank), num_blocks_per_group=1)
    return error_of(wrapper.parallelize, pipe)


@pytest.mark.parametrize("layout", ["U2"])
def test_a_controlnet_that_shares_modules_with_the_parallel_vae(cpu_ranks, layout):
    """On a card, the stock pipeline cannot offload such a pair either."""
    assert_exact(cpu_ranks.run(layout, _offloaded_controlnet), layout)


def _offloaded_controlnet():
    stock, pipe = build("zimage-controlnet"), CASES["zimage-controlnet"].build()
    wrapper.parallelize_vae(wrapper.parallelize(pipe)).enable_model_cpu_offload(device="cpu")
    return [compare("zimage-controlnet", stock, pipe, output_type="pt") for _ in range(2)]


@pytest.mark.parametrize("layout", ["U2"])
def test_a_call_that_fails_takes_its_models_off_the_card(ranks, layout):
    assert ranks.run(layout, _devices_around_a_failure) == [["cuda", "cpu"]] * 2


def _devices_around_a_failure():
    def fail(*_):
        seen.append(pipe.transformer.device.type)
        raise ValueError("Stop.")

    pipe, seen = wrapper.parallelize(CASES["qwen"].build()), []
    pipe.enable_model_cpu_offload()
    assert error_of(call, "qwen", pipe, callback_on_step_end=fail) == "Stop."
    return [*seen, pipe.transformer.device.type]


@pytest.mark.parametrize("layout", ["U2"])
def test_a_device_map_may_name_each_ranks_own_card(ranks, layout):
    assert_exact(ranks.run(layout, _with_a_device_map), layout)


def _with_a_device_map():
    stock, pipe = build("qwen"), wrapper.parallelize(build("qwen"))
    pipe.transformer.hf_device_map = {"": torch.distributed.get_rank()}  # As bitsandbytes' loader leaves it.
    return [compare("qwen", stock, pipe)]
