"""One pool of two ranks, through the faults that a long-lived program meets."""

import os
import signal
import socket
import stat
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import AuthenticationError
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

import wrapper
from harness.tensors import distance, noise
from tests.parity import TOLERANCE
from tests.tiny import CASES
from wrapper.pool import wire

SIZE = {"height": 80, "width": 48, "num_inference_steps": 3, "max_sequence_length": 8, "output_type": "pt"}


@pytest.fixture(scope="module")
def pipe(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    CASES["flux"].build().save_pretrained(folder)
    with wrapper.Pool(folder, dtype=torch.float32, ulysses_degree=2, timeout=3, memory_limit="100MB") as pool:
        yield pool
        ranks = rank_processes(pool)
    assert not any(rank.is_running() for rank in ranks)
    with pytest.raises(wrapper.StateError, match="closed"):
        pool("a cat")


def rank_processes(pool):
    def pids(_):
        torch.distributed.all_gather_object(found := [0, 0], os.getpid())
        return found

    return [psutil.Process(pid) for pid in pool.apply(pids)]


def seeded(seed):
    return torch.Generator().manual_seed(seed)


def assert_stock(pool, stock=None, seed=0):
    results = [each("a cat", **SIZE, generator=seeded(seed)).images for each in (pool, stock or CASES["flux"].build())]
    assert distance(*results) < TOLERANCE


def test_a_call_has_the_pipelines_arguments_result_and_one_bar(pipe, capfd):
    stock, generators = CASES["flux"].build(), [seeded(1), seeded(1)]
    for _ in range(2):  # The generator goes on, as it would with the pipeline in this process.
        ours, theirs = (
            each("a cat", **SIZE, latents=None, generator=generator)
            for each, generator in zip((pipe, stock), generators, strict=True)
        )
        assert type(ours) is type(theirs) and distance(ours.images, theirs.images) < TOLERANCE
    assert pipe("a cat", **SIZE | {"output_type": "pil"}).images[0].size == (48, 80)
    bars = capfd.readouterr().err.rstrip().split("\n")
    assert len(bars) == 3 and all("3/3" in bar for bar in bars)
    assert "Ulysses 2" in pipe.apply(wrapper.describe) and not torch.distributed.is_initialized()


def test_without_a_generator_the_callers_seed_decides(pipe):
    torch.manual_seed(0)
    first, second = (pipe("a cat", **SIZE).images for _ in range(2))
    torch.manual_seed(0)
    assert torch.equal(pipe("a cat", **SIZE).images, first) and not torch.equal(first, second)


def test_threads_each_get_their_own_result(pipe):
    stocks = [CASES["flux"].build() for _ in range(6)]
    with ThreadPoolExecutor(6) as threads:
        list(threads.map(assert_stock, [pipe] * 6, stocks, range(6)))


def test_ctrl_c_cancels_the_call_and_the_ranks_live_on(pipe, tmp_path):
    def slow(pipeline, step, timestep, tensors):
        (tmp_path / str(step)).touch()
        time.sleep(0.05)
        return tensors

    def press():
        while not (tmp_path / "2").exists():
            time.sleep(0.01)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    ranks = rank_processes(pipe)
    threading.Thread(target=press, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        pipe("a cat", **SIZE | {"num_inference_steps": 500}, callback_on_step_end=slow)
    assert_stock(pipe)
    assert len(list(tmp_path.iterdir())) < 100 and rank_processes(pipe) == ranks


def test_an_error_on_all_ranks_comes_with_its_traceback_and_idling_is_no_fault(pipe):
    ranks = rank_processes(pipe)
    with pytest.raises(ValueError, match="Provide either `prompt`") as raised:
        pipe(**SIZE)
    assert "in check_inputs" in str(raised.value.__cause__)
    with pytest.raises(wrapper.RankError, match="SystemExit"):
        pipe("a cat", **SIZE, callback_on_step_end=lambda *_: exit(1))
    with pytest.raises(wrapper.ArgumentTypeError, match="cannot be sent"):
        pipe("a cat", lock=threading.Lock())
    time.sleep(3.5)  # Longer than the pool's timeout.
    assert_stock(pipe)
    assert rank_processes(pipe) == ranks


def test_a_call_in_which_one_rank_runs_out_of_memory_is_repeated_on_the_same_ranks(pipe, tmp_path):
    def fail_once(pipeline, step, timestep, tensors):
        if os.environ["RANK"] == "1" and not (tmp_path / "failed").exists():
            (tmp_path / "failed").touch()
            raise torch.OutOfMemoryError("There is no room.")
        return tensors

    ranks, size = rank_processes(pipe), SIZE | {"height": 96}
    result = pipe("a cat", **size, generator=seeded(0), callback_on_step_end=fail_once).images
    assert distance(result, CASES["flux"].build()("a cat", **size, generator=seeded(0)).images) < TOLERANCE
    assert (tmp_path / "failed").exists() and rank_processes(pipe) == ranks


def test_only_the_user_can_reach_it(pipe):
    ranks = rank_processes(pipe)
    listening = [item for rank in ranks for item in rank.net_connections() if item.status == psutil.CONN_LISTEN]
    assert {item.laddr.ip for item in listening} == {"127.0.0.1"}  # gloo's, which take only the peers that they expect.
    folder = Path(pipe.apply(lambda _: wrapper.distributed.world._meeting_file)).parent
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    with socket.socket(socket.AF_UNIX) as stranger, pytest.raises(ConnectionRefusedError):
        stranger.connect(f"/proc/self/fd/{os.open(folder, os.O_PATH)}/pool")


@pytest.mark.parametrize("fault", ["a killed rank", pytest.param("one rank raises", marks=pytest.mark.exhaustive)])
def test_it_restarts_and_repeats_what_was_applied(pipe, fault):
    def fail(pipeline, step, timestep, tensors):
        if os.environ["RANK"] == "1":
            os.kill(os.getpid(), signal.SIGKILL) if fault == "a killed rank" else 1 / 0
        return tensors

    stock, ranks = CASES["flux"].build(), rank_processes(pipe)
    shift = stock.transformer.proj_out.bias.data.add_(1)
    assert pipe.apply(lambda pipeline: pipeline.transformer.proj_out.bias.data.add_(1)).equal(shift)
    expected = (wrapper.RankError, "Rank 1 was ended by SIGKILL") if "killed" in fault else (ZeroDivisionError, "zero")
    with pytest.raises(expected[0], match=expected[1]):
        pipe("a cat", **SIZE, callback_on_step_end=fail)
    assert_stock(pipe, stock)
    assert not any(rank.is_running() for rank in ranks)
    pipe.apply(lambda pipeline: pipeline.transformer.proj_out.bias.data.sub_(1))


def test_an_apply_that_fails_leaves_nothing_and_one_that_draws_is_repeated_alike(pipe):
    def shift(pipeline, by):
        pipeline.transformer.proj_out.bias.data.add_(by)

    noise_added = pipe.apply(lambda pipeline: shift(pipeline, drawn := torch.randn(16)) or drawn)
    with pytest.raises(ZeroDivisionError):
        pipe.apply(lambda pipeline: shift(pipeline, 1) or 1 / 0)
    shift(stock := CASES["flux"].build(), noise_added)
    assert_stock(pipe, stock)
    pipe.apply(lambda pipeline: shift(pipeline, -noise_added))


def test_large_results_are_writable_and_hold_no_descriptor(pipe):
    before = psutil.Process().num_fds()
    results = [pipe.apply(lambda _: [torch.arange(10**6), np.zeros(0)])[0].add_(1) for _ in range(5)]
    assert all(result.equal(torch.arange(1, 10**6 + 1)) for result in results) and psutil.Process().num_fds() == before


def test_mistakes_are_refused_in_the_caller(pipe):
    generator = seeded(0)
    with pytest.raises(wrapper.UsageError, match="share a generator"):
        pipe.map([{"prompt": text, "generator": generator} for text in "ab"])
    with pytest.raises(wrapper.UsageError, match=r"Setting `scheduler` on a pool.*pool\.apply"):
        pipe.scheduler = None
    with pytest.raises(wrapper.ArgumentTypeError, match="a list of prompts"):
        pipe.map("a cat")
    with pytest.raises(wrapper.ArgumentTypeError, match="Each rank loads its own"):
        wrapper.Pool(CASES["flux"].build())
    with pytest.raises(wrapper.UsageError, match="is not a folder"):
        wrapper.Pool("./nowhere")
    with pytest.raises(wrapper.UsageError, match="two branches"):
        wrapper.Pool("FLUX.1-dev", cfg_degree=3)


@pytest.mark.exhaustive
def test_an_error_while_loading_is_raised_and_leaves_no_rank():
    before = psutil.Process().children()
    with pytest.raises(ZeroDivisionError):
        wrapper.Pool(lambda: 1 / 0, ulysses_degree=2)
    assert psutil.Process().children() == before


def channels(family, host_key=b"key"):
    """Both ends, the host's first."""
    if family == socket.AF_UNIX:
        ours, theirs = socket.socketpair()
    else:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            theirs, ours = socket.create_connection(listener.getsockname()), listener.accept()[0]
    with ThreadPoolExecutor(1) as thread:
        guest = thread.submit(wire.Channel, theirs, b"key", is_host=False)
        return wire.Channel(ours, host_key, is_host=True), guest.result()


def test_a_stranger_is_turned_away():
    with pytest.raises(AuthenticationError):
        channels(socket.AF_UNIX, b"another key")


@pytest.mark.parametrize("family", [socket.AF_UNIX, socket.AF_INET])
@pytest.mark.parametrize("length", [1, 10**6 + 1])
def test_values_arrive_as_they_left(family, length):
    video = noise(2, 3, 4, 5).permute(0, 2, 3, 1).numpy()
    values = [video, video[:, ::2], noise(3, 2).bfloat16().T, torch.tensor(3), torch.zeros(0, 2), torch.ones(3) > 0]
    values.append(noise(length).double())
    ours, theirs = channels(family)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(ours.send, wire.Kind.RESULT, wire.pack(values))
        arrived = wire.unpack(theirs.receive()[1])
    for sent, value in zip(values, arrived, strict=True):
        assert (type(value), value.dtype, value.shape) == (type(sent), sent.dtype, sent.shape) and (value == sent).all()
    assert isinstance(arrived[0], np.ndarray) and arrived[0].flags.writeable
