from tests.family import FamilyTests


class TestCogVideoX(FamilyTests):
    name = "cogvideox"
    unguided = {"guidance_scale": 1.0}
    batch = {"prompt": ["a cat", "ox", "an owl"], "negative_prompt": ["", "dull", "dim"]}
