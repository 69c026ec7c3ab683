"""Lanes and unequal shares give the stock result, with everything that a user may add."""

import threading
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch

import wrapper
from harness import ranks as rank_process
from harness.tensors import distance
from tests.layouts import some_of
from tests.memory import placed
from tests.parity import TOLERANCE, build, call, error_of, outcome, parity, result_of, stock_call
from tests.runtime.test_changes import _lora_weights
from tests.tiny import CASES
from wrapper.costs import Link
from wrapper.distributed.lanes import Lanes
from wrapper.distributed.mesh import current_mesh
from wrapper.runtime.features import setup_of

UNEQUAL = (3, 1, 2, 2)
LARGE = {"grid": (13, 9)}
MAIN = ["flux-controlnet", "qwen", "wan", "zimage-controlnet"]


def exchanges_of(pipe):
    return {exchange for exchange, _ in setup_of(pipe).report.exchanges}


@pytest.mark.parametrize("layout", ["U2", "R2", "U3", "U2xR2", "C2xU2"])
@pytest.mark.parametrize("name", MAIN)
def test_each_family_in_lanes_with_heads_that_do_not_divide(ranks, layout, name):
    ranks.exchange = "lanes"
    for result, exchanges in ranks.run(layout, _compared, name, LARGE, heads=3):
        assert result.distance < TOLERANCE and exchanges == {"lanes"}
        assert result.work < 1.6 / rank_process.replica_size(layout)


def _compared(name, changes, **settings):
    pipe = wrapper.parallelize(build(name, **settings))
    result = outcome(call(name, pipe, **changes), stock_call(name, settings or None, **changes))
    return result, exchanges_of(pipe)


@pytest.mark.parametrize("layout", ["U2"])
@pytest.mark.parametrize("name", some_of(sorted(CASES), "chroma", "wan-animate", "zimage-omni", "sdxl", "qwen-edit"))
def test_every_pipeline_with_unequal_shares_and_any_lanes_that_its_plan_allows(ranks, layout, name):
    ranks.exchange, ranks.shares = "lanes", (2, 1)
    (fast,), (slow,) = ranks.run(layout, parity, name)
    assert max(fast.distance, slow.distance) < TOLERANCE and slow.work < fast.work


@pytest.mark.parametrize("layout", ["U3", "C2xU2"])
@pytest.mark.parametrize("name", ["flux", "qwen", "wan", "zimage"])
def test_the_work_follows_the_shares_under_every_exchange(ranks, layout, name):
    ranks.shares = UNEQUAL
    results = ranks.run(layout, parity, name, [{"grid": (21, 19)}], exchanges=["packed", "overlapped", "lanes"])
    expected = [3 / 6, 1 / 6, 2 / 6] if layout == "U3" else [3 / 8, 1 / 8, 2 / 8, 2 / 8]
    for outcomes, share in zip(results, expected, strict=True):
        assert all(item.distance < TOLERANCE and item.work == pytest.approx(share, abs=0.06) for item in outcomes)


@pytest.mark.parametrize("layout", ["U2", "U3"])
@pytest.mark.parametrize("name", ["qwen", "zimage"])
def test_padded_prompts_and_another_backend(ranks, layout, name):
    ranks.exchange = "lanes"
    for errors, exchanges in ranks.run(layout, _masked, name):
        assert max(errors) < TOLERANCE and exchanges == {"lanes"}


def _masked(name):
    from tests.qwen.test_qwen_xfuser import TestQwen
    from tests.zimage.test_zimage_xfuser import TestZImage

    batch = {"qwen": TestQwen, "zimage": TestZImage}[name].batch | LARGE
    pipe, (stock, _) = wrapper.parallelize(build(name)), stock_call(name, **batch)
    errors = [distance(result_of(name, pipe, **batch), stock)]
    for module in pipe.transformer.modules():
        if hasattr(module, "processor"):
            module.processor._attention_backend = "_native_math"
    with patch("wrapper.attention.kernels.attend_partly", side_effect=AssertionError):
        return [*errors, distance(result_of(name, pipe, **batch), stock)], exchanges_of(pipe)


@pytest.mark.parametrize("layout", ["U2"])
@pytest.mark.parametrize("shares", [None, (2, 1)])
def test_a_scaled_lora_a_cache_and_autocast(ranks, layout, shares):
    ranks.exchange, ranks.shares = "lanes", shares
    for errors, summaries, exchanges, dtypes in ranks.run(layout, _with_features):
        assert max(errors) < TOLERANCE and exchanges == {"lanes"} and dtypes == {torch.bfloat16}
        assert all(ours == stock and 0 < ours[0].skipped_blocks < ours[0].blocks for ours, stock in summaries)


