"""Caches on a plain pipeline, with no process group."""

import diffusers
import pytest
import torch

import wrapper
from harness.tensors import distance
from tests.parity import TOLERANCE, error_of
from tests.tiny import CASES, FAMILIES
from wrapper.cache.span import Span

ALWAYS = 1e9  # a threshold that every change is under


def run(name, pipe, **changes):
    return pipe(**CASES[name].call_arguments(pipe, **{"num_inference_steps": 8, **changes}))[0]


def skipped(pipe):
    return [branch.skipped_steps for branch in wrapper.cache_summary(pipe)]


@pytest.mark.parametrize("name", [*FAMILIES, "cogvideox", "mochi"])
def test_a_threshold_of_zero_and_disabling_give_the_stock_result(name):
    pipe = CASES[name].build()
    stock = run(name, pipe)
    for kind in (wrapper.FirstBlockCache, wrapper.DBCache, wrapper.BlockPrune):
        assert torch.equal(run(name, wrapper.enable_cache(pipe, kind(threshold=0))), stock)
        assert not any(skipped(pipe))
    assert not torch.equal(run(name, wrapper.enable_cache(pipe, wrapper.FirstBlockCache(threshold=ALWAYS))), stock)
    assert torch.equal(run(name, wrapper.disable_cache(pipe)), stock)
    assert type(wrapper.restore(pipe)) is CASES[name].pipeline_class


@pytest.mark.parametrize(
    ("cache", "steps", "blocks"),
    [
        (wrapper.FirstBlockCache(threshold=ALWAYS), (1, 2, 3, 4, 5, 6, 7), 3),
        (wrapper.DBCache(threshold=ALWAYS, first_blocks=1, last_blocks=1, warmup_steps=3), (3, 4, 5, 6, 7), 2),
        (wrapper.DBCache(threshold=ALWAYS, warmup_steps=0, max_cached_steps=2), (1, 2), 3),
        (wrapper.DBCache(threshold=ALWAYS, warmup_steps=0, max_continuous_cached_steps=2), (1, 2, 4, 5, 7), 3),
        (wrapper.BlockPrune(threshold=ALWAYS, first_blocks=0, last_blocks=1, warmup_steps=6), (6, 7), 3),
        (wrapper.TaylorSeer(interval=3, warmup_steps=2), (2, 3, 5, 6), 4),
        (wrapper.TaylorSeer(interval=1), (), 0),
    ],
)
def test_the_summary_says_what_really_ran(cache, steps, blocks):
    pipe, ran = wrapper.enable_cache(CASES["flux"].build(), cache), []
    for block in (*pipe.transformer.transformer_blocks, *pipe.transformer.single_transformer_blocks):
        block.attn.register_forward_hook(lambda *_: ran.append(None))
    run("flux", pipe)
    summaries = [tuple(vars(branch).values()) for branch in wrapper.cache_summary(pipe)]
    assert summaries == [(8, steps, 32, len(steps) * blocks)] * 2
    assert len(ran) == 2 * (32 - len(steps) * blocks)


@pytest.mark.parametrize("name", ["flux-controlnet", "chroma", "flux2-klein", "qwen", "wan-vace", "cogvideox", "mochi"])
def test_skipping_is_exact_when_nothing_changes(name):
    """A scheduler that stands still gives every step the same inputs, so a mix-up of streams or branches shows."""

    def predictions(pipe):
        seen = []

        def stand_still(model, args, kwargs):
            return args, kwargs | {"timestep": torch.ones_like(kwargs["timestep"])}

        pipe.transformer.register_forward_pre_hook(stand_still, with_kwargs=True)
        pipe.scheduler.step = lambda prediction, _, latents, **kwargs: (seen.append(prediction) or latents,)
        run(name, pipe, num_inference_steps=3)
        return seen

    expected = predictions(CASES[name].build())
    pipe = wrapper.enable_cache(CASES[name].build(), wrapper.TaylorSeer(interval=9, warmup_steps=1))
    actual = predictions(pipe)
    assert set(skipped(pipe)) == {(1, 2)}
    # A ControlNet still sees the real timestep, and its fresh residuals must reach the output.
    assert (distance(actual, expected) < TOLERANCE) != (name == "flux-controlnet")
    assert not (name == "flux-controlnet" and torch.equal(actual[1], actual[2]))


def test_a_taylor_series_follows_a_line_over_uneven_gaps():
    span = Span()
    for step in (1, 2, 5):
        span.learn(step, {}, {"stream": torch.tensor(3.0 * step + 1)}, order=2)
    assert span.predict(9, "stream") == 28


def test_each_expert_starts_afresh_and_so_does_a_batch_that_halves():
    cache = wrapper.FirstBlockCache(threshold=ALWAYS)
    experts, first_expert = wrapper.enable_cache(CASES["wan-two-experts"].build(), cache), []
    experts.transformer.register_forward_hook(lambda *_: first_expert.append(None))
    run("wan-two-experts", experts)
    assert 0 < len(first_expert) < 16
    assert skipped(experts) == [tuple(step for step in range(1, 8) if step != len(first_expert) // 2)] * 2

    halving = wrapper.enable_cache(CASES["zimage"].build(), cache)
    assert run("zimage", halving, cfg_truncation=0.5).isfinite().all()
    assert len(skipped(halving)[0]) == 6


def test_nothing_carries_over_even_after_an_exception():
    def fail(pipe, step, timestep, tensors):
        if step == 5:
            raise ValueError("Stop.")
        return tensors

    pipe = wrapper.enable_cache(CASES["wan"].build(), wrapper.DBCache(threshold=ALWAYS, warmup_steps=3))
    first = run("wan", pipe)
    error_of(run, "wan", pipe, seed=2, callback_on_step_end=fail)
    assert torch.equal(run("wan", pipe), first)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (wrapper.FirstBlockCache, {"threshold": -0.1}),
        (wrapper.FirstBlockCache, {"threshold": float("nan")}),
        (wrapper.DBCache, {"first_blocks": 0}),
        (wrapper.DBCache, {"taylor_order": 1.5}),
        (wrapper.BlockPrune, {"warmup_steps": None}),
        (wrapper.TaylorSeer, {"interval": 0}),
    ],
)
def test_settings_that_make_no_sense_are_refused_by_name(kind, settings):
    assert f"{kind.__name__}'s {next(iter(settings))} must be" in error_of(kind, **settings)


def test_other_mistakes_are_refused_before_anything_changes():
    pipe = CASES["flux"].build()
    assert "leave none of" in error_of(wrapper.enable_cache, pipe, wrapper.DBCache(first_blocks=3, last_blocks=1))
    assert "must be a wrapper.FirstBlockCache()" in error_of(wrapper.enable_cache, pipe, wrapper.FirstBlockCache)
    assert "has no step cache" in error_of(wrapper.cache_summary, pipe)
    pipe.transformer.enable_cache(diffusers.FirstBlockCacheConfig())
    assert "disable_cache()" in error_of(wrapper.enable_cache, pipe, wrapper.FirstBlockCache())
    assert type(pipe) is diffusers.FluxPipeline
