"""One pool of two ranks, through the faults that a long-lived program meets."""

import asyncio
import contextlib
import os
import shutil
import signal
import socket
import stat
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from multiprocessing import AuthenticationError
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import diffusers
import numpy as np
import psutil
import pytest
import torch
from safetensors.torch import save_file

import wrapper
from harness import forks
from harness import ranks as rank_process
from harness.server import until
from harness.tensors import distance, noise
from tests.cli.test_commands import generate
from tests.parity import TOLERANCE, error_of
from tests.pool.test_callers import SHAPES
from tests.runtime.test_changes import _lora_weights
from tests.test_scripts import pixels
from tests.tiny import CASES
from tests.tiny.parts import half_mask, picture
from wrapper.client import calls
from wrapper.client.arguments import Asked
from wrapper.engine.config import EngineConfig
from wrapper.engine.preparing import Start
from wrapper.engine.runner import Runner
from wrapper.pool import wire

SIZE = {"height": 80, "width": 48, "num_inference_steps": 3, "max_sequence_length": 8, "output_type": "pt"}


@pytest.fixture(scope="module")
def pipe(tmp_path_factory, two_cards):
    folder = tmp_path_factory.mktemp("model")
    CASES["flux"].build().save_pretrained(folder)
    with (
        patch.dict(os.environ, two_cards),
        wrapper.Pool(folder, dtype=torch.float32, ulysses_degree=2, timeout=7, memory_limit="100MB") as pool,
    ):
        yield pool
        ranks = rank_processes(pool)
    assert not any(rank.is_running() for rank in ranks)
    with pytest.raises(wrapper.StateError, match="closed"):
        pool("a cat")


def rank_processes(pool):
    def pids(_):
        torch.distributed.all_gather_object(found := [0, 0], os.getpid())
        return found

    return [psutil.Process(pid) for pid in pool.apply(pids, once=True)]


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


def test_queued_calls_cannot_share_a_generator_unless_it_is_seeded_for_each(pipe):
    endless, generator = pipe.submit("a", **SIZE | {"num_inference_steps": 100_000}), seeded(0)
    futures = [pipe.submit("a cat", **SIZE, generator=generator.manual_seed(seed)) for seed in (0, 1, 0)]
    assert "share a generator" in error_of(pipe.submit, "a cat", **SIZE, generator=generator)
    endless.cancel()
    first, second, third = (future.result(60).images for future in futures)
    assert first.equal(third) and not first.equal(second)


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
    time.sleep(7.5)  # Longer than the pool's timeout.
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
        pipeline.transformer.proj_out.bias.data.add_(
            torch.as_tensor(by, device=pipeline.transformer.proj_out.bias.device)
        )

    noise_added = pipe.apply(lambda pipeline: shift(pipeline, drawn := torch.randn(16)) or drawn)
    with pytest.raises(ZeroDivisionError):
        pipe.apply(lambda pipeline: shift(pipeline, 1) or 1 / 0)
    shift(stock := CASES["flux"].build(), noise_added)
    assert_stock(pipe, stock)
    pipe.apply(lambda pipeline: shift(pipeline, -noise_added))


# No test below kills these ranks, which would lose their coverage.


@pytest.fixture(scope="module")
def loras(tmp_path_factory):
    folder = tmp_path_factory.mktemp("loras")
    for seed in range(8):
        save_file(_lora_weights("flux", 1000 * seed), folder / f"{seed}.safetensors")
    return sorted(folder.iterdir())


def stock_with(lora, scale=1.0):
    stock = CASES["flux"].build()
    if lora:
        stock.load_lora_weights(lora, adapter_name="a")
        stock.set_adapters("a", scale)
    return stock


