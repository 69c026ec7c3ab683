"""`check_plan` on plans that are wrong in the ways that give no error when they run."""

from dataclasses import replace

import pytest
import torch

import wrapper
from tests.parity import error_of
from tests.tiny import CASES, FAMILIES
from tests.tiny.forwards import FORWARDS
from wrapper import LOCAL, Attend, Gather, Split
from wrapper.models import hunyuan_video, hunyuanimage
from wrapper.wan import wan_xfuser


def check(name, plan=None, pipe=None, **changes):
    pipe = pipe or CASES[name].build()
    return wrapper.check_plan(pipe, plan, **CASES[name].call_arguments(pipe, **changes))


@pytest.mark.parametrize("name", [*FAMILIES, "sdxl"])
def test_a_right_plan_passes_and_the_pipeline_is_left_as_it_was(name):
    pipe = CASES[name].build().to(torch.bfloat16 if name == "wan" else torch.float32)
    model = pipe.unet if name == "sdxl" else pipe.transformer
    before = type(pipe), model.forward, model.dtype
    assert "of stock on 2, 3, 4 and 5 ranks" in check(name, pipe=pipe)
    assert (type(pipe), model.forward, model.dtype) == before and not model._forward_pre_hooks


def test_local_attention_over_divided_keys_raises_wherever_it_runs():
    plan = replace(wan_xfuser.PLAN, attention={"blocks.*.attn1": LOCAL, "blocks.*.attn2": LOCAL})
    assert "attention['blocks.*.attn1'] is LOCAL, but its keys are this rank's part of video" in error_of(
        check, "wan", plan
    )


def test_local_attention_that_only_the_result_gives_away():
    plan = wrapper.Plan(
        inputs={"": {"hidden_states": Split("image"), "img_ids": Split("image", dim=-2)}},
        outputs={"": Gather("image")},
        attention={"transformer_blocks.*.attn": LOCAL, "single_transformer_blocks.*.attn": LOCAL},
    )
    message = error_of(check, "flux", plan)
    assert "differs is transformer_blocks.0.attn," in message and "Use Attend" in message


def test_a_model_that_counts_its_first_frames_tokens():
    """The plan is right for text to video."""
    inputs = {
        path: {key: rule for key, rule in rules.items() if key != 6}
        for path, rules in hunyuan_video.PLAN.inputs.items()
    }
    plan, forward = replace(hunyuan_video.PLAN, prepare=None, inputs=inputs), FORWARDS["hunyuan_video"]
    check("hunyuan_video", plan)
    message = error_of(wrapper.check_plan, forward.build(), plan, **forward.arguments)
    assert "differs is transformer_blocks.0.norm1," in message and "their position or their count" in message


def _forgets_the_mask(call):
    call.mask = None
    return call.across("image", "text")


def _with_attention(rule):
    attention = {path: own if own is LOCAL else rule for path, own in hunyuanimage.PLAN.attention.items()}
    return replace(hunyuanimage.PLAN, attention=attention)


def test_a_forgotten_mask_shows_even_if_the_prompt_has_no_padding():
    unpadded = {name: torch.ones(1, 7) for name in CASES["hunyuanimage"].arguments if "mask" in name}
    message = error_of(check, "hunyuanimage", _with_attention(_forgets_the_mask), **unpadded)
    assert "With more padding in encoder_attention_mask" in message and "Its mask does not follow" in message


def test_segments_in_the_wrong_order():
    assert "Check the order of the segments" in error_of(
        check, "hunyuanimage", _with_attention(Attend("text", "image"))
    )


def test_weights_of_zero_hide_nothing():
    pipe = CASES["hunyuanimage"].build()
    torch.nn.init.zeros_(pipe.transformer.proj_out.weight)
    assert "such as proj_out.weight were zero" in check("hunyuanimage", pipe=pipe)
    assert "is off by" in error_of(check, "hunyuanimage", _with_attention(_forgets_the_mask), pipe)
    assert not pipe.transformer.proj_out.weight.any()


def _on_the_first_rank_only(value, layout):
    return layout.gather(value, "video") if layout.grid.ranks.rank == 0 else value


@pytest.mark.parametrize(
    ("outputs", "expected"),
    [
        ({"proj_out": Gather("video")}, "a value for each token is still whole"),
        ({"rope": Split("video"), "proj_out": lambda value, layout: layout.gather(value, "video").flip(1)}, "proj_out"),
        ({**wan_xfuser.PLAN.outputs, "": lambda output, layout: (-output[0],)}, "Every module is right"),
        ({"rope": Split("video"), "norm_out": _on_the_first_rank_only, "proj_out": Gather("video")}, "The ranks make"),
    ],
)
def test_other_faults_end_in_an_error_and_never_hang(outputs, expected):
    assert expected in error_of(check, "wan", replace(wan_xfuser.PLAN, outputs=outputs))


def test_what_cannot_be_checked_is_refused():
    offloaded = CASES["wan"].build()
    offloaded.enable_model_cpu_offload(device="cpu")
    assert "needs whole weights" in error_of(check, "wan", pipe=offloaded)
    misspelt = replace(wan_xfuser.PLAN, pipelines=("diffusers.pipeline.wan",))
    for function in (check, wrapper.parallelize_model, wrapper.register_plan):
        first = {check: "wan", wrapper.register_plan: torch.nn.Identity}.get(function, torch.nn.Identity())
        assert "'diffusers.pipeline.wan', which is no module" in error_of(function, first, misspelt)
