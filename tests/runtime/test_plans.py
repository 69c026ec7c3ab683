"""Users' own plans, and plans from diffusers' `_cp_plan`."""

from dataclasses import replace
from unittest.mock import patch

import diffusers
import pytest
import torch

import wrapper
from harness.tensors import distance, noise
from tests.parity import TOLERANCE, assert_exact, build, compare, error_of, forward_arguments, on_device
from wrapper import LOCAL, Attend, Gather, Split
from wrapper.plans.from_diffusers import plan_from_diffusers
from wrapper.plans.registry import import_models, registered_plan
from wrapper.wan.wan_xfuser import PLAN


class OnlyATransformer(diffusers.DiffusionPipeline):
    def __init__(self, transformer):
        self.register_modules(transformer=transformer)


def _pan2():
    torch.manual_seed(0)
    model = diffusers.PAN2Transformer3DModel(
        in_channels=4, out_channels=4, num_attention_heads=3, attention_head_dim=8, num_layers=2, num_refiner_layers=1,
        text_embed_dim=16, rope_axes_dim=(2, 2, 4),
    )  # fmt: skip
    arguments = on_device((noise(1, 4, 1, 10, 6), torch.tensor([500.0]), noise(1, 7, 16)))
    return model.to(arguments[0].device), arguments


@pytest.mark.parametrize("layout", ["U3", "C2xU2"])
def test_a_registered_plan_replaces_ours_and_holds_for_subclasses(ranks, layout):
    for error, video_tokens, text_tokens in ranks.run(layout, _with_a_registered_plan):
        assert error < TOLERANCE and video_tokens <= 5 and text_tokens == 7


@torch.no_grad()
def _with_a_registered_plan():
    def keep_text_whole(model, arguments, layout):  # Our own plan divides it.
        layout.define("text", 7, whole=True)

    model, arguments = _pan2()
    model.__class__ = type("Finetune", (type(model),), {})
    expected = model(*arguments).sample
    ours = registered_plan(model)
    wrapper.register_plan(diffusers.PAN2Transformer3DModel, replace(ours, prepare=keep_text_whole))
    wrapper.parallelize(OnlyATransformer(model))
    wrapper.register_plan(diffusers.PAN2Transformer3DModel, ours)
    outputs = []
    model.transformer_blocks[0].register_forward_hook(wrapper.tokenwise(lambda *call: outputs.extend(call[2])))
    return distance(model(*arguments).sample, expected), *(tokens.shape[1] for tokens in outputs[-2:])


WRONG_PLANS = [
    ({"inputs": {"blokcs.*": {"hidden_states": Split("video")}}}, "inputs['blokcs.*']"),
    (
        {"inputs": {"blocks.*": {"hiden_states": Split("video")}}},
        "inputs['blocks.*'] names the argument 'hiden_states'",
    ),
    ({"inputs": {"blocks.*": {"hidden_states": Split("video", dim=0)}}}, "inputs['blocks.*']['hidden_states']"),
    ({"inputs": {"blocks.*": {"hidden_states": Split("video", dim=2)}}}, "inputs['blocks.*']['hidden_states']"),
    ({"inputs": {"blocks.*": {"hidden_states": Split("video", dim=5)}}}, "inputs['blocks.*']['hidden_states']"),
    ({"outputs": {"rope": Split("video", dim=2), "proj_out": Gather("video")}}, "outputs['rope']"),
    ({"outputs": {"rope": Split("video"), "proj_out": Gather("video", dim=0)}}, "outputs['proj_out']"),
    (
        {"outputs": {"rope": Split("video"), "proj_out": Gather("film")}},
        "outputs['proj_out'] needs the length of 'film'",
    ),
    ({"outputs": {"rope": Split("video"), "final": Gather("video")}}, "outputs['final']"),
    ({"outputs": {"rope": Split("video")}}, "gather nothing"),
    ({"attention": {"blocks.*.attn2": LOCAL}}, "no entry for 'blocks.0.attn1'"),
    ({"attention": {**PLAN.attention, "blocks.*.ffn": Attend("video")}}, "attention['blocks.*.ffn']"),
    ({"attention": {**PLAN.attention, "blocks.*.attn2": Attend("video")}}, "attention['blocks.*.attn2']"),
    ({"attention": {**PLAN.attention, "blocks.*.attn1": Attend("film")}}, "attention['blocks.*.attn1']"),
    ({"guidance": wrapper.Batched("latents")}, "guidance names the argument 'latents'"),
]


