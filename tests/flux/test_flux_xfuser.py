import pytest
import torch

import wrapper
from harness.tensors import noise
from tests.family import FamilyTests
from tests.layouts import LAYOUTS
from tests.parity import assert_exact, build, call, outcome, parity
from tests.tiny.parts import WIDTH, picture


class TestFlux(FamilyTests):
    name = "flux"
    usual_layouts = LAYOUTS
    unguided = {"true_cfg_scale": 1.0}
    batch = {"prompt": ["a cat", "ox"], "negative_prompt": ["", "dull"], "num_images_per_prompt": 2}


@pytest.mark.parametrize("layout", ["U3", "R2", "U2xR2"])
def test_a_mask_in_the_attention_arguments_is_kept(ranks, layout):
    tokens = 7 + 15
    masks = [
        (noise(tokens, tokens) > 0) | torch.eye(tokens, dtype=torch.bool),  # regional prompting
        noise(1, 4, tokens, tokens),  # a bias for each head
        noise(1, tokens) > 0,
    ]
    calls = [{"joint_attention_kwargs": {"attention_mask": mask}} for mask in masks]
    assert_exact(ranks.run(layout, parity, "flux", calls), layout)


@pytest.mark.parametrize("layout", ["U2", "R2", "U3"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bool])
def test_chromas_mask_keeps_its_meaning(ranks, layout, dtype):
    mask = (torch.arange(16) < torch.tensor([[3], [9]])).to(dtype)
    arguments = {
        "prompt": None,
        "negative_prompt": None,
        "prompt_embeds": noise(2, 16, WIDTH),
        "negative_prompt_embeds": noise(2, 16, WIDTH, seed=1),
        "prompt_attention_mask": mask,
        "negative_prompt_attention_mask": mask.flip(0),
    }
    assert_exact(ranks.run(layout, parity, "chroma", [arguments]), layout)


@pytest.mark.parametrize("layout", ["U3", "U2xR2"])
def test_klein_kv_with_no_reference_and_with_several(ranks, layout):
    calls = [{"image": None}, {"image": [picture(64, 64), picture(64, 80)]}]
    assert_exact(ranks.run(layout, parity, "flux2-klein-kv", calls), layout)


@pytest.mark.parametrize("layout", ["U3", "R2", "C2"])
@pytest.mark.parametrize("before", [True, False])
def test_ip_adapter(ranks, layout, before):
    assert_exact(ranks.run(layout, _ip_adapter, before), layout)


def _load_ip_adapter(pipe):
    blocks = {
        f"{block}.to_{kind}_ip.{part}": noise(32, *shape, seed=block) * 0.3
        for block in range(2)
        for kind in "kv"
        for part, shape in (("weight", (WIDTH,)), ("bias", ()))
    }
    projection = {
        "proj.weight": noise(4 * WIDTH, 8),
        "proj.bias": noise(4 * WIDTH),
        "norm.weight": torch.ones(WIDTH),
        "norm.bias": noise(WIDTH),
    }
    pipe.transformer._load_ip_adapter_weights([{"image_proj": projection, "ip_adapter": blocks}])
    pipe.set_ip_adapter_scale(0.7)


def _ip_adapter(before):
    # With guidance the pipeline swaps these in place, between its two calls.
    images = {"ip_adapter_image_embeds": [noise(1, 1, 8)], "negative_ip_adapter_image_embeds": [noise(1, 1, 8, seed=1)]}
    stock, wrapped = build("flux"), build("flux")
    _load_ip_adapter(stock)
    steps = [_load_ip_adapter, wrapper.parallelize]
    for step in steps if before else reversed(steps):
        step(wrapped)
    return [outcome(call("flux", wrapped, **images), call("flux", stock, **images))]
