"""Sheets with a setting for each row, folders of inputs, the page of results, and other kinds of checkpoint."""

import hashlib
import html
import json
import os
import re
import shlex
from unittest.mock import patch

import av
import diffusers
import gguf
import numpy as np
import pytest
import torch

import wrapper
from tests.cli.test_commands import assert_same, command, generate, inputs, saved  # noqa: F401
from tests.test_scripts import pixels
from tests.tiny import CASES, modular
from tests.tiny.parts import picture
from wrapper.cli.options import parse
from wrapper.cli.requests import read_requests
from wrapper.engine.runner import Runner
from wrapper.results import records, videos
from wrapper.results.folder import Folder, claiming
from wrapper.results.result import Result, encode


def results_in(folder):
    return sorted(path for path in folder.iterdir() if path.suffix in (".png", ".mp4"))


def commands_on(page):
    return [
        shlex.split(html.unescape(text))[1:] for text in re.findall("<code>(.*?)</code>", page.read_text(), re.DOTALL)
    ]


def _command_in(folder, *words):
    with pytest.MonkeyPatch.context() as patches:
        patches.chdir(folder)
        return command(*words)


def test_each_row_has_its_settings_and_the_pages_command_makes_it_again(ranks, saved, inputs, tmp_path):
    (tmp_path / "sheet.csv").write_text(
        "id,prompt,Height,steps,guidance scale,image,strength,lora,lora_scale,prompt_2\n"
        "../a b,<b>-a 'cat'</b>,,,,,,,,\n"
        "tall,a cat,96.0,2,,,,,,\n"
        "styled,a cat,,,2.5,,,lora.safetensors,0.5,\n"
        "edit,a cat,,,,photo.jpg,0.7,,,12\n"
        "plain,a cat,,,,,,,,\n"
    )
    words = [*saved("flux"), "--dataset_path", tmp_path / "sheet.csv", "--dataset_columns", "all"]
    words += ["--ring_degree", 2, "--shard_dit", "--use_parallel_vae"]
    generate(ranks, 2, tmp_path / "out", *words)
    results, page = results_in(tmp_path / "out"), tmp_path / "out/index.html"
    assert [path.name.rpartition("-")[0] for path in results] == ["a_b", "edit", "plain", "styled", "tall"]
    assert len({pixels(path).tobytes() for path in results}) == 5 and pixels(results[4]).shape == (96, 48, 3)
    assert "<b>" not in page.read_text()
    in_the_sheets_order = [results[place] for place in (0, 4, 3, 1, 2)]
    for result, again in zip(in_the_sheets_order, commands_on(page), strict=True):
        (path,), _ = generate(ranks, 1, tmp_path / result.stem, *again)
        assert path.stem[-16:] == result.stem[-16:] and np.abs(pixels(path).astype(int) - pixels(result)).max() <= 1
    assert "0 to make, and 5 already" in generate(ranks, 2, tmp_path / "out", *words)[1][0]


def test_the_command_of_a_batched_result_with_relative_paths_runs_in_another_folder(ranks, saved, inputs, tmp_path):
    (tmp_path / "model").symlink_to(saved("flux")[1])
    words = [*saved("flux"), "--model", "model", "--lora", "lora.safetensors", "--prompt", "a cat", "--ring_degree", 2]
    words += ["--num_images_per_prompt", 2, "--batch_size", 2, "--output_directory", "out"]
    assert [status for status, _ in ranks.run_uninitialised(2, _command_in, tmp_path, *words)] == [0, 0]
    (again,), _ = generate(ranks, 1, tmp_path / "again", *commands_on(tmp_path / "out/index.html")[1])
    assert np.abs(pixels(again).astype(int) - pixels(results_in(tmp_path / "out")[1])).max() <= 1
    assert str(tmp_path).encode() not in results_in(tmp_path / "out")[1].read_bytes()
    ((_, screen),) = ranks.run_uninitialised(1, _command_in, tmp_path / "out", *saved("flux"), "--lora", "a/b")
    assert f"no file or folder in {tmp_path / 'out'}" in screen


