"""A wrapped pipeline's call changes nothing for its scheduler, for other pipelines, or for other threads."""

import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import diffusers
import pytest

import wrapper
from harness import ranks as rank_process
from harness.tensors import distance
from tests.parity import TOLERANCE, assert_exact, build, call, compare, error_of, outcome, result_of, stock_call
from tests.tiny import CASES
from wrapper.sdxl.sdxl_xfuser import parallelize_unet
from wrapper.wan import wan_xfuser


def _through_pickle(value):
    return pickle.loads(pickle.dumps(value))


@pytest.mark.parametrize("layout", ["U2", "C2"])
@pytest.mark.parametrize("name", ["sd", "flux"])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, _through_pickle])
def test_a_preview_may_step_a_copy_of_the_scheduler(ranks, layout, name, duplicate):
    assert max(ranks.run(layout, _preview, name, duplicate)) < TOLERANCE


def _preview(name, duplicate):
    def run(pipe):
        def preview(pipe, step, timestep, tensors):
            assert type(pipe.scheduler) is kind and "step" not in vars(pipe.scheduler)
            if step == 0:
                duplicate(pipe.scheduler).step(tensors["latents"], pipe.scheduler.timesteps[1], tensors["latents"])
            return tensors

        if name == "sd":
            pipe.scheduler = diffusers.PNDMScheduler(skip_prk_steps=True, steps_offset=1)
        kind = type(pipe.scheduler)
        return result_of(name, pipe, num_inference_steps=3, callback_on_step_end=preview)

    return distance(run(wrapper.parallelize(build(name))), run(build(name)))


class CopiesItsScheduler(diffusers.WanPipeline):
    def prepare_latents(self, *args):
        scheduler = self.scheduler
        assert isinstance(scheduler, diffusers.UniPCMultistepScheduler) and len(scheduler) == 1000
        assert {type(copy.deepcopy(scheduler)), type(_through_pickle(scheduler))} == {scheduler.__class__}
        assert repr(scheduler).startswith("UniPCMultistepScheduler")
        scheduler.note, self.scheduler = "kept", scheduler
        return super().prepare_latents(*args)


@pytest.mark.parametrize("layout", ["C2"])
def test_the_pipelines_own_code_sees_an_ordinary_scheduler(ranks, layout):
    for wrapped, note, kind in ranks.run(layout, _own_code):
        assert (wrapped.distance, wrapped.passes, note, kind) == (0, 0.5, "kept", diffusers.UniPCMultistepScheduler)


def _own_code():
    pipe = build("wan")
    pipe.__class__ = CopiesItsScheduler
    wrapped = outcome(call("wan", wrapper.parallelize(pipe)), stock_call("wan"))
    return wrapped, pipe.scheduler.note, type(pipe.scheduler)


def _fp8(pipe):
    wrapper.enable_fp8_transfers(wrapper.parallelize(pipe))


def _stale(pipe):
    parallelize_unet(pipe, "corrected_async_gn", warmup_steps=1)


@pytest.mark.parametrize("layout", ["U2"])
@pytest.mark.parametrize(("name", "approximate"), [("flux", _fp8), ("sd", _stale)])
@pytest.mark.parametrize("exact_first", [True, False])
def test_an_approximation_stays_with_its_pipeline(ranks, layout, name, approximate, exact_first):
    for approximated, exact in ranks.run(layout, _sharing_a_model, name, approximate, exact_first):
        assert exact < TOLERANCE < approximated < 1


def _sharing_a_model(name, approximate, exact_first):
    one = build(name)
    other = copy.copy(one)
    steps = [(wrapper.parallelize, other), (approximate, one)]
    for wrap, pipe in steps if exact_first else reversed(steps):
        wrap(pipe)
    changes = {"grid": (9, 3), "num_inference_steps": 4}
    return [distance(result_of(name, pipe, **changes), stock_call(name, **changes)[0]) for pipe in (one, other)]


@pytest.mark.parametrize("layout", ["U1", "U2"])
def test_a_users_plan_outlives_later_calls_and_stays_with_its_pipeline(ranks, layout):
    for own_steps, other_steps, message in ranks.run(layout, _own_plan):
        assert "names no `blocks`" in message and other_steps == 0 and own_steps == (4 if layout == "U2" else 0)


