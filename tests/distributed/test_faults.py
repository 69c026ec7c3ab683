"""When something goes wrong on one rank, every rank says what."""

import os
import signal
import time

import pytest
import torch
import torch.distributed as dist

import wrapper
from harness import ranks as rank_process
from harness.ranks import KILLED, degrees
from tests.parity import assert_exact, build, call, compare, error_of, outcome
from tests.tiny.parts import other_picture

DIFFERENCES = {
    "height": {"height": 32},
    "num_inference_steps": {"num_inference_steps": 3},
    "prompt": {"prompt": "a dog"},
    "image": {"image": other_picture(80, 48)},
    "generator": {"seed": 9},
}


@pytest.mark.parametrize("layout", ["U3", "C2"])
def test_ranks_called_differently_name_the_argument_and_the_next_call_works(ranks, layout):
    for messages, recovered in ranks.run(layout, _disagree):
        assert [message.split("`")[1] for message in messages] == [*DIFFERENCES, "features"]
        assert_exact([[recovered]], layout)


def _disagree():
    name, is_odd_one = "flux-img2img", rank_process.world.rank == 1
    pipe = wrapper.parallelize(build(name))
    messages = [error_of(call, name, pipe, **changes if is_odd_one else {}) for changes in DIFFERENCES.values()]
    messages.append(error_of(call, name, wrapper.enable_cache(pipe, wrapper.TaylorSeer()) if is_odd_one else pipe))
    return messages, compare(name, build(name), wrapper.disable_cache(pipe))


def _start(layout, timeout):
    rank_process.world = wrapper.initialize(**degrees(layout))
    pipe = wrapper.parallelize(build("wan"))
    stock = call("wan", build("wan"))
    dist.barrier()  # Only now: how long the ranks take to start on two cores is not under test.
    wrapper.initialize(**degrees(layout), timeout=timeout)
    return pipe, stock


def _on_rank(rank, step, action):
    def callback(pipe, index, timestep, tensors):
        if (dist.get_rank(), index) == (rank, step):
            action()
        return tensors

    return {"callback_on_step_end": callback}


def _run_out_of_memory(*_):
    raise torch.OutOfMemoryError("No room for 3 GiB.")


@pytest.mark.parametrize(
    ("grid", "where"),
    [("U2xR2", "a block"), ("C2", "a callback"), ("U2", "the last callback"), ("D2xU2", "a callback")],
)
def test_when_one_rank_raises_its_replica_hears_why(ranks, grid, where):
    """The timeout is longer than the pool waits for a job, so no rank gets out by timing out."""
    results = ranks.run_uninitialised(rank_process.world_size(grid), _one_raises, grid, where)
    for rank, (messages, recovered) in enumerate(results):
        assert_exact([[recovered]], grid)
        if rank >= rank_process.replica_size(grid):
            assert not messages
            continue
        first, second = messages
        assert first == "No room for 3 GiB." if rank == 1 else "Rank 1 failed with OutOfMemoryError: No room" in first
        assert "out of step" in second and "wrapper.shutdown() and wrapper.initialize()" in second


def _one_raises(layout, where):
    pipe, stock = _start(layout, timeout=3600)
    messages, hooks = [], []
    if where == "a block" and dist.get_rank() == 1:
        hooks.append(pipe.transformer.blocks[1].attn1.to_k.register_forward_hook(_run_out_of_memory))
    if rank_process.world.replica == 0:
        failing = _on_rank(1, int(where == "the last callback"), _run_out_of_memory)
        messages = [error_of(call, "wan", pipe, **failing), error_of(call, "wan", pipe)]
    else:
        call("wan", pipe)
    for hook in hooks:
        hook.remove()
    wrapper.shutdown()
    wrapper.initialize(**degrees(layout))
    return messages, outcome(call("wan", pipe), stock)


@pytest.mark.parametrize("layout", ["C2xU2"])
def test_when_all_ranks_raise_alike_the_next_call_works(ranks, layout):
    for message, recovered in ranks.run(layout, _all_raise):
        assert message == "No room for 3 GiB."
        assert_exact([[recovered]], layout)


def _all_raise():
    pipe = wrapper.parallelize(build("wan"))
    return error_of(call, "wan", pipe, callback_on_step_end=_run_out_of_memory), compare("wan", build("wan"), pipe)


def test_a_stalled_rank_is_named(ranks):
    for message in ranks.run_uninitialised(3, _one_stops, "stall"):
        assert "Rank 2 stopped answering" in message


def test_a_killed_rank_is_named(ranks):
    *survivors, victim = ranks.run_uninitialised(3, _one_stops, "kill")
    assert victim == KILLED and all("Rank 2 stopped answering" in message for message in survivors)


def _one_stops(how):
    pipe, _ = _start("U3", timeout=2)
    action = (lambda: time.sleep(8)) if how == "stall" else lambda: os.kill(os.getpid(), signal.SIGKILL)
    return error_of(call, "wan", pipe, **_on_rank(2, 0, action))
