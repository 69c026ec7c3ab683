import os

import pytest
from safetensors.torch import save_file

from harness.server import KEY, Server
from tests.runtime.test_changes import _lora_weights
from tests.server.running import FAULTS, SIZE
from tests.tiny import CASES


@pytest.fixture(scope="package")
def flux(tmp_path_factory):
    """A folder with a tiny FLUX, and the LoRAs `a` and `b`."""
    folder = tmp_path_factory.mktemp("served")
    CASES["flux"].build().save_pretrained(folder / "flux")
    for seed, name in enumerate("ab"):
        save_file(_lora_weights("flux", 1000 * seed), folder / f"{name}.safetensors")
    return folder


@pytest.fixture(scope="module")
def server(flux, two_cards):
    loras = [f"{name}={flux / name}.safetensors" for name in "ab"]
    words = ["--model", flux / "flux", *SIZE, "--ulysses_degree", 2, "--max_queue", 4, "--max_steps", 5000]
    words += ["--plan", FAULTS]
    words += ["--lora_modules", *loras, "--api_key", KEY, "--output_directory", flux]
    with Server(*words, env=os.environ | two_cards) as running:
        yield running
