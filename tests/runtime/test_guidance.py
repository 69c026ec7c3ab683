"""CFG parallelism over calls in a row, and what happens when a pipeline does not behave as predicted."""

from dataclasses import replace
from unittest.mock import patch

import diffusers
import pytest
import torch
from diffusers.callbacks import PipelineCallback
from diffusers.hooks import HookRegistry, ModelHook

import wrapper
from harness.tensors import distance, noise
from tests.parity import TOLERANCE, assert_exact, build, call, compare, error_of, forward_arguments, parity
from tests.tiny.parts import WIDTH
from wrapper.runtime import adapter
from wrapper.wan import wan_xfuser


@pytest.mark.parametrize("layout", ["C2"])
@pytest.mark.parametrize("name", ["flux", "flux-kontext", "chroma", "flux2-klein", "qwen", "qwen21", "wan-two-experts"])
def test_each_half_makes_half_of_the_calls_and_the_result_is_identical(ranks, layout, name):
    for (outcome,) in ranks.run(layout, parity, name):
        assert (outcome.distance, outcome.passes) == (0, 0.5)


class StopGuidance(PipelineCallback):
    tensor_inputs = ("latents", "prompt_embeds")

    def callback_fn(self, pipe, step, timestep, tensors):
        assert "prompt_embeds" in tensors
        if step == 1:
            pipe._guidance_scale = 1.0
        return tensors


@pytest.mark.parametrize("layout", ["C2", "C2xU2"])
def test_guidance_turned_off_midway(ranks, layout):
    calls = [{"callback_on_step_end": StopGuidance(), "num_inference_steps": 4}]
    assert_exact(ranks.run(layout, parity, "wan", calls), layout)


@pytest.mark.parametrize("layout", ["C2"])
def test_a_scale_with_no_negative_prompt_leaves_no_rank_idle(ranks, layout):
    assert_exact(ranks.run(layout, parity, "flux", [{"negative_prompt": None}]), layout)


@pytest.mark.parametrize("layout", ["C2xU2"])
@pytest.mark.parametrize("name", ["flux-kontext", "flux-controlnet"])
@pytest.mark.parametrize("predicted", [True, False])
def test_a_wrong_prediction_costs_only_time(ranks, layout, name, predicted):
    assert_exact(ranks.run(layout, _mispredict, name, predicted))


def _mispredict(name, predicted):
    with patch.object(adapter, "is_guided", return_value=predicted):
        return parity(name, [{"true_cfg_scale": 1.0 if predicted else 3.0}])


@pytest.mark.parametrize("layout", ["C2"])
def test_a_callback_may_call_the_transformer(ranks, layout):
    assert max(ranks.run(layout, _preview)) < TOLERANCE


def _preview():
    pipe = build("wan")
    args, kwargs = forward_arguments("wan", pipe)

    def callback(pipe, step, timestep, tensors):
        return {"latents": tensors["latents"] + pipe.transformer(*args, **kwargs)[0]}

    expected, _ = call("wan", pipe, callback_on_step_end=callback)
    return distance(call("wan", wrapper.parallelize(pipe), callback_on_step_end=callback)[0], expected)


class OwnLoop(diffusers.WanPipeline):
    """Reads its first result before the second call, and never steps the scheduler."""

    @torch.no_grad()
    def __call__(self, **_):
        latents = torch.randn(1, 4, 2, 6, 10).to(self.device)
        for timestep in torch.tensor([[900.0], [400.0]], device=self.device):
            for seed, scale in enumerate((-0.3, 0.1)):
                text = noise(1, 7, WIDTH, seed=seed).to(self.device)
                latents = latents + scale * self.transformer(latents, timestep, text).sample
        return (latents,)


class Inherits(diffusers.WanPipeline):
    pass


class PassesOn(diffusers.WanPipeline):
    def __call__(self, *args, **kwargs):
        return super().__call__(*args, **kwargs | {"guidance_scale": 2.5})


class PassesOnTwice(PassesOn):
    def __call__(self, prompt, **kwargs):
        return super().__call__(prompt + "!", **kwargs)


class NamesItsBase(diffusers.WanPipeline):
    def __call__(self, *args, **kwargs):
        return diffusers.WanPipeline.__call__(self, *args, **kwargs)


@pytest.mark.parametrize("layout", ["C2", "C2xU2"])
@pytest.mark.parametrize("subclass", [OwnLoop, Inherits, PassesOn, PassesOnTwice, NamesItsBase])
def test_pipeline_subclasses(ranks, layout, subclass):
    results = ranks.run(layout, _subclass, subclass)
    assert_exact(results, layout)
    assert results[0][0].passes == (1 if subclass in (OwnLoop, NamesItsBase) else 0.5)


def _subclass(subclass):
    stock, wrapped = build("wan"), build("wan")
    stock.__class__ = wrapped.__class__ = subclass
    return [compare("wan", stock, wrapper.parallelize(wrapped))]


@pytest.mark.parametrize("layout", ["C2"])
@pytest.mark.parametrize("subclass", [PassesOn, NamesItsBase])
def test_a_subclass_with_the_parallel_vae_and_a_preview_on_one_rank(ranks, layout, subclass):
    assert_exact(ranks.run(layout, _subclass_with_preview, subclass))


def _subclass_with_preview(subclass):
    def preview(pipe, step, timestep, tensors):
        pipe.vae.decode(tensors["latents"])
        return tensors

    stock, wrapped = build("wan"), build("wan")
    stock.__class__ = wrapped.__class__ = subclass
    wrapper.parallelize_vae(wrapper.parallelize(wrapped))
    callback = preview if torch.distributed.get_rank() == 0 else None
    return [compare("wan", stock, wrapped, callback_on_step_end=callback, output_type="pt", num_frames=1)]


@wrapper.tokenwise
class LearnsFromTheFirstForward(ModelHook):
    """As group offloading does when it has streams, which need a card."""

    def post_forward(self, module, output):
        module.first_forward_was_real = bool(output[0].isfinite().all())
        module._diffusers_hook.remove_hook("lazy_prefetch_group_offloading")
        return output


@pytest.mark.parametrize("layout", ["C2"])
def test_no_rank_passes_by_the_forward_from_which_offloading_learns(ranks, layout):
    for wrapped, has_learnt in ranks.run(layout, _learning):
        assert has_learnt and wrapped.distance < TOLERANCE and wrapped.passes == 0.75


def _learning():
    pipe = wrapper.parallelize(build("wan"))
    registry = HookRegistry.check_if_exists_or_initialize(pipe.transformer)
    registry.register_hook(LearnsFromTheFirstForward(), "lazy_prefetch_group_offloading")
    return compare("wan", build("wan"), pipe), pipe.transformer.first_forward_was_real


@pytest.mark.parametrize("layout", ["C2"])
def test_a_plan_that_mispredicts_the_output_is_refused_and_leaves_no_trace(ranks, layout):
    for message, recovered in ranks.run(layout, _wrong_shape):
        assert "guidance expects" in message
        assert_exact([[recovered]], layout)


def _wrong_shape():
    pipe = build("wan")
    wrapper.parallelize(pipe, replace(wan_xfuser.PLAN, guidance=wrapper.TwoCalls(lambda *_: (1, 2, 3))))
    message = error_of(call, "wan", pipe)
    assert "step" not in vars(pipe.scheduler)
    return message, compare("wan", build("wan"), wrapper.parallelize(pipe, wan_xfuser.PLAN))
