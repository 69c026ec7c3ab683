"""From exploring to the final picture: sweeps, records as a source, a cache's cost, bad rows and shared checkpoints."""

import re
from unittest.mock import patch

import numpy as np
import PIL.Image
import pytest
import torch
from safetensors.torch import save_file

import wrapper
from tests.cli.test_batches import parsed, results_in
from tests.cli.test_commands import after_a_call, assert_same, command, generate, inputs, saved  # noqa: F401
from tests.hub import publish
from tests.loading.test_mapped import backing_of
from tests.test_scripts import pixels
from tests.tiny import CASES
from tests.tiny.single_file import original_weights, tiny_sdxl
from wrapper.cli.options import parse
from wrapper.engine.runner import Runner
from wrapper.results.result import Result, encode, read_record
from wrapper.runtime.adapter import models_of

CALL = {"height": 80, "width": 48, "num_inference_steps": 3}


def flags_in(folder):
    return [read_record(path)["flags"] for path in results_in(folder)]


def test_a_sweep_has_every_combination_and_a_rows_cell_wins(tmp_path):
    requests, _ = parsed("--prompt", "a", "--seed", 1, 2, 3, "--guidance_scale", 2, 4, "--height", 64)
    assert [(item.settings.guidance_scale, item.seed) for item in requests] == [
        (g, s) for g in (2, 4) for s in (1, 2, 3)
    ]
    (sheet := tmp_path / "sheet.csv").write_text("prompt,guidance_scale,cache,cache_threshold\na,7,fbcache,0.5\nb,,,\n")
    requests, _ = parsed("--dataset_path", sheet, "--dataset_columns", "all", "--guidance_scale", 2, 4)
    expected = [(7, wrapper.FirstBlockCache(threshold=0.5)), (2, None), (4, None)]
    assert [(item.settings.guidance_scale, item.settings.cache) for item in requests] == expected
    with pytest.raises(wrapper.UsageError, match="give only one"):
        parse(["serve", "--model", "a/b", "--seed", "1", "2"])


def test_records_make_their_results_again_with_more_steps_and_as_a_refining_pass(ranks, saved, inputs, tmp_path):
    (tmp_path / "sheet.csv").write_text(
        "prompt,lora,cache,cache_threshold\na cat,lora.safetensors,,\nan ox,,fbcache,9\n"
    )
    words = [*saved("flux"), "--dataset_path", tmp_path / "sheet.csv", "--dataset_columns", "all", "--seed", 5]
    first, screens = generate(ranks, 1, tmp_path / "first", *words)
    assert "The cache skipped blocks in 2 of 3 forwards" in screens[0]
    again, _ = generate(ranks, 1, tmp_path / "again", "--from", tmp_path / "first")
    assert [path.read_bytes() for path in again] == [path.read_bytes() for path in first]
    generate(ranks, 1, tmp_path / "longer", "--from", first[0], "--num_inference_steps", 5)
    assert flags_in(tmp_path / "longer") == [flags_in(tmp_path / "first")[0] | {"num_inference_steps": 5}]
    generate(ranks, 1, tmp_path / "refined", "--from", tmp_path / "first", "--strength", 0.7, "--cache_method", "none")
    for flags, before, path in zip(flags_in(tmp_path / "refined"), flags_in(tmp_path / "first"), first, strict=True):
        kept = {name: value for name, value in before.items() if not name.startswith("cache")}
        assert flags == kept | {"strength": 0.7, "input": [f"image={path}"]}


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({"plan": "setup.cfg"}, "give --plan yourself"),
        ({"model": "someone/model"}, "give --model yourself"),
        ({"lora": ["someone/style"]}, "give --lora yourself"),
        ({"revision": "refs/pr/1"}, "give --revision yourself"),
        ({"attention_backend": "flash_hub"}, "give --attention_backend yourself"),
        ({"output_directory": "/"}, "`output_directory`, which does not belong"),
        ({"input": ["image=docs"]}, "Its input `image` is not at"),
        ({"height": -1}, "must be at least 8"),
    ],
)
def test_a_record_runs_no_code_chooses_no_folder_and_starts_no_download(flags, expected, tmp_path):
    record = {"flags": {"prompt": "a", "model": "examples/shapes"} | flags, "contents": {}}
    (tmp_path / "found.png").write_bytes(encode(Result(np.zeros((8, 8, 3))), record)[0])
    with pytest.raises(wrapper.UsageError, match=expected):
        parse(["--from", str(tmp_path / "found.png")])


def test_verify_says_what_a_cache_costs(ranks, saved, tmp_path):
    words = ["verify", *saved("flux"), "--prompt", "a", "--use_fbcache", "--cache_config", '{"threshold": 5}']
    _, screens = generate(ranks, 2, tmp_path, *words)
    psnr = float(re.search(r"on in both.*PSNR (\S+) dB, speed-up \d.*skipped in 2 of 3", screens[0])[1])
    exact, cached = np.split(pixels(tmp_path / "verify-cache.png") / 255, 2, 1)
    rounding = 2 / 12 / 255**2  # of both pictures, to bytes
    assert psnr == pytest.approx(-10 * np.log10(np.mean((exact - cached) ** 2) - rounding), abs=1)


def test_a_size_that_the_pipeline_would_refuse_is_named_before_loading(ranks, saved, inputs, tmp_path):
    (tmp_path / "sheet.csv").write_text("prompt,height\na,32\nb,38\nc,48\n")
    words = [*saved("wan"), "--output_directory", tmp_path / "out"]
    for more, expected in (
        (["--dataset_path", tmp_path / "sheet.csv", "--dataset_columns", "all"], "line 3: This model's sizes"),
        (["--prompt", "a", "--input_images", tmp_path / "photo.jpg"], "takes no picture"),
    ):
        ((status, screen),) = ranks.run_uninitialised(1, command, *words, *more)
        assert status == 1 and expected in screen and "Loading" not in screen


