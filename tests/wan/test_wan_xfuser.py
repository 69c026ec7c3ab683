import pytest

from tests.family import FamilyTests, parallelize_transformer
from tests.parity import assert_exact, parity


class TestWan(FamilyTests):
    name = "wan"
    unguided = {"guidance_scale": 1.0}
    batch = {"prompt": ["a cat", "ox"], "negative_prompt": ["", "dull"], "num_videos_per_prompt": 2}


@pytest.mark.parametrize("layout", ["U3", "R2"])
def test_frame_counts(ranks, layout):
    calls = [{"num_frames": frames} for frames in (1, 5, 17)]
    assert_exact(ranks.run(layout, parity, "wan", calls), layout)


@pytest.mark.parametrize("layout", ["U2", "C2xU2"])
@pytest.mark.parametrize("name", ["wan-two-experts", "wan-second-expert", "wan-vace"])
def test_either_expert_is_wrapped(ranks, layout, name):
    assert_exact(ranks.run(layout, parity, name, wrap=parallelize_transformer("wan")), layout)


@pytest.mark.parametrize("layout", ["U2", "R3"])
def test_animate_pairs_tokens_with_their_frame_when_the_lengths_happen_to_divide(ranks, layout):
    assert_exact(ranks.run(layout, parity, "wan-animate", [{"grid": (2, 3)}]), layout)