@pytest.mark.parametrize("layout", ["U2"])
def test_a_wrong_plan_gets_an_error_that_names_the_entry(ranks, layout):
    for messages in ranks.run(layout, _wrong_plans):
        for message, (_, expected) in zip(messages, WRONG_PLANS, strict=True):
            assert expected in message


@torch.no_grad()
def _wrong_plans():
    pipe = build("wan")
    args, kwargs = forward_arguments("wan", pipe)

    def use(plan):
        wrapper.parallelize(pipe, plan).transformer(*args, **kwargs)

    return [error_of(use, replace(PLAN, **changes)) for changes, _ in WRONG_PLANS]


def test_what_is_not_a_plan_is_refused():
    assert "must be a wrapper.Plan" in error_of(wrapper.parallelize, OnlyATransformer(None), {"inputs": {}})
    assert "a model's class and a Plan" in error_of(wrapper.register_plan, "WanTransformer3DModel", PLAN)


def test_an_unknown_model_is_refused_with_the_remedy_whatever_its_name():
    lookalike = type("FluxTransformer2DModel2", (torch.nn.Identity,), {"__module__": "torch.nn"})
    message = error_of(wrapper.parallelize, OnlyATransformer(lookalike()))
    assert "no plan for FluxTransformer2DModel2" in message
    assert "README lists the supported models" in message and "wrapper.check_plan" in message


@pytest.mark.parametrize("layout", ["U2"])
def test_a_cp_plan_that_cannot_be_exact_is_refused(ranks, layout):
    for joint, inside_blocks, two_sequences in ranks.run(layout, _inexact_cp_plans):
        assert "attends over text and tokens together" in joint and "plan=" in joint
        assert "HeliosTransformer3DModel" in inside_blocks and "inside a block" in inside_blocks
        assert "`audio_hidden_states` is a second token sequence" in two_sequences


def _inexact_cp_plans():
    model, arguments = _pan2()
    wrapper.parallelize(OnlyATransformer(model), plan_from_diffusers(model))
    with torch.device("meta"):
        others = diffusers.HeliosTransformer3DModel(num_layers=1), diffusers.LTX2VideoTransformer3DModel(num_layers=1)
    return error_of(model, *arguments), *(error_of(plan_from_diffusers, other) for other in others)


@pytest.mark.parametrize("layout", ["U3"])
def test_a_cp_plan_with_a_timestep_for_each_token(ranks, layout):
    assert max(ranks.run(layout, _per_token_timesteps)) < TOLERANCE


@torch.no_grad()
def _per_token_timesteps():
    pipe = build("ltx")
    args, kwargs = forward_arguments("ltx", pipe)
    kwargs["timestep"] = on_device(1000 * noise(*kwargs["hidden_states"].shape[:2]).sigmoid())
    expected = pipe.transformer(*args, **kwargs)
    with patch("wrapper.wrapping.division.registered_plan", return_value=None):  # As for a model that we do not know.
        return distance(wrapper.parallelize(pipe).transformer(*args, **kwargs), expected)


@wrapper.tokenwise
class NarrowerBlock(diffusers.models.transformers.transformer_qwenimage.QwenImageTransformerBlock):
    """Like the blocks of Nunchaku's subclass, it lacks an argument that the plan names."""

    def forward(self, hidden_states, encoder_hidden_states, temb, image_rotary_emb, **kwargs):
        return super().forward(hidden_states, encoder_hidden_states, None, temb, image_rotary_emb)


@pytest.mark.parametrize("layout", ["U2"])
def test_a_plan_holds_for_blocks_that_are_subclassed_with_fewer_arguments(ranks, layout):
    assert_exact(ranks.run(layout, _narrower_blocks), layout)


def _narrower_blocks():
    stock, wrapped = build("qwen"), build("qwen")
    for block in wrapped.transformer.transformer_blocks:
        block.__class__ = NarrowerBlock
    return [compare("qwen", stock, wrapper.parallelize(wrapped))]


def test_a_model_that_the_installed_diffusers_lacks_leaves_the_others(tmp_path, monkeypatch):
    (tmp_path / "too_new.py").write_text("from diffusers import ModelOfNextYear")
    (tmp_path / "broken.py").write_text("import a_package_that_is_not_installed")
    monkeypatch.syspath_prepend(tmp_path)
    assert import_models("too_new", "wrapper.flux.flux1") == (diffusers.FluxTransformer2DModel,)
    with pytest.raises(ImportError):
        import_models("broken")