def test_threads_each_get_their_own_lora_and_the_pipelines_own_comes_back(pipe, loras):
    def load(pipeline):
        pipeline.load_lora_weights(loras[0], adapter_name="own")
        pipeline.set_adapters("own", 0.3)

    chosen = [(loras[1], 0.5), ([], None), (loras[2], 1), (loras[1], 1)]
    pools = [partial(pipe, lora=lora, lora_scale=scale) for lora, scale in chosen]
    with ThreadPoolExecutor(5) as threads:
        list(threads.map(assert_stock, [*pools, pipe], [*(stock_with(*item) for item in chosen), None]))
    pipe.apply(load, name="lora")
    (
        assert_stock(pools[0], stock_with(*chosen[0])),
        assert_stock(pools[1]),
        assert_stock(pipe, stock_with(loras[0], 0.3)),
    )
    pipe.apply(lambda pipeline: pipeline.unload_lora_weights(), name="lora")
    pipe.set_lora(loras[2], 0.5)
    assert_stock(pipe, stock_with(loras[2], 0.5))
    pipe.set_lora(None)
    assert_stock(pipe)


def test_an_upload_that_is_written_over_is_read_again(pipe, loras, tmp_path):
    for lora in loras[:2]:
        assert_stock(partial(pipe, lora=shutil.copy(lora, tmp_path / "upload.safetensors")), stock_with(lora))


def test_a_scheduler_a_cache_and_an_edit_hold_for_one_call(pipe):
    stock = wrapper.enable_cache(CASES["flux"].build(), cache := wrapper.FirstBlockCache(threshold=9))
    assert_stock(partial(pipe, cache=cache), stock)
    wrapper.restore(stock).scheduler = stock.scheduler.from_config(
        stock.scheduler.config, shift=5, use_dynamic_shifting=False
    )
    assert_stock(partial(pipe, scheduler=stock.scheduler), stock)
    edit, parts = {"image": picture(80, 48), "strength": 0.7}, CASES["flux"].build().components
    assert_stock(partial(pipe, **edit), partial(diffusers.FluxImg2ImgPipeline(**parts), **edit))
    edit["mask_image"] = half_mask(80, 48)
    assert_stock(partial(pipe, **edit), partial(diffusers.FluxInpaintPipeline(**parts), **edit))
    assert_stock(pipe)


def test_a_future_reports_to_this_process_and_can_be_awaited_and_cancelled(pipe):
    steps, previews, has_begun = [], [], threading.Event()

    async def awaited():
        callbacks = {"on_progress": lambda *step: steps.append(step), "on_preview": previews.append, "previews": 2}
        return await pipe.submit("a cat", **SIZE, generator=seeded(0), **callbacks)

    assert distance(asyncio.run(awaited()).images, pipe("a cat", **SIZE, generator=seeded(0)).images) == 0
    assert steps == [(1, 3), (2, 3), (3, 3)] and [item.images.shape for item in previews] == [(1, 3, 80, 48)] * 2
    endless = SIZE | {"num_inference_steps": 100_000}
    running, waiting = pipe.submit("a", **endless, on_progress=lambda *_: has_begun.set()), pipe.submit("a", **endless)
    assert has_begun.wait(60) and running.cancel() and waiting.cancel() and not wait([running, waiting], 1).not_done
    assert isinstance(pipe.submit("a", **endless, on_progress=lambda *_: 1 / 0).exception(60), ZeroDivisionError)
    assert pipe.submit("a cat", **SIZE).result(60).images.shape == (1, 3, 80, 48)


def test_map_names_a_bad_item_and_keeps_what_is_finished(pipe):
    items = [{"prompt": "a", **SIZE}, SIZE, {"prompt": "b", **SIZE}]
    with pytest.raises(ValueError, match="Item 1 of map: Provide either") as raised:
        pipe.map(items)
    assert raised.value.index == 1 and raised.value.results[0].images.shape == (1, 3, 80, 48)
    assert [isinstance(item, ValueError) for item in pipe.map(items, return_exceptions=True)] == [False, True, False]


