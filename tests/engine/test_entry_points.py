"""The command, the pool and the server have one runner under them."""

import base64
import json
import os
import shutil
import signal
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import PIL.Image
import pytest
import torch
from safetensors.torch import load_file, save, save_file

import wrapper
from harness.server import COMMAND, Server, decoded, until
from harness.shared_files import FLUX, write
from tests.cli.test_commands import assert_same, command, generate, saved  # noqa: F401
from tests.memory.placed import only_weights_count
from tests.parity import error_of
from tests.runtime.test_changes import _lora_weights
from tests.server.running import SIZE, as_file, is_same, without_paths
from tests.tiny import CASES
from tests.tiny.parts import other_picture, picture
from wrapper.devices.cuda import Cuda
from wrapper.engine.runner import Runner
from wrapper.inputs.files import digest_of
from wrapper.memory import placement
from wrapper.results.result import read_record

pytestmark = pytest.mark.cards
USUAL = {"height": 80, "width": 48, "num_inference_steps": 3, "max_sequence_length": 8, "seed": 5}
CALLS = [
    {"flow_shift": 2.0, "negative_prompt": "dull", "true_cfg_scale": 3.0},
    {"sigmas": [1.0, 0.9, 0.4], "scheduler_config": {"shift": 2}, "guidance_scale": 2.0},
    {"cache_method": "fbcache", "cache_config": {"threshold": 9}},
    {"lora": "style.safetensors", "lora_scale": 0.5},
    {"image": "photo.png", "strength": 0.7, "resize_input_images": True},
]


def _as_flags(call):
    for name, value in call.items():
        yield "--input_images" if name == "image" else f"--{name}"
        if value is not True:
            yield from value if isinstance(value, list) else [json.dumps(value) if isinstance(value, dict) else value]


def _served(server, call):
    fields = {name: value for name, value in call.items() if name not in ("lora_scale", "resize_input_images")}
    if "lora" in call:
        fields["lora"] = [{"name": "style", "scale": call["lora_scale"]}]
    if "image" not in call:
        return server.draw(**fields)
    photo = as_file(PIL.Image.open(fields.pop("image")))
    return decoded(server.client.images.edit(prompt="a cat", image=photo, extra_body=fields).data[0].b64_json)


def test_one_table_of_calls_gives_the_same_pixels_and_records(ranks, two_cards, tmp_path):
    (stock := CASES["flux"].build()).save_pretrained(model := tmp_path / "flux")
    file = write(stock.transformer, tmp_path / "fp8", "scaled", FLUX)
    save_file(_lora_weights("flux", 0), tmp_path / "style.safetensors"), picture(90, 60).save(tmp_path / "photo.png")
    calls = [
        USUAL | call | {name: str(tmp_path / call[name]) for name in call.keys() & {"lora", "image"}} for call in CALLS
    ]
    words = ["--model", model, "--transformer", file, "--dtype", "float32", "--ulysses_degree", 2]
    made = [
        generate(ranks, 2, tmp_path / str(number), *words, "--prompt", "a cat", *_as_flags(call))[0][0]
        for number, call in enumerate(calls)
    ]
    with patch.dict(os.environ, two_cards):
        with wrapper.Pool(model, transformer=file, dtype=torch.float32, ulysses_degree=2) as pool:
            pooled = [pool("a cat", **call).images[0] for call in calls]
        with Server(*words, "--lora_modules", f"style={tmp_path}/style.safetensors") as server:
            served = [_served(server, call) for call in calls]
    assert len({PIL.Image.open(path).tobytes() for path in made}) == len(CALLS)
    for call, path, from_pool, from_server in zip(calls, made, pooled, served, strict=True):
        assert is_same(from_pool, PIL.Image.open(path)) and is_same(from_server, PIL.Image.open(path)), call
        assert json.loads(from_pool.info["Comment"]) == read_record(path)
        ours, theirs = json.loads(from_server.text["Comment"]), without_paths(read_record(path), tmp_path)
        for record in (ours, theirs) if "image" in call else ():  # An upload has no path.
            record["files"], record["flags"]["input"] = [*record["files"].values()], None
        assert ours == theirs


@contextmanager
def before_each_call(*changes):
    """On the first rank, in turn."""

    def run(runner, *args, stock=Runner.run, waiting=iter(changes)):  # noqa: B008
        if runner.world.rank == 0:
            next(waiting, lambda: None)()
        return stock(runner, *args)

    with patch.object(Runner, "run", run):
        yield


def _meanwhile(function, arguments, *words):
    with before_each_call(lambda: None, lambda: function(*arguments)):
        return command(*words)