def _own_plan():
    pipe, prepared = build("wan"), []
    other = wrapper.parallelize(copy.copy(pipe))
    wrapper.parallelize(pipe, replace(wan_xfuser.PLAN, blocks={}, prepare=lambda *_: prepared.append(None)))
    wrapper.parallelize(wrapper.parallelize_vae(pipe))
    wrapper.enable_cache(other, wrapper.TaylorSeer())
    result_of("wan", other)
    other_steps = len(prepared)
    result_of("wan", pipe)
    return len(prepared), other_steps, error_of(wrapper.enable_cache, pipe, wrapper.TaylorSeer())


def _two_pipelines():
    """They take the same arguments, so only their weights tell them apart."""
    pipes = [build("flux"), build("flux")]
    pipes[1].transformer.transformer_blocks[0].attn.to_v.weight.data *= 3
    expected = [result_of("flux", pipe) for pipe in pipes]
    return [wrapper.parallelize(pipe) for pipe in pipes], expected


@pytest.mark.parametrize("layout", ["U2", "C2"])
def test_threads_take_turns(ranks, layout):
    for distances, order in ranks.run(layout, _threads):
        assert max(distances) < TOLERANCE and order == [0, 0, 1, 1]


def _threads():
    (pipes, expected), order, first_has_begun = _two_pipelines(), [], threading.Event()

    def run(index):
        def note(pipe, step, timestep, tensors):
            order.append(index)
            first_has_begun.set()
            return tensors

        if index == 1:
            first_has_begun.wait()
        return pipes[index](**CASES["flux"].call_arguments(pipes[index], callback_on_step_end=note))[0]

    with ThreadPoolExecutor(2) as threads:
        return list(map(distance, threads.map(run, range(2)), expected)), order


@pytest.mark.parametrize("layout", ["U2"])
@pytest.mark.parametrize("sharded", [False, True])
def test_ranks_that_take_calls_in_different_orders_raise(ranks, layout, sharded):
    for messages, distances in ranks.run(layout, _different_orders, sharded):
        assert all("disagree on `transformer`" in message and "in the same order" in message for message in messages)
        assert max(distances) < TOLERANCE


def _different_orders(sharded):
    pipes, expected = _two_pipelines()
    if sharded:
        pipes = [wrapper.shard_weights(pipe) for pipe in pipes]
    own_order = pipes[:: 1 if rank_process.world.rank == 0 else -1]
    messages = [error_of(result_of, "flux", pipe) for pipe in own_order]
    return messages, [distance(result_of("flux", pipe), stock) for pipe, stock in zip(pipes, expected, strict=True)]


@pytest.mark.parametrize("layout", ["U2"])
def test_an_unwrapped_pipeline_in_another_thread_is_untouched(ranks, layout):
    for bystander, wrapped in ranks.run(layout, _bystander_thread):
        assert bystander == 0
        assert_exact([[wrapped]], layout)


def _bystander_thread():
    pipe, other, results = wrapper.parallelize(build("flux")), build("flux"), []

    @wrapper.tokenwise
    def meanwhile(*_):
        if not results:
            with ThreadPoolExecutor(1) as thread:
                results.append(thread.submit(result_of, "flux", other).result())

    # From the middle of a parallel processor, where attention is redirected.
    pipe.transformer.transformer_blocks[0].attn.to_q.register_forward_hook(meanwhile)
    wrapped = compare("flux", build("flux"), pipe)
    return distance(results[0], result_of("flux", other)), wrapped


@pytest.mark.parametrize("layout", ["C2"])
@pytest.mark.parametrize("name", ["flux", "ltx", "sd"])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, _through_pickle])
def test_a_copy_is_a_working_pipeline_that_shares_nothing(ranks, layout, name, duplicate):
    assert_exact(ranks.run(layout, _copies, name, duplicate), layout)


def _copies(name, duplicate):
    def denoiser(pipe):
        return pipe.unet if name == "sd" else pipe.transformer

    stock, first = build(name), wrapper.parallelize(build(name))
    if name != "ltx":
        wrapper.parallelize_vae(first)
    result_of(name, first)
    second = duplicate(first)
    for pipe in (stock, second):
        list(denoiser(pipe).parameters())[-1].data += 1
    outcomes = [outcome(call(name, first), stock_call(name))]
    wrapper.restore(first)
    del first
    return [*outcomes, compare(name, stock, second, output_type="latent" if name == "ltx" else "pt")]
