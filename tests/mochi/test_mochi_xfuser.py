from tests.family import FamilyTests


class TestMochi(FamilyTests):
    name = "mochi"
    unguided = {"guidance_scale": 1.0}
    batch = {"prompt": ["a cat", "ox"], "negative_prompt": ["", "dull"], "num_videos_per_prompt": 2}
    slack = 4 * (12 + 7) / (45 + 7) + 0.01  # At most on four ranks: 12 of the 45 video tokens, and all 7 of the text.
