"""What a folder counts as made: after weights change in place, and for results that releases have stored."""

import json
import os
import shutil
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.cli.test_batches import commands_on
from tests.cli.test_commands import command, generate, inputs, saved  # noqa: F401
from tests.engine.test_defaults import resolved
from tests.hub import publish
from tests.test_docs import ROOT, inside
from tests.test_scripts import pixels
from tests.tiny import modular
from tests.tiny.parts import picture
from wrapper import hub
from wrapper.cli.options import parse
from wrapper.cli.resuming import Ledger
from wrapper.engine.recording import content_now, named_by_source, recipe_of
from wrapper.errors import UsageError
from wrapper.inputs.files import digest_of
from wrapper.loading import digests
from wrapper.results.page import command_for
from wrapper.results.records import Recipe, fingerprint, flags_that_remake
from wrapper.results.result import read_record

SHAPES = ["--model", "examples/shapes", "--height", 64, "--width", 64, "--max_sequence_length", 6]
SHAPES += [
    "--num_inference_steps",
    8,
    "--dtype",
    "float32",
    "--prompt",
    "a red circle on white",
    "a blue square on black",
]


def retrain(file):
    """In place, with the same size and the same time of modification."""
    weights, before = {name: weight.clone() for name, weight in load_file(file).items()}, file.stat()
    weights[max(weights)] += 1
    save_file(weights, file, {"format": "pt"})
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def fingerprint_of(*words):
    return recipe_for(*resolved(*words)).fingerprint("a", None, 0)


def recipe_for(spec, call):
    return recipe_of(spec.config, call, content_now, digest_of)


@pytest.mark.parametrize("flag", ["--model", "--lora", "--transformer", "--controlnet", "--plan"])
def test_weights_are_known_by_their_content(saved, inputs, flag, tmp_path, monkeypatch):
    monkeypatch.setattr(digests, "_SETTLED_SECONDS", 0)
    model = shutil.copytree(saved("flux")[1], tmp_path / "model")
    (tmp_path / "lora").mkdir()
    (tmp_path / "plan.py").write_text("from wrapper.flux.flux1 import PLAN")
    source, file = {
        "--model": (model, model / "vae/diffusion_pytorch_model.safetensors"),
        "--lora": (tmp_path / "lora", (tmp_path / "lora.safetensors").rename(tmp_path / "lora/weights.safetensors")),
        "--transformer": (tmp_path / "other.safetensors",) * 2,
        "--controlnet": (tmp_path / "controlnet", tmp_path / "controlnet/diffusion_pytorch_model.safetensors"),
        "--plan": (tmp_path / "plan.py",) * 2,
    }[flag]
    shutil.copy(model / "transformer/diffusion_pytorch_model.safetensors", tmp_path / "other.safetensors")
    words = ["--model", model, flag, source]
    first = fingerprint_of(*words)
    with patch.object(digests, "sha256_of", side_effect=AssertionError("It was read again.")):
        assert fingerprint_of(*words) == first
    file.touch()
    for folder in (model, tmp_path / "lora"):
        (folder / "timings.json").write_text("{}")
    assert fingerprint_of(*words) == first
    file.write_text(file.read_text() + "\n") if flag == "--plan" else retrain(file)
    assert fingerprint_of(*words) != first


def test_a_modular_pipeline_is_known_by_its_parts_elsewhere(tmp_path):
    modular.build("wan").save_pretrained(str(tmp_path / "whole"))
    (tmp_path / "index").mkdir()
    shutil.copy(tmp_path / "whole/modular_model_index.json", tmp_path / "index")
    first = digests.content_of(str(tmp_path / "index"))
    retrain(tmp_path / "whole/vae/diffusion_pytorch_model.safetensors")
    assert digests.content_of(str(tmp_path / "index")) != first


def test_a_hub_id_is_known_by_its_commit(ranks, saved, tmp_path):
    words = [*saved("flux"), "--model", "someone/flux", "--prompt", "a"]
    for commit, expected in (("a", "1 to make"), ("a", "0 to make"), ("b", "1 to make")):
        publish(saved("flux")[1], "someone/flux", commit * 40)
        ranks.run_uninitialised(1, _forget_commits)
        results, (screen,) = generate(ranks, 1, tmp_path, *words)
        assert expected in screen
    assert {read_record(path)["contents"]["someone/flux"] for path in results} == {"a" * 40, "b" * 40}


def _forget_commits():
    hub._resolve.cache_clear()