@pytest.mark.parametrize("flag", ["--input_images", "--lora"])
def test_a_record_names_the_bytes_that_were_read(ranks, saved, flag, tmp_path):
    first, second = (tmp_path / f"{name}.{'png' if 'input' in flag else 'safetensors'}" for name in "ab")
    for seed, file in enumerate((first, second)):
        picture(80, 48, seed).save(file) if "input" in flag else save_file(_lora_weights("flux", 1000 * seed), file)
    words, digests = (
        [*saved("flux"), "--prompt", "a", "b", flag, first],
        [digest_of(str(file)) for file in (first, second)],
    )
    line = [*words, "--output_directory", tmp_path / "during"]
    assert ranks.run_uninitialised(1, _meanwhile, shutil.copy, (second, first), *line)[0][0] == 0
    during, (afterwards, _) = sorted(tmp_path.glob("during/0*")), generate(ranks, 1, tmp_path / "after", *words)
    assert [read_record(path)["files"][str(first)] for path in during] == digests
    assert_same(during[1:], afterwards[1:])


def test_a_lora_that_is_deleted_stays_loaded_and_a_folder_that_is_moved_stops_the_run(ranks, saved, tmp_path):
    save_file(_lora_weights("flux", 0), lora := tmp_path / "a.safetensors")
    words = [*saved("flux"), "--prompt", *"abcdef", "--output_directory", folder := tmp_path / "out"]
    ((status, screen),) = ranks.run_uninitialised(1, _meanwhile, os.remove, (lora,), *words, "--lora", lora)
    assert (
        status == 0 and "Made 6" in screen and len({str(read_record(path)["files"]) for path in folder.glob("0*")}) == 1
    )
    ((status, screen),) = ranks.run_uninitialised(1, _meanwhile, os.rename, (folder, tmp_path / "moved"), *words)
    assert status == 1 and "moved" in screen and "Made 6" not in screen


def test_a_closed_output_and_a_closed_terminal_spoil_nothing(saved, tmp_path):
    def start(*prompts):
        words = [COMMAND, *saved("flux"), "--prompt", *prompts, "--output_directory", tmp_path / "out"]
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "start_new_session": True}
        process = subprocess.Popen(list(map(str, words)), env=os.environ | {"TMPDIR": temporary}, **streams)
        process.stdout.readline(), process.stdout.close()
        return process

    with tempfile.TemporaryDirectory() as temporary:
        killed = start(*range(5000))
        until(lambda: list(Path(temporary).glob("dit-wrapper*")), 60)
        os.killpg(killed.pid, signal.SIGKILL), killed.wait()
        assert start(*"abcd").wait(120) == 0 and not list(Path(temporary).glob("dit-wrapper*"))
        hung_up, before = start(*range(5000)), len(list(tmp_path.glob("out/0*")))
        until(lambda: len(list(tmp_path.glob("out/0*"))) > before + 1)
        os.killpg(hung_up.pid, signal.SIGHUP)
        assert hung_up.wait(60) == 128 + signal.SIGHUP and not list(Path(temporary).glob("dit-wrapper*"))
    assert before >= 4 and (tmp_path / "out/timings-2.json").exists()


def test_too_many_results_are_refused_before_any_is_built(tmp_path):
    for number in range(200):
        picture(8, 8).save(tmp_path / f"{number}.png")
    sweep = ["--guidance_scale", *range(100), "--num_inference_steps", *range(1, 101)]
    with patch("wrapper.cli.requests._expand", side_effect=AssertionError):
        status, screen = command("--model", "FLUX.1-dev", "--prompt", "a", "--input_images", tmp_path, *sweep)
    assert status == 1 and "1,000,000" in screen


def test_a_server_follows_the_bytes_of_its_weights_and_knows_its_names(two_cards, tmp_path):
    CASES["flux"].build().save_pretrained(tmp_path / "flux")
    file = tmp_path / "flux/transformer/diffusion_pytorch_model.safetensors"
    with Server("--model", tmp_path / "flux", *SIZE, "--ulysses_degree", 2, env=os.environ | two_cards) as server:
        first, ranks = server.draw(seed=0), server.ranks()
        file.touch()
        assert is_same(server.draw(seed=0, model="gpt-image-1"), first) and server.ranks() == ranks
        weights = {name: weight.clone() for name, weight in load_file(file).items()}
        file.write_bytes(save(weights | {"proj_out.bias": weights["proj_out.bias"] + 1}, {"format": "pt"}))
        assert not is_same(changed := server.draw(seed=0, model="flux"), first) and server.ranks() != ranks
        assert len({json.loads(item.text["Comment"])["contents"]["flux"] for item in (first, changed)}) == 2
        status, _, reply = server.send("/v1/images/generations", {"prompt": "a", "model": "fsat"})
        assert status == 404 and "only flux" in reply["error"]["message"]


