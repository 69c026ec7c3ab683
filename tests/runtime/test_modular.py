"""Modular pipelines, and CFG parallelism under diffusers' guiders."""

import inspect
from unittest.mock import patch

import diffusers
import pytest
import torch
from diffusers.guiders.guider_utils import BaseGuidance
from diffusers.guiders.magnitude_aware_guidance import MagnitudeAwareGuidance
from diffusers.hooks.smoothed_energy_guidance_utils import _apply_smoothed_energy_guidance_hook
from diffusers.modular_pipelines.wan.denoise import WanLoopDenoiser

import wrapper
from harness import ranks as rank_process
from harness.tensors import distance
from tests import catalogue
from tests.layouts import some_of
from tests.parity import TOLERANCE, assert_exact, counting_tokens, error_of, on_device, outcome
from tests.tiny import modular
from wrapper.sdxl.sdxl_xfuser import CONTROLNET_PLAN


def build(name, **replaced):
    return modular.build(name, **replaced).to(rank_process.world.device)


def call(name, pipe, **changes):
    with counting_tokens(pipe) as counts:
        return pipe(**on_device(modular.arguments(name, **changes))), counts


@pytest.mark.parametrize("layout", some_of(["U3", "R2", "C2", "C2xU2"], "C2"))
@pytest.mark.parametrize("name", modular.PIPELINES)
def test_parity(ranks, layout, name):
    results = ranks.run(layout, _parity, name)
    assert_exact(results, layout, slack=SLACK.get(name, 1.35))
    if layout == "C2":
        assert results[0][0].passes == PASSES.get(name, 0.5)


# SDXL's smallest map has four rows. In the others, the text or the audio stays whole.
SLACK = {"sdxl": 1.7, "krea2": 1.7, "hunyuan_video15": 1.7, "minimax_h3": 1.7, "cosmos": 1.7, "ltx2": 3}
PASSES = {"flux": 1, "minimax_h3": 1, "ltx2": 0.7}  # LTX-2 has a pair, and one or two branches more.


@pytest.mark.parametrize("layout", ["U3"])
@pytest.mark.parametrize("name", ["flux3", "pan2", "minimax_h3", "ltx2"])
def test_a_cache_skips_as_on_one_rank(ranks, layout, name):
    for error, skipped in ranks.run(layout, _cached, name):
        assert error < TOLERANCE and skipped > 0


def _cached(name):
    pipes, cache = (wrapper.parallelize(build(name)), build(name)), wrapper.FirstBlockCache(threshold=10)
    results = [call(name, wrapper.enable_cache(pipe, cache), num_inference_steps=4)[0] for pipe in pipes]
    return distance(*results), wrapper.cache_summary(pipes[0])[0].skipped_blocks


@pytest.mark.parametrize("layout", ["C2"])
def test_two_guiders_with_four_branches(ranks, layout):
    for wrapped in ranks.run(layout, _four_branches):
        assert wrapped.distance < TOLERANCE and wrapped.passes in (5 / 11, 6 / 11)  # One branch has fewer attentions.


def _four_branches():
    def result(pipe):
        guiders = [diffusers.LTX2Guidance(scale, 1.0, 2.0, 0.7, [1]) for scale in (3.0, 7.0)]
        pipe.update_components(guider=guiders[0], audio_guider=guiders[1])
        return call("ltx2", pipe)

    return outcome(result(wrapper.parallelize(build("ltx2"))), result(build("ltx2")))


def _parity(name):
    return [outcome(call(name, wrapper.parallelize(build(name))), call(name, build(name)))]


def test_every_block_whose_branches_are_split_is_among_those_pipelines():
    plans = filter(None, map(catalogue.plan_for, catalogue.run_models()))
    listed = {name for plan in plans for name in plan.pipelines if "modular_pipelines" in name}
    ran, set_state = set(), BaseGuidance.set_state

    def noting(*args, **kwargs):
        block = type(inspect.currentframe().f_back.f_locals["self"])
        ran.add(f"{block.__call__.__module__}.{block.__call__.__qualname__.partition('.')[0]}")
        return set_state(*args, **kwargs)

    with patch.object(BaseGuidance, "set_state", noting):
        for name in modular.PIPELINES:
            modular.build(name)(**modular.arguments(name))
    (left,) = listed - ran
    assert left.endswith("StableDiffusionXLControlNetLoopDenoiser") and left not in CONTROLNET_PLAN.pipelines


@pytest.mark.parametrize("layout", ["C2"])
def test_a_branch_whose_keys_are_kept_is_not_split_if_it_would_change_hands(ranks, layout):
    for wrapped, description in ranks.run(layout, _guided_at_first):
        assert_exact([[wrapped]], layout, slack=1.7)
        assert "keeps keys for each branch" in description


def _guided_at_first():
    stock, pipe = (build("qwen21", guider=diffusers.ClassifierFreeGuidance(3.0, stop=0.5)) for _ in range(2))
    return outcome(call("qwen21", wrapper.parallelize(pipe)), call("qwen21", stock)), wrapper.describe(pipe)


def _skipping(**settings):
    return diffusers.LayerSkipConfig([0], "transformer_blocks", **settings)


