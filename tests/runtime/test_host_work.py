"""What the host does in a forward. A fast card waits for all of it."""

from collections import Counter
from unittest.mock import patch

import pytest
import torch
from diffusers.models.transformers.transformer_flux import FluxAttnProcessor

import wrapper
from harness.traffic import TRANSFER, Traffic
from tests.attention.test_traffic import BLOCKS
from tests.parity import build, result_of
from tests.tiny.qwen import embeddings
from wrapper.attention import schedule
from wrapper.distributed.mesh import Mesh
from wrapper.runtime import binding

HOST_READS = {"_local_scalar_dense", "item", "nonzero", "is_nonzero", "equal", "masked_select", "tolist", "numpy"}


def watch(module):
    """A list that gets the Traffic of each call of `module`."""
    calls = []

    @wrapper.tokenwise
    def start(*_):
        calls.append(Traffic().__enter__())

    module.register_forward_pre_hook(start)
    module.register_forward_hook(wrapper.tokenwise(lambda *_: calls[-1].__exit__(None, None, None)))
    return calls


# One copy packs what is sent, each transfer needs a buffer, and the output is laid out twice: to travel, and for use.
# Ring 2 x Ulysses 2 sends queries apart, and keys and values to both rows.
ADDED = {
    "U2": {"cat": 1, "new_empty": 2, TRANSFER: 2, "clone": 2},
    "U2xR2": {"cat": 1, "new_empty": 3, TRANSFER: 3, "clone": 4},
}


@pytest.mark.parametrize("layout", ADDED)
@pytest.mark.parametrize("name", BLOCKS)
def test_the_operators_that_a_packed_block_gains(ranks, layout, name):
    ranks.exchange = "packed"
    for added, views in ranks.run(layout, _added_operators, name):
        assert added[TRANSFER] == ADDED[layout][TRANSFER] and added <= Counter(ADDED[layout]), added
        assert views <= 24


def _added_operators(name):
    pipe = build(name)
    calls = watch(getattr(pipe.transformer, BLOCKS[name])[-1])
    changes = {"grid": (4, 4), **(embeddings([8], [8]) if name == "qwen" else {"max_sequence_length": 8})}
    result_of(name, pipe, **changes)
    stock = calls[-1]
    result_of(name, wrapper.parallelize(pipe), **changes)
    added = Counter(calls[-1].computing) - Counter(stock.computing)
    del added["_unsafe_view"]
    return added, len(calls[-1].operators) - len(stock.operators) - added.total()


@pytest.mark.parametrize("layout", ["U3", "C2xR2"])
@pytest.mark.parametrize("exchange", ["packed", "overlapped"])
@pytest.mark.parametrize("name", [*BLOCKS, "sdxl"])
def test_a_forward_reads_no_tensor_on_the_host_and_repeats_itself(ranks, layout, name, exchange):
    """So a CUDA graph could capture it, as far as the stock forward allows."""
    ranks.exchange = exchange
    for reads, steps in ranks.run(layout, _steps, name):
        assert not reads and TRANSFER in steps[0] and steps == [steps[0]] * 3


def _steps(name):
    """The reads that the stock forward does not make itself, and the operators of each step."""

    def run(pipe):
        calls = watch(pipe.unet if name == "sdxl" else pipe.transformer)
        with _noting("tolist", calls), _noting("numpy", calls), _without_the_first_steps_shapes(calls):
            result_of(name, pipe, grid=(7, 3), num_inference_steps=4)
        each = len(calls) // 4
        # The stock models fill caches of their own in the first step.
        steps = [[item for call in calls[i * each : (i + 1) * each] for item in call.operators] for i in (1, 2, 3)]
        return Counter(item for call in calls for item in call.operators if item in HOST_READS), steps

    (stock_reads, _), (reads, steps) = run(build(name)), run(wrapper.parallelize(build(name)))
    return reads - stock_reads, steps


def _without_the_first_steps_shapes(calls):
    """The hosts compare those among themselves, before the stock forward begins. No tensor of the model's is read."""
    gather = Mesh.all_gather_number

    def unnoted(mesh, number):
        operators, length = (calls[-1].operators, len(calls[-1].operators)) if 0 < len(calls) <= 2 else ([], 0)
        numbers = gather(mesh, number)
        operators[length:] = [item for item in operators[length:] if item != "tolist"]
        return numbers

    return patch.object(Mesh, "all_gather_number", unnoted)


def _noting(method, calls):
    """These read a tensor without any operator."""
    read = getattr(torch.Tensor, method)

    def noted(tensor):
        if calls and torch.utils._python_dispatch._get_current_dispatch_mode() is calls[-1]:
            calls[-1].operators.append(method)
        return read(tensor)

    return patch.object(torch.Tensor, method, noted)


@pytest.mark.parametrize("layout", ["U2"])
def test_a_plan_is_bound_and_a_schedule_made_only_when_something_has_changed(ranks, layout):
    assert ranks.run(layout, _preparations) == [[(0, 0), (0, 1), (1, 0), (0, 0)]] * 2


def _preparations():
    pipe, counts = wrapper.parallelize(build("flux")), []
    result_of("flux", pipe)
    for grid, new_processors in [((5, 3), False), ((13, 11), False), ((5, 3), True), ((5, 3), False)]:
        if new_processors:
            pipe.transformer.set_attn_processor(FluxAttnProcessor())
        with (
            patch.object(binding, "validate_plan", wraps=binding.validate_plan) as bound,
            patch.object(schedule, "make_schedule", wraps=schedule.make_schedule) as made,
        ):
            result_of("flux", pipe, grid=grid)
        counts.append((bound.call_count, made.call_count))
    return counts
