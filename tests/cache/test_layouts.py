"""Every layout skips what one process skips, and gets its result."""

from dataclasses import replace
from unittest.mock import patch

import pytest
import torch

import wrapper
from harness import ranks as rank_process
from harness.ranks import once
from harness.tensors import distance
from tests.layouts import LAYOUTS, some_of
from tests.parity import TOLERANCE, build, result_of
from tests.tiny import CASES, FAMILIES, more, unets
from wrapper.cache import skipping

CACHES = {
    "first-block": wrapper.FirstBlockCache(),
    "dual-block": wrapper.DBCache(warmup_steps=1, taylor_order=1),
    "prune": wrapper.BlockPrune(first_blocks=0, warmup_steps=1),
    "taylor": wrapper.TaylorSeer(interval=2, order=2, warmup_steps=2),
}
STEPS = {"num_inference_steps": 6}


def cached_call(name, pipe, cache, **changes):
    result = result_of(name, wrapper.enable_cache(pipe, cache), **STEPS | changes)
    return result, wrapper.cache_summary(pipe)


@once
def discerning(name, cache, **changes):
    """The cache with a threshold at which one process skips some of the time, and that process's call."""
    pipe, low, high = build(name), 1e-3, 4.0
    for _ in range(12):
        cache = cache if isinstance(cache, wrapper.TaylorSeer) else replace(cache, threshold=(low * high) ** 0.5)
        result, summary = cached_call(name, pipe, cache, **changes)
        count = sum(len(branch.skipped_steps) for branch in summary)
        if 0 < count < sum(branch.steps - 1 for branch in summary):
            return cache, result, summary
        low, high = (low, cache.threshold) if count else (cache.threshold, high)
    raise AssertionError("No threshold skips only some steps.")


def _against_one_process(name, cache, steps=(wrapper.parallelize,), cache_first=True, **changes):
    cache, expected, summary = discerning(name, cache, **changes)
    pipe = wrapper.enable_cache(build(name), cache) if cache_first else build(name)
    for step in steps:
        step(pipe)
    actual = result_of(name, pipe if cache_first else wrapper.enable_cache(pipe, cache), **STEPS | changes)
    return distance(actual, expected), wrapper.cache_summary(pipe) == summary


def assert_alike(results):
    for error, skips_alike in results:
        assert error < TOLERANCE and skips_alike


@pytest.mark.parametrize("layout", some_of(LAYOUTS, "U3", "R2", "C2xU2", "D2xU2"))
@pytest.mark.parametrize("kind", CACHES)
def test_each_cache(ranks, layout, kind):
    # A family for each cache, and another one in the next layout.
    name = list(FAMILIES)[(list(CACHES).index(kind) + LAYOUTS.index(layout) // 2) % 4]
    assert_alike(ranks.run(layout, _against_one_process, name, CACHES[kind], cache_first=kind != "dual-block"))


@pytest.mark.parametrize("layout", some_of(LAYOUTS, "U2"))
@pytest.mark.parametrize("name", sorted(CASES.keys() - unets.CASES.keys() - more.CASES.keys() - more.VARIANTS.keys()))
def test_every_pipeline(ranks, layout, name):
    cache = wrapper.DBCache(threshold=1e9, warmup_steps=0, max_continuous_cached_steps=1)
    assert_alike(ranks.run(layout, _against_one_process, name, cache, num_inference_steps=5))


@pytest.mark.parametrize("layout", ["C2", "U3"])
def test_a_batch_that_halves_midway(ranks, layout):
    assert_alike(ranks.run(layout, _against_one_process, "zimage", CACHES["dual-block"], cfg_truncation=0.5))


@pytest.mark.parametrize("layout", ["U2"])
@pytest.mark.parametrize("kind", ["first-block", "prune"])
def test_a_threshold_between_two_ranks_own_differences(ranks, layout, kind):
    one_decision = replace(CACHES[kind], last_blocks=3) if kind == "prune" else CACHES[kind]
    differences = sorted(ranks.run(layout, _own_difference, one_decision))
    assert differences[1] > 1.05 * differences[0]
    for weight in (0.1, 0.9):  # on either side of the whole sequence's difference
        cache = replace(one_decision, threshold=differences[0] + weight * (differences[1] - differences[0]))
        for error, skips_alike, skips_step_1 in ranks.run(layout, _with_half_disturbed, cache):
            assert error < TOLERANCE and skips_alike and skips_step_1 == (weight == 0.9)


def _disturb_half(pipe, step, timestep, tensors):
    tensors["latents"][:, 8:] += 1
    return tensors


_DISTURBED = {"callback_on_step_end": _disturb_half, "true_cfg_scale": 1.0}


def _own_difference(cache):
    with patch.object(skipping, "_sum_over", wraps=skipping._sum_over) as sum_over:
        cached_call("flux", wrapper.parallelize(build("flux")), cache, **_DISTURBED)
    change, size = sum_over.call_args_list[0].args[1]
    return float(change / size)


def _with_half_disturbed(cache):
    expected, summary = cached_call("flux", build("flux"), cache, **_DISTURBED)
    actual, ours = cached_call("flux", wrapper.parallelize(build("flux")), cache, **_DISTURBED)
    return distance(actual, expected), ours == summary, 1 in summary[0].skipped_steps


@pytest.mark.parametrize("layout", ["C2", "C2xU2"])
@pytest.mark.parametrize("kind", ["first-block", "prune"])
def test_sharded_branches_that_skip_different_blocks(ranks, layout, kind):
    for error, skips_alike, branches_differ in ranks.run(layout, _branches_apart, CACHES[kind]):
        assert error < TOLERANCE and skips_alike and branches_differ


def _branches_apart(cache):
    """The negative prompt keeps changing, so that only the other branch can skip."""

    def change_the_negative(pipe, step, timestep, tensors):
        return {"negative_prompt_embeds": -30 * tensors["negative_prompt_embeds"].sign()}

    arguments = {"callback_on_step_end": change_the_negative, "num_frames": 1}
    arguments["callback_on_step_end_tensor_inputs"] = ["negative_prompt_embeds"]
    pipe = build("wan", num_layers=4)
    for threshold in (0.05, 0.1, 0.2, 0.4, 0.8):
        expected, summary = cached_call("wan", pipe, cache := replace(cache, threshold=threshold), **arguments)
        if summary[0] != summary[1]:
            break
    actual, ours = cached_call("wan", wrapper.shard_weights(wrapper.parallelize(pipe)), cache, **arguments)
    return distance(actual, expected), ours == summary, summary[0] != summary[1]


def _offload_model(pipe):
    pipe.enable_model_cpu_offload(device=rank_process.world.device)


def _offload_groups(pipe):
    pipe.transformer.enable_group_offload(rank_process.world.device, num_blocks_per_group=2)


def _compile_blocks(pipe):
    torch._dynamo.reset()
    pipe.transformer.compile_repeated_blocks(fullgraph=True, backend="eager")


@pytest.mark.parametrize("layout", ["U2"])
@pytest.mark.parametrize("change", [_offload_model, _offload_groups, _compile_blocks, wrapper.shard_weights])
def test_with_offloading_compiled_blocks_and_shards(ranks, layout, change):
    assert_alike(ranks.run(layout, _against_one_process, "wan", CACHES["dual-block"], (wrapper.parallelize, change)))
