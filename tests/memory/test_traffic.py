"""What reaches a card that has room for 0.6 of a model in the real ones' proportions."""

import pytest
import torch
from peft import LoraConfig

import wrapper
from benchmarks import streaming
from harness.tensors import distance
from tests.memory import placed
from tests.memory.placed import only_weights_count
from tests.parity import TOLERANCE, insisting_on, result_of
from wrapper.memory.placement import placing_of

pytestmark = [pytest.mark.simulated, pytest.mark.parametrize("layout", ["U2"])]


@pytest.mark.parametrize(("family", "most"), [("qwen", 0.25), ("flux", 0.37)])
def test_a_step_takes_in_little_and_from_locked_pages(ranks, layout, family, most, tmp_path):
    (stock := streaming.build(family, 64)).save_pretrained(tmp_path)
    expected, weights = stock(**_call(family))[0], streaming.weights_of(stock)
    for step, output in ranks.run(layout, _one_step, family, tmp_path, weights):
        assert 0 < step.total < most * weights and step.locked > 0.9 * step.total
        assert distance(output, expected) < TOLERANCE


def _call(family):
    return streaming.arguments(family, 0, 32, 2) | {"negative_prompt": None}


@only_weights_count()
def _one_step(family, folder, weights):
    step, output = streaming.traffic_of_a_step(streaming.load(folder, streaming.LIMIT * weights), _call(family))
    return step, output.cpu()


def test_a_second_call_moves_neither_the_blocks_nor_the_modulations_weights(ranks, layout, folders):
    for first, second, weights in ranks.run(layout, _two_calls, folders("qwen")):
        assert first > 0.6 * weights and second < 0.1 * weights


@only_weights_count()
def _two_calls(folder):
    pipe, totals = placed.load("qwen", folder, "modulation ahead"), []
    with streaming.traffic() as so_far:
        for _ in range(2):
            before = so_far().total
            result_of("qwen", pipe)
            totals.append(so_far().total - before)
    return *totals, sum(weight.nbytes for weight in pipe.transformer.transformer_blocks.parameters())


def test_where_pages_cannot_be_locked_blocks_pass_through_the_ring(ranks, layout, folders):
    for step, error, description in ranks.run(layout, _unlocked, folders("qwen")):
        assert step.locked == 0 < step.total and error < TOLERANCE and "not page-locked" in description


@only_weights_count()
def _unlocked(folder):
    from harness.card import driver

    with driver.changed(can_lock=False), streaming.traffic() as so_far:
        pipe, before = placed.load("qwen", folder, "streamed"), so_far()
        error = distance(result_of("qwen", pipe), result_of("qwen", placed.build("qwen")))
        step = streaming.Traffic(*(late - early for early, late in zip(before, so_far(), strict=True)))
    return step, error, wrapper.describe(pipe)


def _other_timesteps(pipe, step, timestep, tensors):
    pipe.scheduler.timesteps[step + 1 :] *= 0.9
    return tensors


def _edited_modulation(pipe, step, timestep, tensors):
    pipe.transformer.transformer_blocks[1].img_mod[1].weight.data[5] += 0.5
    return tensors


def _with_a_lora(pipe):
    torch.manual_seed(0)
    pipe.transformer.add_adapter(LoraConfig(r=2, target_modules=["img_mod.1", "linear_1"]))
    for name, weight in pipe.transformer.named_parameters():
        if "lora" in name:
            weight.data.fill_(0.1)


def _hooked_midway(pipe, step, timestep, tensors):
    return (step == 0 and _with_a_hook(pipe)) or tensors


def _with_a_hook(pipe):
    pipe.transformer.transformer_blocks[2].txt_mod[1].register_forward_hook(
        wrapper.tokenwise(lambda *given: 2 * given[2])
    )


def test_modulation_that_is_computed_ahead_follows_whatever_was_not_foreseen(ranks, layout, folders):
    for errors, was_ahead in ranks.run(layout, _unforeseen, folders("qwen")):
        assert max(errors) < TOLERANCE and was_ahead == [True] * 8 + [False], errors


@only_weights_count()
def _unforeseen(folder):
    pipes, errors, was_ahead = (placed.load("qwen", folder, "streamed"), placed.build("qwen")), [], []

    def compare(change=lambda _: None, **call):
        results = [change(pipe) or result_of("qwen", pipe, **call) for pipe in pipes]
        errors.append(distance(*results))
        was_ahead.append(placing_of(pipes[0]).placement.modulates_ahead)

    compare(callback_on_step_end=_other_timesteps)
    compare(callback_on_step_end=_edited_modulation)
    compare(num_images_per_prompt=2)
    with insisting_on("lanes"):
        compare()
    compare(_with_a_lora)
    compare(attention_kwargs={"scale": 0.5})
    compare(lambda pipe: pipe.disable_lora())
    compare(callback_on_step_end=_hooked_midway)
    compare()
    return errors, was_ahead


def test_the_second_expert_begins_to_arrive_while_the_first_runs(ranks, layout, folders):
    for early, error in ranks.run(layout, _before_the_switch, folders("wan-two-experts")):
        assert early[0] and not early[-1] and error < TOLERANCE


@only_weights_count()
def _before_the_switch(folder):
    def look(pipe, step, timestep, tensors):
        seen.append([next(block.parameters()).is_cuda for block in pipe.transformer_2.blocks])
        return tensors

    name, seen = "wan-two-experts", []
    result = result_of(name, placed.load(name, folder, "in turn"), callback_on_step_end=look)
    return seen[0], distance(result, result_of(name, placed.build(name)))
