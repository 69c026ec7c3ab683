"""When something goes wrong on one rank, every rank says what."""

import ctypes
import gc
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from unittest.mock import Mock, patch

import psutil
import pytest
import torch
import torch.distributed as dist

import wrapper
from harness import ranks as rank_process
from harness.ranks import KILLED, degrees
from tests.parity import assert_exact, build, call, compare, error_of, outcome
from tests.tiny.parts import other_picture
from wrapper.distributed import faults, heartbeats
from wrapper.distributed.aborts import abort_groups
from wrapper.distributed.mesh import current_mesh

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


@wrapper.tokenwise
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


@patch.object(faults, "GRACE_SECONDS", 1)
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


@pytest.mark.parametrize(
    ("how", "expected"),
    [
        ("late", "Rank 2 is alive, but has not made this call within the timeout of 1 s"),
        ("slow", "Rank 2 is alive and in this call, but has not gone on within the timeout of 1 s"),
    ],
)
def test_a_rank_that_is_alive_is_waited_for_until_our_deadline(ranks, how, expected):
    """The backend would wait for an hour, as NCCL is told to wait longer than we do."""
    for message in ranks.run_uninitialised(3, _one_dawdles, how):
        assert expected in message


def _one_dawdles(how):
    pipe, _ = _start("U3", timeout=3600)
    monitor = current_mesh().monitor
    monitor.timeout = 1

    def dawdle():
        while not any(status["fault"] for status in monitor._heartbeats.statuses().values()):
            time.sleep(0.05)

    if how == "late" and dist.get_rank() == 2:
        dawdle()
    return error_of(call, "wan", pipe, **_on_rank(2, 0, dawdle))


def test_the_backends_own_timeout_names_the_late_rank_too(ranks):
    assert "Rank 1 is alive, but has not made this call" in ranks.run_uninitialised(2, _never_calls)[0]


def _never_calls():
    pipe, _ = _start("U2", timeout=0.5)
    current_mesh().monitor.timeout = 3600
    return error_of(call, "wan", pipe) if dist.get_rank() == 0 else None


def test_a_rank_that_works_alone_for_long_is_not_taken_for_dead(ranks):
    assert_exact(ranks.run_uninitialised(2, _holds_the_lock))


def _holds_the_lock():
    pipe, stock = _start("U2", timeout=60)
    with patch.object(heartbeats, "_SILENCE_ON_THIS_HOST", 0.4):
        if dist.get_rank() == 1:
            ctypes.PyDLL(None).usleep(1_200_000)  # It keeps Python's lock, so that no heart beats.
        return [outcome(call("wan", pipe), stock)]


def test_a_killed_rank_is_named(ranks):
    *survivors, victim = ranks.run_uninitialised(3, _one_stops, signal.SIGKILL)
    assert victim == KILLED and all("Rank 2 stopped answering" in message for message in survivors)


@pytest.mark.parametrize("is_far", [False, True], ids=["on this host", "on another"])
def test_a_frozen_rank_is_named_whatever_the_timeout(ranks, is_far):
    """Its connections stay open, so that only the heartbeats can tell, as with any death under NCCL."""
    for message in ranks.run_uninitialised(3, _one_stops, signal.SIGSTOP, is_far):
        assert "Rank 2 stopped answering" in message


def _one_stops(how, is_far=False):
    find = (lambda *_: None) if is_far else heartbeats._process_on_this_host
    with patch.multiple(heartbeats, _SILENCE_ON_THIS_HOST=1, _SILENCE_ON_ANOTHER_HOST=2, _process_on_this_host=find):
        pipe, _ = _start("U3", timeout=3600)
        victim = current_mesh().all_gather_number(os.getpid())[2]
        message = error_of(call, "wan", pipe, **_on_rank(2, 0, lambda: os.kill(victim, how)))
    if how == signal.SIGSTOP:
        os.kill(victim, signal.SIGCONT)
    return message


def test_a_rank_that_freezes_with_a_message_on_the_wire_is_named_and_the_ranks_can_start_again(ranks):
    for message, recovered in ranks.run_uninitialised(2, _freezes_within_a_transfer):
        assert "Rank 1 stopped answering" in message
        assert_exact([[recovered]], "U2")


@patch.object(heartbeats, "_SILENCE_ON_THIS_HOST", 1)
def _freezes_within_a_transfer():
    pipe, stock = _start("U2", timeout=3600)
    victim = psutil.Process(current_mesh().all_gather_number(os.getpid())[1])
    message = error_of(_send_to_a_frozen_rank, victim)
    victim.resume()
    wrapper.shutdown()
    wrapper.initialize(**degrees("U2"))
    gc.collect()  # It would hang here, if the cut groups could be destroyed.
    return message, outcome(call("wan", pipe), stock)


@pytest.mark.exhaustive
def test_a_script_ends_although_gloo_has_lost_its_message():
    """Python frees what is left when it ends, which the forked ranks of the other tests never do."""
    script = f"from {__name__} import _loses_a_message; _loses_a_message()"
    launch = [sys.executable, "-m", "harness.torchrun"]
    command = [*launch, "--nproc_per_node=2", "--no_python", sys.executable, "-c", script]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, check=True, timeout=120)


def _loses_a_message():
    wrapper.initialize(timeout=180)
    victim = psutil.Process(current_mesh().all_gather_number(os.getpid())[1])
    with pytest.raises(wrapper.RankError, match="Rank 1 stopped answering"):
        _send_to_a_frozen_rank(victim)
    victim.resume()


def _send_to_a_frozen_rank(victim):
    mesh = current_mesh()
    message = torch.zeros(2, 32 << 20, dtype=torch.uint8)  # more than the sockets' buffers hold
    route = mesh.replica_grid.ranks.route([1, 1], [1, 1])
    with mesh.collective_call():
        if dist.get_rank() == 1:
            transfer = route.start(message)
            time.sleep(0.5)  # for gloo to tell rank 0 that it may send
            victim.suspend()
            transfer.wait()
        else:
            while victim.status() != psutil.STATUS_STOPPED:
                time.sleep(0.01)
            route.run(message)


def test_a_backends_error_keeps_its_cause(ranks):
    own, other = ranks.run_uninitialised(2, _backend_fails)
    assert own == "NCCL error: unhandled system error" and f"Rank 0 failed with DistBackendError: {own}" in other


def _backend_fails():
    def fail():
        raise dist.DistBackendError("NCCL error: unhandled system error")

    pipe, _ = _start("U2", timeout=3600)
    with patch.object(faults, "GRACE_SECONDS", 0.5):
        return error_of(call, "wan", pipe, **_on_rank(0, 0, fail))


def test_gloo_is_cut_first_and_the_other_groups_are_aborted_together():
    events, all_aborting = [], threading.Barrier(2, timeout=30)
    gloo = Mock(**{"size.return_value": 2, "rank.return_value": 0})
    gloo.recv.side_effect = lambda *_: events.append("cut") or Mock()
    first, second = (Mock(abort=lambda: events.append(all_aborting.wait() in (0, 1))) for _ in range(2))
    abort_groups([first, gloo, second], ["nccl", "gloo", "nccl"])
    assert events == ["cut", True, True]