def parsed(*words):
    return read_requests(parse(["--model", "a/b", *map(str, words)]))


def test_columns_are_named_when_ignored_and_checked_when_used(tmp_path):
    (sheet := tmp_path / "sheet.csv").write_text("prompt,height,negative,image,by\na,64,dull,,me\nb,1,,none.png,me\n")
    (notice,) = parsed("--dataset_path", sheet)[1]
    assert "`height`, `negative` (did you mean `negative_prompt`?), `by`, `image`" in notice
    mistakes = {"height": "line 3: `height` must be at least 8", "image": "line 3: `image` needs", "x": "has `x`, but"}
    for columns, expected in mistakes.items():
        with pytest.raises(wrapper.UsageError, match=expected):
            parsed("--dataset_path", sheet, "--dataset_columns", columns)


def test_a_folder_gives_a_result_for_each_file(ranks, saved, tmp_path):
    for seed, name in enumerate(["b.JPG", "a $(x).png", "._a.png"]):
        picture(80, 48, seed).save(tmp_path / name)
    words = [*saved("flux"), "--prompt", "a cat", "--strength", 0.7, "--input_images"]
    generate(ranks, 1, tmp_path, *words, tmp_path)
    first, second = sorted(tmp_path.glob("*-*.png"))
    assert (first.name[:4], second.name[:2]) == ("a_x-", "b-")
    (alone,), _ = generate(ranks, 1, tmp_path / "alone", *words, tmp_path / "b.JPG")
    assert alone.read_bytes() == second.read_bytes()
    assert "0 to make, and 2 already" in generate(ranks, 1, tmp_path, *words, tmp_path / "*.[pJ]??")[1][0]


@pytest.mark.parametrize("name", ["flux", "qwen", "wan"])
def test_a_batch_has_the_noise_and_the_names_of_single_calls(ranks, saved, name, tmp_path):
    words = [
        *saved(name),
        "--negative_prompt",
        "dull",
        "--true_cfg_scale" if name == "flux" else "--guidance_scale",
        3,
        "--prompt",
    ]
    typed, _ = generate(ranks, 1, tmp_path / "typed", *words, "a cat", "a cat", "ox", "ox")
    batched, _ = generate(ranks, 2, tmp_path, *words, "a cat", "ox", "--num_images_per_prompt", 2, "--batch_size", 3)
    assert_same(batched, typed)
    assert len({seconds for (seconds,) in json.loads((tmp_path / "timings.json").read_text())["seconds"].values()}) == 2


def test_a_models_folder_resumes_however_it_is_spelt(ranks, saved, tmp_path):
    words = [*saved("flux"), "--prompt", "a cat"]
    generate(ranks, 1, tmp_path, *words, "--model", f"{words[1]}/")
    assert "0 to make" in generate(ranks, 1, tmp_path, *words)[1][0]


def test_the_fingerprint_of_any_text_is_that_of_its_json():
    own = ('é "\\\n\x7f🦊', "", 2**64 - 1)
    assert records.fingerprint("shared", *own) == hashlib.sha256(f"shared{json.dumps(own)}".encode()).hexdigest()[:16]


def test_two_commands_share_a_folder_and_clear_up_after_dead_ones(ranks, saved, tmp_path):
    (tmp_path / ".000001-0123456789abcdef.77.partial").touch(), (tmp_path / ".mine.partial").touch()
    (tmp_path / "index.html").write_text("mine")
    words = [*saved("flux"), "--output_directory", tmp_path, "--prompt"]
    made = ranks.run_uninitialised(2, _as_a_command_of_its_own, *words)
    assert sum(made) == len(results_in(tmp_path)) == 12 and min(made) > 0
    assert [path.name for path in tmp_path.glob(".*")] == [".mine.partial"]
    assert (tmp_path / "index.html").read_text() == "mine" and len(commands_on(tmp_path / "index-2.html")) == 12