def test_an_input_that_is_lacking_or_would_not_be_read_is_refused(ranks, saved, tmp_path):
    picture(80, 48).save(first := tmp_path / "a.png"), other_picture(80, 48).save(last := tmp_path / "b.png")
    words = [*saved("wan-ti2v-image"), "--num_frames", 5, "--output_directory", tmp_path]
    line = [*words, "--prompt", "a", "--input_images", first, "--input", f"last_image={last}"]
    ((status, screen),) = ranks.run_uninitialised(1, command, *line)
    assert status == 1 and "would not read `last_image`" in screen
    with wrapper.Pool(words[1], dtype=torch.float32) as pool:
        assert "would not read `last_image`" in error_of(pool, prompt="a", image=first, last_image=picture(80, 48))
    with Server(*words) as server:
        status, _, reply = server.send("/v1/videos", {"prompt": "a"})
        upload = f"data:image/png;base64,{base64.b64encode(first.read_bytes()).decode()}"
        both = server.send("/v1/videos", {"prompt": "a", "input_reference": upload, "last_image": upload})
    assert both[0] == 400 and "would not read `last_image`" in both[2]["error"]["message"]
    assert status == 400 and "needs an input" in reply["error"]["message"]


def test_from_repeats_the_records_layout_or_says_that_it_cannot(ranks, saved, tmp_path):
    (first,), _ = generate(ranks, 2, tmp_path / "first", *saved("flux"), "--prompt", "a", "--shares", 2, 1)
    (again,), _ = generate(ranks, 2, tmp_path / "again", "--from", first)
    assert read_record(again) == read_record(first)
    assert "may differ from it by rounding" in generate(ranks, 1, tmp_path / "alone", "--from", first)[1][0]


def test_results_share_a_call_where_the_card_would_wait_for_weights(ranks, saved, folders, tmp_path):
    words = [*saved("flux"), "--model", folders("flux"), "--prompt", "a cat", "an ox", "--num_images_per_prompt", 2]
    for name, flags, batches in (("chosen", [], [4]), ("given", ["--batch_size", 2], [2, 2])):
        line = [*words, *flags, "--memory_limit", "1MB", "--output_directory", tmp_path / name]
        ((seen, screen),) = ranks.run_uninitialised(1, _behind_a_slow_slot, *line)
        assert seen == batches and ("Batch size: 4 (chosen" in screen) == (name == "chosen"), screen
    assert_same(sorted(tmp_path.glob("chosen/0*")), generate(ranks, 1, tmp_path / "alone", *words)[0])


@only_weights_count()
def _behind_a_slow_slot(*words):
    with (
        patch.object(Cuda, "capped"),  # The activations are not counted.
        patch.object(placement, "measure_host_bandwidth", return_value=1e5),
        patch.object(Runner, "run", autospec=True, side_effect=Runner.run) as run,
    ):
        status, screen = command(*words)
    assert status == 0, screen
    return [len(call.args[1].own["prompt"]) for call in run.call_args_list], screen


SLOW_SLOT = """
import os
from wrapper.flux.flux1 import PLAN
from wrapper.memory import activations, placement

if "RANK" in os.environ:
    stock = placement.Placing.__init__
    placement.Placing.__init__ = lambda placing, *_: stock(placing, placement.Limits([1e6]), 1e5)
    activations.of_vae, activations.of_blocks = (lambda *_: (0, 0)), lambda *_: 0
"""


def test_a_pools_map_batches_calls_that_are_alike(two_cards, folders, tmp_path):
    (plan := tmp_path / "plan.py").write_text(SLOW_SLOT)  # It is run on each rank.
    calls = [USUAL | {"prompt": text, "seed": seed, "num_inference_steps": 1} for seed, text in enumerate("abc")]
    settings = {"dtype": torch.float32, "ulysses_degree": 1, "plan": plan}
    with patch.dict(os.environ, two_cards), wrapper.Pool(folders("flux"), **settings) as pool:
        alone = [pool(**call).images[0] for call in calls]
        with patch.object(wrapper.Pool, "_task_for", autospec=True, side_effect=wrapper.Pool._task_for) as tasks:
            together = [output.images[0] for output in pool.map(calls)]
    assert [len(task.args[1]) for task in tasks.call_args_list] == [3] and all(map(is_same, together, alone))
    assert [item.info["Comment"] for item in together] == [item.info["Comment"] for item in alone]