def _with_features():
    pipes, errors, summaries, dtypes = [wrapper.parallelize(placed.build("flux")), placed.build("flux")], [], [], set()
    arguments = {"joint_attention_kwargs": {"scale": 0.5}, "num_inference_steps": 6, **LARGE}
    for pipe in pipes:
        pipe.load_lora_weights(_lora_weights("flux", 0))
    for cache in (wrapper.FirstBlockCache(threshold=0.5), wrapper.BlockPrune(threshold=0.3, warmup_steps=1)):
        with torch.inference_mode():
            errors.append(
                distance(*(result_of("flux", wrapper.enable_cache(pipe, cache), **arguments) for pipe in pipes))
            )
        summaries.append([wrapper.cache_summary(pipe) for pipe in pipes])
    pipes[0].transformer.proj_out.register_forward_hook(wrapper.tokenwise(lambda *given: dtypes.add(given[2].dtype)))
    with torch.autocast(rank_process.world.device.type, torch.bfloat16):
        result_of("flux", pipes[0])
    return errors, summaries, exchanges_of(pipes[0]), dtypes


@pytest.mark.parametrize("layout", ["U2"])
def test_streamed_blocks_are_copied_once_for_both_lanes(ranks, layout, tmp_path):
    placed.build("qwen").save_pretrained(tmp_path)
    ranks.exchange = "lanes"
    for errors, copies, streamed, graphs, exchanges in ranks.run(layout, _placed, tmp_path):
        assert max(errors) < TOLERANCE and exchanges == {"lanes"}
        assert copies == 2 * streamed > 0 and graphs == 2  # two forwards, and a graph for each lane


@placed.only_weights_count()
def _placed(folder):
    from wrapper.memory import streaming

    pipe, graphs = placed.load("qwen", folder, "modulation ahead"), []
    arguments = {"negative_prompt_embeds": None, "negative_prompt_embeds_mask": None, "num_inference_steps": 2, **LARGE}
    stock = result_of("qwen", placed.build("qwen"), **arguments)
    errors = [distance(result_of("qwen", pipe, **arguments), stock)]
    placed.lowered(pipe, "streamed")
    with patch.object(streaming.Streamer, "_start", autospec=True, side_effect=streaming.Streamer._start) as copy:
        errors.append(distance(result_of("qwen", pipe, **arguments), stock))
    torch.compiler.reset()
    pipe.transformer.compile_repeated_blocks(
        fullgraph=True, dynamic=False, backend=lambda graph, _: graphs.append(0) or graph
    )
    with rank_process.untraced():
        errors.append(distance(result_of("qwen", pipe, **arguments), stock))
    return errors, copy.call_count, placed.placing_of(pipe).placement.streamed_blocks, len(graphs), exchanges_of(pipe)


OBSTACLES = {
    "must run once": lambda pipe: pipe.transformer.transformer_blocks[0].ff.register_forward_hook(lambda *_: None),
    "has hooks in it": lambda pipe: pipe.transformer.enable_group_offload(
        rank_process.world.device, num_blocks_per_group=1
    ),
    "compiled as a whole": lambda pipe: pipe.transformer.compile(backend="eager"),
    "are sharded": wrapper.shard_weights,
}


@pytest.mark.parametrize("layout", ["U2"])
@pytest.mark.parametrize("reason", OBSTACLES)
def test_what_rules_lanes_out_is_named(ranks, layout, reason):
    ranks.exchange = "lanes"
    for error, description in ranks.run(layout, _obstructed, reason):
        assert error < TOLERANCE and reason in description and "the lanes exchange" not in description


def _obstructed(reason):
    OBSTACLES[reason](pipe := wrapper.parallelize(build("flux")))
    with rank_process.untraced():
        return distance(result_of("flux", pipe), stock_call("flux")[0]), wrapper.describe(pipe)


@pytest.mark.parametrize("layout", ["U2"])
def test_a_slow_link_chooses_lanes_and_an_error_in_one_leaves_nothing_behind(ranks, layout):
    ranks.exchange = None
    for exchanges, messages, error in ranks.run(layout, _on_three_links):
        assert exchanges == [{"packed"}, {"overlapped"}, {"lanes"}]
        assert messages == ["MainThread", "dit-wrapper lane_0"] and error < TOLERANCE


def _on_three_links():
    pipe, mesh, exchanges, messages = wrapper.parallelize(build("flux")), current_mesh(), [], []
    # With so few tokens a second lane doubles the work, so only the slowest link makes up for it.
    for bandwidth in (1e12, 1e5, 1e3):
        slow = replace(mesh.replica_grid, link=Link(1e-5, bandwidth), speeds=(1e7, 1e7))
        with patch.object(mesh, "replica_grid", slow):
            result_of("flux", pipe, **LARGE)
        exchanges.append(exchanges_of(pipe))
    mesh.choose_exchange("lanes")
    for thread in ("MainThread", "dit-wrapper lane_0"):

        @wrapper.tokenwise
        def fail(*_, thread=thread):
            if threading.current_thread().name == thread:
                raise ValueError(thread)

        with pipe.transformer.transformer_blocks[0].ff.register_forward_hook(fail):
            messages.append(error_of(result_of, "flux", pipe))
    return exchanges, messages, distance(result_of("flux", pipe), stock_call("flux")[0])


@pytest.mark.parametrize("counts", [(1, 2), (2, 1)])
def test_lanes_that_are_out_of_step_raise(counts):
    lanes = Lanes()
    functions = [
        lambda lane=lane: [lanes.combine(lane, 0, list) for _ in range(counts[lane])] for lane in range(len(counts))
    ]
    with pytest.raises(wrapper.PlanError, match="different transfers"):
        lanes.run(functions)
