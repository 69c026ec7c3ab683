import pytest
from diffusers import ZImagePipeline

import wrapper
from tests.family import FamilyTests
from tests.parity import assert_exact, build, call, outcome, parity


class TestZImage(FamilyTests):
    name = "zimage"
    unguided = {"guidance_scale": 0.0}
    batch = {"prompt": ["a cat", "an ox " * 12, "a hen " * 6], "negative_prompt": ["", "dull", "dim"]}


@pytest.mark.parametrize("layout", ["C2", "C2xU2"])
@pytest.mark.parametrize("name", ["zimage", "zimage-controlnet"])
def test_guidance_settings(ranks, layout, name):
    calls = [
        {"guidance_scale": 0.5},
        {"guidance_scale": 3.5, "cfg_normalization": True, "num_images_per_prompt": 2},
        {"cfg_truncation": 0.5, "num_inference_steps": 6},  # This halves the batch midway.
    ]
    assert_exact(ranks.run(layout, parity, name, calls), layout)


@pytest.mark.parametrize("layout", ["U3", "C2"])
def test_omni_with_no_image(ranks, layout):
    assert_exact(ranks.run(layout, parity, "zimage-omni", [{"image": None}]), layout)


@pytest.mark.parametrize("layout", ["U2", "C2"])
def test_a_plain_pipeline_on_the_transformer_that_a_controlnet_shares(ranks, layout):
    assert_exact(ranks.run(layout, _shared_transformer), layout)


def _shared_transformer():
    controlled = build("zimage-controlnet")
    plain = ZImagePipeline.from_pipe(controlled)
    plain.set_progress_bar_config(disable=True)
    pipes = {"zimage-controlnet": controlled, "zimage": plain}
    stock = {name: call(name, pipe) for name, pipe in pipes.items()}
    wrapper.parallelize(controlled)
    return [outcome(call(name, pipe), stock[name]) for name, pipe in pipes.items()]