@pytest.fixture
def clone(ranks, tmp_path):
    """The ranks work in a folder with a copy of the shapes' model."""
    shutil.copytree(ROOT / "examples/shapes", tmp_path / "examples/shapes")
    ranks.run_uninitialised(1, os.chdir, tmp_path)
    with inside(tmp_path):
        yield tmp_path
    ranks.run_uninitialised(1, os.chdir, ROOT)


@pytest.mark.parametrize("release", ["29c6a99", "bcbd8cb"])
def test_a_stored_folder_resumes_until_its_model_changes_and_its_records_make_its_results(ranks, clone, release):
    folder = shutil.copytree(ROOT / "tests/stored" / release, clone / "out")
    stored, (screen,) = generate(ranks, 1, folder, *SHAPES)
    assert "0 to make, and 2 already" in screen and len(commands_on(folder / "index.html")) == 2
    flags = [f"--{name}={value}" for name, value in read_record(stored[1])["flags"].items()]
    (again,), _ = generate(ranks, 1, clone / "again", *flags)
    assert np.abs(pixels(again).astype(int) - pixels(stored[1])).max() <= 1
    retrain(clone / "examples/shapes/vae/diffusion_pytorch_model.safetensors")
    assert "2 to make, and 0 already" in generate(ranks, 1, folder, *SHAPES)[1][0]


@pytest.mark.parametrize(
    ("case", "words", "expected"),
    [
        ("flux", "--model FLUX.1-dev", "cb213834e7eb5ecd"),
        ("flux", "--model black-forest-labs/FLUX.1-dev", "cb213834e7eb5ecd"),
        ("qwen-edit", "--model Qwen/Qwen-Image-Edit --lora lora.bin --use_fbcache", "d86362a82fc4da9d"),
        ("wan-ti2v-image", "--model Wan-AI/Wan2.2-I2V-A14B-Diffusers --input_images tall.bmp", "dcacc385bd9495c8"),
    ],
)
def test_the_fingerprints_of_bcbd8cb_are_still_looked_for(saved, case, words, expected, tmp_path):
    with inside(tmp_path):
        picture(300, 100).save("tall.bmp"), Path("lora.bin").write_text("weights")
        options = parse(words.split())
        publish(saved(case)[1], options.config.source)
        spec, call = resolved(*words.split())
        texts, negative = named_by_source(spec, options.settings, recipe_for(spec, call))
    assert expected in [fingerprint(text, "a cat", negative, 42) for text in texts]


def test_fingerprints_never_change():
    """Stopped runs are resumed by them, also after an upgrade."""
    recipe = Recipe({"model": "a/b", "dtype": "bfloat16", "lora": ("c",)}, {"c": "1"}, {"a/b": "0", "c": "1"})
    assert recipe.fingerprint("a cat", None, 42) == "763fb591eb8e3ef4"


def test_the_page_asks_for_the_cut_that_an_earlier_record_had_unasked():
    record = json.loads('{"flags": {"prompt": "%s", "seed": 1}, "format": 1}' % ("a cat " * 100))
    assert command_for(flags_that_remake(record)).endswith("--truncate_prompts")
    assert "--truncate_prompts" not in command_for(flags_that_remake(record | {"contents": {}}))


def test_a_hub_that_could_not_be_reached_is_asked_again(saved):
    with pytest.raises(UsageError, match="can be reached"):
        hub.commit_of("someone/late")
    assert hub.commit_of(publish(saved("flux")[1], "someone/late")) == "a" * 40


def test_a_result_for_which_a_loras_tensors_were_dropped_is_kept_and_made_again(ranks, saved, tmp_path):
    weights = {"diffusion_model.blocks.0.self_attn.q.lora_down.weight": torch.ones(2, 32)}
    weights["diffusion_model.blocks.0.self_attn.q.lora_up.weight"] = torch.ones(32, 2)
    weights["diffusion_model.blocks.0.self_attn.norm_q.diff"] = torch.ones(32)
    save_file(weights, lora := tmp_path / "distilled.safetensors")
    words = [*saved("wan"), "--prompt", "a", "--lora", lora, "--output_directory", tmp_path]
    ranks.run_uninitialised(1, _with_the_earlier_fingerprints, *words)
    for expected in ("1 to make", "0 to make"):
        results, (screen,) = generate(ranks, 1, tmp_path, *words)
        assert expected in screen and len(results) == 2


def _with_the_earlier_fingerprints(*words):
    with patch.object(Ledger, "_corrected", lambda _, recipe: recipe):
        return command(*words)