def test_a_saved_picture_has_the_record_from_which_the_command_makes_it_again(pipe, loras, ranks, tmp_path):
    own = {"lora": loras[0], "lora_scale": 0.5, "prompt_2": "an ox", "output_type": "pil", "generator": seeded(7)}
    wrapper.save_picture(made := pipe("a cat", **SIZE | own).images[0], tmp_path / "mine.png")
    (again,), _ = generate(ranks, 1, tmp_path, "--from", tmp_path / "mine.png")
    assert np.abs(pixels(again).astype(int) - np.asarray(made)).max() <= 1
    assert "the noise" in pipe("a cat", **SIZE | own).images[0].info["Comment"]  # That generator has drawn by now.


def test_a_forked_child_and_a_result_that_cannot_be_sent_get_errors_and_restart_nothing(pipe):
    ranks = rank_processes(pipe)
    if (child := os.fork()) == 0:
        os._exit("after the fork" not in error_of(pipe, "a cat"))
    assert os.waitpid(child, 0)[1] == 0
    with pytest.raises(wrapper.ArgumentTypeError, match="result cannot be sent"):
        pipe.apply(lambda _: threading.Lock())
    assert rank_processes(pipe) == ranks


def test_applies_are_kept_on_the_disk_or_not_at_all(pipe):
    names, private = pipe.applied, lambda: (usage := psutil.Process().memory_info()).rss - usage.shared
    pipe.apply(lambda _: None, once=True)
    before = private()
    for number in range(8):
        pipe.apply(partial(lambda weights, _: len(weights), np.ones(40_000_000, np.uint8)), name=f"large {number}")
    assert private() - before < 120e6 and pipe.applied[:-8] == names
    for name in pipe.applied[-8:]:
        pipe.forget(name)
    assert pipe.applied == names and "no apply named" in error_of(pipe.forget, "large 0")


def test_the_app_serves_two_clients_at_once_and_stops(pipe, loras):
    import gradio_client

    from examples.app import build

    def draw(address, lora):
        file = gradio_client.Client(address, verbose=False).predict("a cat", lora, 0.5, 0, api_name="/draw")
        return pixels(Path(file)).astype(int)

    size = SIZE | {"output_type": "pil"}
    with contextlib.closing(build(pipe, [str(loras[0])], **size)) as app, ThreadPoolExecutor(2) as threads:
        address = app.launch(server_name="127.0.0.1", prevent_thread_lock=True, quiet=True)[1]
        for served, lora in zip(threads.map(partial(draw, address), ["none", "0"]), [None, loras[0]], strict=True):
            assert (
                np.abs(served - np.asarray(stock_with(lora, 0.5)("a cat", **size, generator=seeded(0)).images[0])).max()
                <= 1
            )
    with contextlib.closing(build(pipe, [], **size | {"num_inference_steps": 100_000})) as app:
        address = app.launch(server_name="127.0.0.1", prevent_thread_lock=True, quiet=True)[1]
        job = gradio_client.Client(address, verbose=False).submit("a", "none", 1, 0, api_name="/draw")
        until(job.outputs)
        job.cancel()
        assert pipe.submit("a", **SIZE).result(60)


@pytest.mark.exhaustive
def test_soak_of_eight_threads_with_loras_cancellations_and_a_killed_rank(pipe, loras):
    stocks = [stock_with(lora)("a cat", **SIZE, generator=seeded(0)).images for lora in loras]

    def work(number):
        outcomes = []
        for turn in range(8):
            future = pipe.submit("a cat", **SIZE, lora=loras[number], generator=seeded(0))
            if (number + turn) % 4 == 0:
                time.sleep(0.1 * turn)
                if future.cancel():
                    continue
            error = future.exception(300)
            outcomes.append(type(error) if error else distance(future.result().images, stocks[number]) < TOLERANCE)
        return outcomes

    outcomes, sizes = [], []
    with ThreadPoolExecutor(8) as threads:
        for round_ in range(4):
            if round_ == 1:
                threading.Timer(1, rank_processes(pipe)[1].kill).start()
            outcomes += [item for own in threads.map(work, range(8)) for item in own]
            sizes.append(psutil.Process().memory_info().rss)
    assert (
        set(outcomes) <= {True, wrapper.RankError} and outcomes.count(wrapper.RankError) <= 1 and len(outcomes) >= 192
    )
    assert sizes[-1] - sizes[1] < 10e6


