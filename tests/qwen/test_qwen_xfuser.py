import pytest
import torch

import wrapper
from harness.tensors import distance
from tests.family import FamilyTests
from tests.parity import TOLERANCE, assert_exact, build, call, error_of, parity
from tests.tiny.qwen import embeddings


class TestQwen(FamilyTests):
    name = "qwen"
    unguided = {"true_cfg_scale": 1.0}
    batch = {**embeddings([4, 8], [7, 2]), "num_images_per_prompt": 2}


@pytest.mark.parametrize("layout", ["U2", "R2", "U3", "C2xU2"])
def test_prompt_lengths(ranks, layout):
    from_text = {**dict.fromkeys(embeddings([1], [1])), "prompt": ["a cat", "ox"], "negative_prompt": [" ", " "]}
    # In the last, one rank's text is wholly masked for the first sample.
    calls = [embeddings([1], [8]), embeddings([7], [2]), embeddings([2, 12], [1, 2])]
    assert_exact(ranks.run(layout, parity, "qwen", [*calls, {**from_text, "max_sequence_length": 9}]))


@pytest.mark.parametrize("layout", ["U2", "R3"])
def test_padding_values_change_nothing(ranks, layout):
    assert max(ranks.run(layout, _change_padding)) < TOLERANCE


def _change_padding():
    pipe = wrapper.parallelize(build("qwen"))
    arguments = {**embeddings([2, 8], [8, 8]), "grid": (2, 2)}
    is_text = arguments["prompt_embeds_mask"][..., None].bool()
    loud = {**arguments, "prompt_embeds": torch.where(is_text, arguments["prompt_embeds"], 50.0)}
    return distance(call("qwen", pipe, **loud)[0], call("qwen", pipe, **arguments)[0])


@pytest.mark.parametrize("layout", ["U3", "C2xU2"])
def test_qwen21_without_its_cache_and_without_guidance(ranks, layout):
    assert_exact(ranks.run(layout, parity, "qwen21-edit", [{"use_kv_cache": False}, {"true_cfg_scale": 1.0}]))


@pytest.mark.parametrize("layout", ["U2"])
def test_qwen21s_flex_processor_is_refused_with_the_one_to_use(ranks, layout):
    assert all("Use QwenImage21AttnProcessor" in message for message in ranks.run(layout, _flex))


def _flex():
    from diffusers.models.transformers.transformer_qwenimage21 import QwenImage21FlexAttnProcessor

    pipe = build("qwen21")
    pipe.transformer.set_attn_processor(QwenImage21FlexAttnProcessor())
    return error_of(wrapper.parallelize, pipe)