def _as_a_command_of_its_own(*words):
    texts = list("abcdefghijkl")[:: 1 - 2 * int(os.environ["RANK"])]
    with patch.dict(os.environ, RANK="0", WORLD_SIZE="1", MASTER_PORT="0"):
        status, screen = command(*words, *texts)
    assert status == 0, screen
    return int(re.search(r"Made (\d+)", screen)[1])


def test_a_claim_holds_until_it_ends_and_a_failed_write_names_the_file_and_leaves_none(tmp_path):
    folder = Folder(tmp_path)
    with claiming(tmp_path, "0" * 16) as first:
        folder.remove_leftovers()
        with claiming(tmp_path, "0" * 16) as second:
            assert first and not second
    expected = re.escape(f"{tmp_path}/result.png cannot be written: File too large")
    with (
        patch.object(os, "fsync", side_effect=OSError(27, "File too large")),
        pytest.raises(ValueError, match=expected),
    ):
        folder.write_new("result", b"content", ".png")
    assert not list(tmp_path.iterdir())


def test_kontext_follows_the_size(ranks, saved, tmp_path):
    picture(300, 100).save(tmp_path / "tall.png")
    words = [*saved("flux-kontext"), "--prompt", "a", "--input_images", tmp_path / "tall.png"]
    (result,), _ = generate(ranks, 1, tmp_path, *words, "--pipeline_arguments", '{"_auto_resize": false}')
    assert pixels(result).shape == (80, 48, 3)


@pytest.mark.parametrize("kind", ["safetensors", "gguf"])
def test_a_single_file_a_variant_a_scheduler_and_a_plan(ranks, saved, kind, tmp_path):
    pipe, file = CASES["flux"].build(), tmp_path / f"other.{kind}"
    pipe.save_pretrained(tmp_path / "model", variant="fp16")
    pipe.transformer.proj_out.bias.data += 1
    if kind == "gguf":
        writer = gguf.GGUFWriter(file, "flux")
        for name, weight in pipe.transformer.state_dict().items():
            writer.add_tensor(name, weight.numpy())
        writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    else:
        pipe.transformer.save_pretrained(tmp_path)
        (tmp_path / "diffusion_pytorch_model.safetensors").rename(file)
    (tmp_path / "plan.py").write_text("from wrapper.flux.flux1 import PLAN; print('my plan')")
    words = [*saved("flux"), "--model", tmp_path / "model", "--variant", "fp16", "--transformer", file, "--prompt", "a"]
    words += ["--scheduler", "FlowMatchLCMScheduler", "--plan", tmp_path / "plan.py"]
    (result,), screens = generate(ranks, 2, tmp_path / "out", *words, "--ulysses_degree", 2)
    pipe.scheduler = diffusers.FlowMatchLCMScheduler.from_config(pipe.scheduler.config)
    torch.manual_seed(42)
    size = {"height": 80, "width": 48, "num_inference_steps": 3, "max_sequence_length": 8}
    stock = pipe("a", **size, generator=torch.Generator().manual_seed(42)).images[0]
    assert np.abs(pixels(result).astype(int) - np.asarray(stock)).max() <= 1 and "my plan" in screens[0]


@pytest.mark.parametrize("flag", ["--shard_dit", "--enable_group_cpu_offload"])
def test_a_modular_checkpoint(ranks, saved, flag, tmp_path):
    pipe = modular.build("wan", guider=diffusers.ClassifierFreeGuidance(2.0))
    pipe.save_pretrained(str(tmp_path / "model"))
    words = [*saved("wan"), "--model", tmp_path / "model", "--prompt", "a cat", "--guidance_scale", 2, flag]
    (result,), screens = generate(ranks, 2, tmp_path, *words, "--negative_prompt", "dull", "--seed", 1)
    stock = pipe(**modular.arguments("wan", output="videos", output_type="np", num_inference_steps=3))[0]
    (tmp_path / "stock.mp4").write_bytes(_lossless(Result(stock)))
    assert np.abs(pixels(result).astype(int) - pixels(tmp_path / "stock.mp4")).mean() < 0.3 and "CFG 2" in screens[0]