def test_a_row_that_fails_is_named_and_the_rest_of_its_batch_and_the_run_are_made(ranks, saved, tmp_path):
    (tmp_path / "sheet.txt").write_text("bad\nb\nc\nd\n")
    words = [
        *saved("flux"),
        "--dataset_path",
        tmp_path / "sheet.txt",
        "--output_directory",
        tmp_path,
        "--batch_size",
        2,
    ]
    (status, screen), (other, _) = ranks.run_uninitialised(2, _failing_on_bad, *words, "--ulysses_degree", 2)
    assert status == other == 1 and [flags["prompt"] for flags in flags_in(tmp_path)] == ["b", "c", "d"]
    assert "sheet.txt, line 1: No." in screen and "1 of 4 failed, and the rest are made" in screen.splitlines()[-1]


def _failing_on_bad(*words):
    stock = Runner.run

    def run(runner, job, listeners):
        if "bad" in job.own["prompt"]:
            raise RuntimeError("No.")
        return stock(runner, job, listeners)

    with patch.object(Runner, "run", run):
        return command(*words)


@pytest.mark.parametrize(("build", "predicts_v"), [(tiny_sdxl, False), (CASES["sd"].build, True)], ids=["sdxl", "sd"])
def test_a_whole_pipeline_in_one_file(ranks, saved, build, predicts_v, tmp_path):
    pipe, words = build(), saved("sd")
    pipe.save_pretrained(tmp_path / "base")
    for model in models_of(pipe).values():
        list(model.parameters())[-1].data += 0.3
    save_file(original_weights(pipe) | ({"v_pred": torch.ones(1)} if predicts_v else {}), tmp_path / "mix.safetensors")
    own = ["--model", tmp_path / "mix.safetensors", "--model_config", tmp_path / "base", "--prompt", "a cat"]
    (result,), _ = generate(ranks, 2, tmp_path, *words, *own, "--cfg_degree", 2)
    pipe.scheduler.register_to_config(prediction_type="v_prediction" if predicts_v else "epsilon")
    stock = pipe("a cat", **CALL, generator=torch.Generator().manual_seed(42)).images[0]
    assert np.abs(pixels(result).astype(int) - np.asarray(stock)).max() <= 1
    assert read_record(result)["flags"]["model"] == str(tmp_path / "mix.safetensors")
    (files,) = ranks.run_uninitialised(1, after_a_call, _files_behind_weights, *words, *own, "--dtype", "bfloat16")
    assert "memfd" in files["unet"]


def _files_behind_weights(runner):
    """Empty for a model that has a weight in the rank's own memory."""
    found = {name: min(backing_of(model.parameters())) for name, model in models_of(runner.pipe).items()}
    return {name: file if inode else "" for name, (inode, file) in found.items()}


def test_a_controlnet_and_another_vae_are_shared_between_ranks_too(ranks, saved, inputs):
    words = [*saved("flux"), *inputs("--controlnet @controlnet --input control_image=@photo.jpg"), "--prompt", "a"]
    words += ["--vae", words[1], "--dtype", "bfloat16"]
    (files,) = ranks.run_uninitialised(1, after_a_call, _files_behind_weights, *words)
    assert "memfd" in files["controlnet"] and "memfd" in files["vae"]


def test_another_vae_and_a_revision(ranks, saved, tmp_path):
    pipe, words = CASES["flux"].build(), [*saved("flux"), "--prompt", "a cat"]
    pipe.vae.decoder.conv_out.bias.data += 0.3
    pipe.save_pretrained(tmp_path / "model")
    publish(tmp_path / "model", "someone/flux", "b" * 40), publish(words[1], "someone/flux")
    expected, _ = generate(ranks, 1, tmp_path / "whole", *words, "--model", tmp_path / "model")
    assert pixels(*expected).tobytes() != pixels(*generate(ranks, 1, tmp_path / "plain", *words)[0]).tobytes()
    others = [
        ["--vae", tmp_path / "model/vae"],
        ["--vae", tmp_path / "model"],
        ["--model", "someone/flux", "--revision", "b" * 40],
    ]
    for number, more in enumerate(others):
        (result,), _ = generate(ranks, 1, tmp_path / str(number), *words, *more)
        assert np.array_equal(pixels(result), pixels(*expected))
    assert read_record(result)["contents"] == {"someone/flux": "b" * 40}


def test_crf_and_lossless_frames(ranks, saved, tmp_path):
    words = [*saved("wan"), "--prompt", "a cat", "--max_sequence_length", 8]
    generate(ranks, 1, tmp_path, *words, "--crf", 0, 40, "--lossless_frames")
    fine, coarse = results_in(tmp_path)
    frames = np.stack([np.asarray(PIL.Image.open(path)) for path in sorted(fine.with_suffix("").iterdir())])
    generator = torch.Generator().manual_seed(42)
    stock = CASES["wan"].build()("a cat", **CALL, num_frames=5, max_sequence_length=8, generator=generator).frames[0]
    assert np.abs(frames - stock * 255).max() < 0.51 and coarse.stat().st_size < fine.stat().st_size / 2


def test_a_flag_is_suggested_only_when_it_is_close_and_the_version_is_known():
    with pytest.raises(wrapper.UsageError, match="See dit-wrapper --help"):
        parse(["--model", "a/b", "--dry_run"])
    assert re.fullmatch(r"\d+\.\d+\.\d+", wrapper.__version__)