def _guiders():
    """Guidance begins in the second of four steps, so the number of branches changes."""
    scores = _skipping(skip_attention=False, skip_attention_scores=True, skip_ff=False)
    window = {"guidance_scale": 3.0, "start": 0.25}
    return {
        "adaptive": diffusers.AdaptiveProjectedGuidance(**window, adaptive_projected_guidance_momentum=-0.5),
        "auto": diffusers.AutoGuidance(**window, auto_guidance_config=_skipping(skip_attention=False), dropout=1.0),
        "zero star": diffusers.ClassifierFreeZeroStarGuidance(**window, zero_init_steps=0),
        "mix": diffusers.AdaptiveProjectedMixGuidance(**window, adaptive_projected_guidance_start_step=2),
        "magnitude": MagnitudeAwareGuidance(**window),
        "tangential": diffusers.TangentialClassifierFreeGuidance(**window),
        "smoothed": diffusers.SmoothedEnergyGuidance(
            **window, seg_guidance_config=diffusers.SmoothedEnergyGuidanceConfig([0], "transformer_blocks")
        ),
        "skip layer": diffusers.SkipLayerGuidance(
            **window, skip_layer_guidance_stop=0.8, skip_layer_config=_skipping(skip_attention=False)
        ),
        "perturbed": diffusers.PerturbedAttentionGuidance(
            **window, perturbed_guidance_stop=0.8, perturbed_guidance_config=scores
        ),
    }


@pytest.mark.parametrize("layout", some_of(["C2", "C2xU2", "R2"], "C2", "C2xU2"))
def test_guiders_with_one_to_three_branches_set_after_wrapping(ranks, layout):
    assert_exact(ranks.run(layout, _with_each_guider), layout)


def _with_each_guider():
    stock, pipe, outcomes = build("qwen"), wrapper.parallelize(build("qwen")), []
    for ours, theirs in zip(_guiders().values(), _guiders().values(), strict=True):
        pipe.update_components(guider=ours), stock.update_components(guider=theirs)
        outcomes.append(outcome(*(call("qwen", each, num_inference_steps=4) for each in (pipe, stock))))
    return outcomes


@pytest.mark.parametrize("layout", ["U2"])
def test_a_hook_that_needs_all_tokens_gets_them(ranks, layout):
    for error, description in ranks.run(layout, _smoothed):
        assert error < TOLERANCE and "SmoothedEnergyGuidanceHook needs all tokens" in description


def _smoothed():
    """The hook is set by hand, because diffusers' guider never counts its branches, and so never sets it."""

    def result(pipe):
        call("qwen", pipe)
        config = diffusers.SmoothedEnergyGuidanceConfig([0], "transformer_blocks")
        _apply_smoothed_energy_guidance_hook(pipe.transformer, config, 1.0)
        return call("qwen", pipe, height=64, width=64)[0]

    pipe = wrapper.parallelize(build("qwen"))
    return distance(result(pipe), result(build("qwen"))), wrapper.describe(pipe)


@pytest.mark.parametrize("layout", ["C2xU2"])
def test_a_cache_the_vae_shards_a_new_model_and_restore(ranks, layout):
    for distances, skipped, is_stock in ranks.run(layout, _features):
        assert max(distances) < TOLERANCE and skipped == [(2, 3), (2, 3)] and is_stock


def _features():
    def result(pipe):
        return call("wan", pipe, num_inference_steps=4, output="videos", output_type="pt")[0]

    stock, pipe = build("wan"), wrapper.parallelize(build("wan"))
    pipe.update_components(transformer=build("wan").transformer)
    for each in (stock, wrapper.shard_weights(wrapper.parallelize_vae(pipe))):
        wrapper.enable_cache(each, wrapper.DBCache(threshold=10, warmup_steps=2))
    cached = distance(result(pipe), result(stock))
    skipped = [branch.skipped_steps for branch in wrapper.cache_summary(pipe)]
    restored = distance(result(wrapper.restore(pipe)), result(build("wan")))
    return [cached, restored], skipped, type(pipe) is type(build("wan"))


class OwnDenoiser(WanLoopDenoiser):
    def __call__(self, *args, **kwargs):
        return super().__call__(*args, **kwargs)


@pytest.mark.parametrize("layout", ["C2"])
def test_a_loop_with_a_users_block_and_ranks_that_differ(ranks, layout):
    for own_block, guider, state in ranks.run(layout, _own_block_and_differences):
        assert_exact([[own_block]], layout)
        assert own_block.passes == 1 and "disagree on `guider`" in guider and "disagree on `state`" in state


def _own_block_and_differences():
    pipe, rank = wrapper.parallelize(build("wan")), rank_process.world.rank
    pipe._blocks.sub_blocks["denoise"].sub_blocks["denoise"].sub_blocks["denoiser"].__class__ = OwnDenoiser
    own_block = outcome(call("wan", pipe), call("wan", build("wan")))
    state = diffusers.modular_pipelines.PipelineState({"latents": torch.full((1, 4, 2, 10, 6), float(rank))})
    different_state = error_of(call, "wan", pipe, state=state)
    pipe.update_components(guider=diffusers.ClassifierFreeGuidance(3.0 + rank))
    return own_block, error_of(call, "wan", pipe), different_state