def _lossless(result):
    with patch.object(videos, "CRF", "0"):
        return encode(result, {})[0]


@pytest.mark.parametrize("form", ["LTX2Pipeline", "ModularPipeline"])
def test_a_video_has_its_sound(ranks, saved, form, tmp_path):
    words = [*saved("ltx2"), "--height", 96, "--width", 64, "--num_frames", 25, "--prompt", "a cat", "--pipeline", form]
    if form == "ModularPipeline":
        modular.build("ltx2").save_pretrained(str(tmp_path / "model"))
        words += ["--model", tmp_path / "model"]
    else:
        words += ["--pipeline_arguments", '{"spatio_temporal_guidance_blocks": [1]}']
    (result,), _ = generate(ranks, 2, tmp_path, *words, "--use_parallel_vae", "--ulysses_degree", 2)
    with av.open(result) as video:
        frames, sound = video.streams.video[0], video.streams.audio[0]
        assert (frames.frames, frames.average_rate, sound.rate, sound.channels) == (25, 24, 24000, 2)
        assert sound.duration * sound.time_base == pytest.approx(25 / 24, abs=0.1)
        assert np.concatenate([frame.to_ndarray() for frame in video.decode(audio=0)], 1).std() > 0


@pytest.mark.parametrize(
    ("name", "words", "expected"),
    [
        ("flux", "--negative_prompt dull", "dit-wrapper: The negative prompt would not be read"),
        ("flux", "--height 40", "Note: This model's sizes are multiples of 16"),
        ("flux", "--transformer_2 README.md", "This model has no `transformer_2`"),
        ("flux", "--lora transformer_2:README.md", "This model has no `transformer_2`"),
        ("flux", "--input_images docs/speed.png docs/shapes.png", "takes one picture for each result, and was given 2"),
        ("wan", "--input_video docs/speed.png", "is a picture, and `video` takes a clip. Use --input_images"),
        ("qwen", "", "Note: This pipeline runs unguided without a --negative_prompt"),
        ("flux", "--true_cfg_scale 2", "--true_cfg_scale has no effect without a --negative_prompt"),
        ("flux", "--fps 8", "--fps has no effect on pictures"),
        ("flux", "--use_parallel_vae", "--use_parallel_vae has no effect with one rank"),
        ("flux", "--batch_size 2 --use_fbcache", "--batch_size has no effect with a cache"),
        ("flux", "--port 1", "--port has no effect without `serve`"),
        ("flux", "--height 8", "The height must be at least 16 for this model"),
        ("flux", "--scheduler Euler", "diffusers has no Euler"),
        ("cogvideox", "--use_torch_compile", "cannot compile the blocks of CogVideoXTransformer3DModel"),
        ("mochi", "--use_torch_compile", "cannot compile the blocks of MochiTransformer3DModel"),
    ],
)
def test_notices_and_refusals_come_before_any_weight_is_read(ranks, saved, name, words, expected, tmp_path):
    line = [*saved(name), "--prompt", "a", "--output_directory", tmp_path, *words.split()]
    ((_, screen),) = ranks.run_uninitialised(1, _with_no_room, "__init__", *line)
    assert expected in screen and "Traceback" not in screen


def test_running_out_of_memory_names_the_flags_in_order(ranks, saved, tmp_path):
    line = [*saved("flux"), "--prompt", "a", "--output_directory", tmp_path, "--batch_size", 2, "--ring_degree", 2]
    for status, screen in ranks.run_uninitialised(2, _with_no_room, "run", *line):
        flags = re.findall(r"--\w+", screen.partition("Out of memory")[2])
        assert flags == ["--batch_size", "--dtype", "--memory_limit"]
        assert status == 1 and "\ndit-wrapper: Out of memory" in screen


def _with_no_room(method, *words):
    with patch.object(Runner, method, side_effect=torch.OutOfMemoryError("CUDA out of memory.")):
        return command(*words)