def test_only_the_user_can_reach_it(pipe):
    ranks = rank_processes(pipe)
    listening = [item for rank in ranks for item in rank.net_connections() if item.status == psutil.CONN_LISTEN]
    assert {item.laddr.ip for item in listening} == {"127.0.0.1"}  # gloo's, which take only the peers that they expect.
    folder = Path(pipe.apply(lambda _: wrapper.distributed.world._meeting_file)).parent
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    with socket.socket(socket.AF_UNIX) as stranger, pytest.raises(ConnectionRefusedError):
        stranger.connect(f"/proc/self/fd/{os.open(folder, os.O_PATH)}/pool")


def test_an_apply_that_cannot_be_repeated_is_named_and_can_be_forgotten(tmp_path):
    (upload := tmp_path / "upload").touch()
    with wrapper.Pool(SHAPES, ulysses_degree=1) as pool:
        pool.apply(lambda _: upload.read_text(), name="upload")
        upload.unlink()
        assert "SIGKILL" in error_of(pool.apply, lambda _: os.kill(os.getpid(), signal.SIGKILL), once=True)
        assert "could not repeat the apply 'upload': FileNotFoundError" in error_of(pool.apply, str, once=True)
        pool.forget("upload")
        assert "FluxPipeline" in pool.apply(str)


def test_with_no_degrees_the_pool_chooses_its_layout(caplog, two_cards):
    with (
        patch.dict(os.environ, two_cards),
        patch("torch.cuda.device_count", return_value=2),
        wrapper.Pool(SHAPES) as pool,
    ):
        layout = pool.apply(lambda _: str(wrapper.distributed.mesh.current_mesh().degrees), once=True)
        assert pool("a red circle", height=32, width=32, num_inference_steps=1, max_sequence_length=6).images
    assert layout == ("data 2" if "Each result gets 1 of the 2" in caplog.text else "Ulysses 2")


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
    before = forks.children_of(os.getpid())
    with pytest.raises(ZeroDivisionError):
        wrapper.Pool(lambda: 1 / 0, ulysses_degree=2)
    assert forks.children_of(os.getpid()) == before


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
    values += [noise(length).double(), torch.ones(3, 2)[:1, 0], torch.tensor([1 + 2j]).conj()]
    ours, theirs = channels(family)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(ours.send, wire.Kind.RESULT, wire.pack(values))
        arrived = wire.unpack(theirs.receive()[1])
    for sent, value in zip(values, arrived, strict=True):
        assert (type(value), value.dtype, value.shape) == (type(sent), sent.dtype, sent.shape) and (value == sent).all()
    assert isinstance(arrived[0], np.ndarray) and arrived[0].flags.writeable


@pytest.mark.parametrize("layout", ["U1"])
def test_text_is_encoded_once_for_each_lora_until_the_users_code_has_had_the_pipeline(ranks, layout, folders, loras):
    assert ranks.run(layout, _encodings, folders("flux"), loras[0]) == [[1, 0, 1, 0, 1, 1, 1, 1]]


def _encodings(folder, lora):
    def count(runner, **arguments):
        encodings = []
        worker = SimpleNamespace(subject=runner, world=rank_process.world, after_step=lambda _: None)
        with runner.pipe.text_encoder_2.register_forward_hook(lambda *_: encodings.append(0)):
            calls.Calling([Asked.of(("a cat",), SIZE | arguments, None, ())])(worker)
        return len(encodings)

    runner, other = (
        Runner(EngineConfig(str(folder), dtype="float32"), Start({str(folder): None}), rank_process.world)
        for _ in range(2)
    )
    counts = [count(runner), count(runner), count(runner, lora=lora), count(runner, lora=lora)]
    counts += [count(runner, callback_on_step_end=lambda *given: given[-1]), count(runner), count(other)]
    other.hand_over()
    return [*counts, count(other)]
