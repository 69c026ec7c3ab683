"""The commands on tiny pipelines saved to disk, in ranks that have torchrun's variables."""

import contextlib
import io
import json
import re
import time
from pathlib import Path
from unittest.mock import patch

import av
import numpy as np
import PIL.Image
import pytest
import torch
from safetensors.torch import save_file

import wrapper
from harness.tensors import distance
from tests.runtime.test_changes import _lora_weights
from tests.test_scripts import pixels
from tests.tiny import CASES
from tests.tiny.parts import half_mask, picture
from wrapper.cli import making
from wrapper.cli.main import main
from wrapper.cli.options import parse
from wrapper.cli.requests import read_requests
from wrapper.engine import comparison
from wrapper.engine.runner import Runner
from wrapper.engine.starting import follow, is_follower, start_engine
from wrapper.results import videos
from wrapper.results.result import Result, encode, read_record

pytestmark = pytest.mark.cards


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The words that name a tiny model and a small size."""
    root = tmp_path_factory.mktemp("models")

    def words(name):
        if not (root / name).exists():
            CASES[name].build().save_pretrained(root / name)
        size = ["--height", 80, "--width", 48, "--num_inference_steps", 3, "--dtype", "float32"]
        size += ["--max_sequence_length", 8] * (not name.startswith("sd"))
        return ["--model", root / name, *size, *["--num_frames", 5] * (name in ("wan", "cogvideox"))]

    return words


def command(*words, crf="0"):
    """The exit status, and what was printed."""
    lossless = patch.object(videos, "CRF", crf)  # Lossy coding would spread a difference of one level.
    with lossless, contextlib.redirect_stdout(io.StringIO()) as screen, contextlib.redirect_stderr(screen):
        return main([str(word) for word in words]), screen.getvalue()


def generate(ranks, count, folder, *words, **settings):
    """The results in the folder, and what each rank printed."""
    results = ranks.run_uninitialised(count, command, *words, "--output_directory", folder, **settings)
    statuses, screens = zip(*results, strict=True)
    assert set(statuses) == {0}, screens
    return sorted(folder.glob("0*")), screens


def assert_same(results, expected):
    assert [path.name for path in results] == [path.name for path in expected] != []
    for actual, stock in zip(results, expected, strict=True):
        assert np.abs(pixels(actual).astype(int) - pixels(stock)).mean() < 0.3  # A level may round the other way.


def test_a_prompt_file_gives_the_stock_results_in_any_layout_and_resumes(ranks, saved, tmp_path):
    texts = ["a cat", "../../$(touch x)", "a cat", "an ox", "fox"]
    (tmp_path / "prompts.txt").write_text("\n".join(texts))
    words = [*saved("flux"), "--dataset_path", tmp_path / "prompts.txt"]
    alone, _ = generate(ranks, 1, tmp_path / "one", *words)
    arguments = {"height": 80, "width": 48, "num_inference_steps": 3, "max_sequence_length": 8}
    stock = CASES["flux"].build()("a cat", **arguments, generator=torch.Generator().manual_seed(43)).images[0]
    assert np.abs(pixels(alone[2]).astype(int) - np.asarray(stock)).max() <= 1

    results, screens = generate(ranks, 4, tmp_path / "four", *words, "--data_parallel_degree", 2)
    assert_same(results, alone)
    assert "Layout: Ulysses 2 x data 2\n" in screens[0] and "5/5 results [" in screens[0]
    assert not any("%|" in screen or "Layout" in screen for screen in screens[1:])
    assert list(json.loads((tmp_path / "four/timings.json").read_text())["seconds"]).count(results[3].stem) == 1

    results[1].unlink()
    (tmp_path / "prompts.txt").write_text("\n".join([*texts, "new"]))
    before = {path: path.stat().st_mtime_ns for path in (tmp_path / "four").iterdir() if path.suffix != ".html"}
    results, screens = generate(ranks, 3, tmp_path / "four", *words, "--data_parallel_degree", 3)
    assert "2 to make, and 4 already" in screens[0] and "timings-2.json" in screens[0]
    assert before == {path: path.stat().st_mtime_ns for path in before}
    assert_same(results[:5], alone)
    assert len(generate(ranks, 1, tmp_path / "four", *words, "--seed", 1)[0]) == 12


@pytest.mark.parametrize("name", ["qwen", "wan"])
def test_a_result_has_the_flags_that_make_it_again(ranks, saved, name, tmp_path):
    words = [*saved(name), "--prompt", "a café", "--negative_prompt", "dull", "--guidance_scale", 3, "--flow_shift", 2]
    words += ["--cache_method", "taylorseer", "--cache_config", '{"warmup_steps": 1}']
    (result,), screens = generate(ranks, 2, tmp_path / "first", *words)
    assert "Layout: CFG 2 (chosen" in screens[0]
    if name == "wan":
        with av.open(result) as video:
            comment = video.metadata["comment"]
    else:
        comment = PIL.Image.open(result).text["Comment"]
    flags = json.loads(comment)["flags"]
    again = [f"--{flag}={json.dumps(value) if isinstance(value, dict) else value}" for flag, value in flags.items()]
    assert_same(generate(ranks, 1, tmp_path / "again", *again)[0], [result])
    assert pixels(result).shape == ((5, 80, 48, 3) if name == "wan" else (80, 48, 3))


@pytest.fixture
def inputs(tmp_path, monkeypatch):
    picture(100, 70).save(tmp_path / "photo.jpg")
    half_mask(100, 70).save(tmp_path / "mask.png")
    (tmp_path / "clip.mp4").write_bytes(encode(Result(np.random.default_rng(0).random((5, 80, 48, 3))), {})[0])
    save_file(_lora_weights("flux", 0), tmp_path / "lora.safetensors")
    save_file({"unet.lora_A.weight": torch.zeros(1)}, tmp_path / "other.safetensors")
    CASES["flux-controlnet"].build().controlnet.save_pretrained(tmp_path / "controlnet")
    return lambda words: [word.replace("@", f"{tmp_path}/") for word in words.split()]


@pytest.mark.parametrize(
    ("name", "what", "how"),
    [
        ("flux", "--lora @lora.safetensors --lora_scale 0.5", "--fully_shard_degree 2 --use_parallel_vae"),
        ("flux", "--input_images @photo.jpg --input mask_image=@mask.png --resize_input_images", "--ring_degree 2"),
        ("flux", "--controlnet @controlnet --input control_image=@photo.jpg", "--shard_dit --num_iterations 2"),
        ("zimage", "--attention_backend sdpa_math --enable_tiling", "--enable_model_cpu_offload --cfg_degree 2"),
        ("wan-v2v", "--input_video @clip.mp4", "--enable_group_cpu_offload --enable_slicing --ulysses_degree 2"),
        ("cogvideox", "--pipeline_arguments {\"use_dynamic_cfg\":true}", "--ulysses_degree 2 --warmup_calls 1"),
        ("sdxl", "--unet_mode corrected_async_gn --unet_warmup_steps 3", "--ulysses_degree 2"),
    ],
)  # fmt: skip
def test_features_change_the_result_as_on_one_rank(ranks, saved, inputs, name, what, how, tmp_path):
    words = [*saved(name), "--prompt", "a cat", *inputs(what)]
    with contextlib.ExitStack() as stack:
        stack.callback(ranks.run, "U2", _reset_backend)
        assert_same(
            generate(ranks, 2, tmp_path / "two", *words, *how.split())[0],
            generate(ranks, 1, tmp_path / "one", *words)[0],
        )
    if name == "flux":
        (plain,), _ = generate(ranks, 1, tmp_path / "plain", *saved(name), "--prompt", "a cat")
        assert np.abs(pixels(plain).astype(int) - pixels(*(tmp_path / "two").glob("0*"))).mean() > 1


def _reset_backend():
    from diffusers.models.attention_dispatch import AttentionBackendName, _AttentionBackendRegistry

    _AttentionBackendRegistry.set_active_backend(AttentionBackendName.NATIVE)


def test_the_dtype_reaches_every_model(ranks, saved, inputs, tmp_path):
    words = [*saved("flux"), *inputs("--controlnet @controlnet --input control_image=@photo.jpg"), "--prompt", "a"]
    (dtypes,) = ranks.run_uninitialised(1, after_a_call, _dtypes, *words, "--dtype", "bfloat16")
    assert set(dtypes.values()) == {torch.bfloat16} and "controlnet" in dtypes


def after_a_call(look, *words):
    """What `look` makes of the first rank's runner, once the engine has made the words' first request."""
    options = parse([str(word) for word in words])
    if is_follower(options.config):
        return follow(options.config)
    (request, *_), _ = read_requests(options)
    with start_engine(options.config) as engine:
        engine.choose_layout(request, 1)
        engine.load(request)
        engine.submit([request], lambda _: None).future.result()
        return engine.dispatcher.run_on_all(lambda worker: look(worker.subject))


def _dtypes(runner):
    return {name: model.dtype for name, model in runner.pipe.components.items() if isinstance(model, torch.nn.Module)}


def test_wans_vae_stays_in_fp32(ranks, saved):
    (dtypes,) = ranks.run_uninitialised(1, after_a_call, _dtypes, *saved("wan"), "--prompt", "a", "--dtype", "bfloat16")
    assert dtypes == {"vae": torch.float32, "transformer": torch.bfloat16, "text_encoder": torch.bfloat16}


def test_compiling_reaches_the_blocks(ranks, saved, tmp_path):
    assert ranks.run_uninitialised(2, _compiled, *saved("flux"), "--output_directory", tmp_path) == [4, 4]


def _compiled(*words):
    """Inductor itself is tested with the library."""
    with patch.object(torch, "compile", side_effect=lambda function, **_: function) as compile_:
        assert command(*words, "--prompt", "a cat", "--use_torch_compile", "--ulysses_degree", 2)[0] == 0
    return compile_.call_count


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("--num_frames 5", "FluxPipeline takes no `num_frames`"),
        ("--pipeline NoPipeline", "has no NoPipeline"),
        ("--attention_backend aiter_fp8", "is not one of"),
        ("--attention_backend sage", "--attention_backend sage does not work here"),
        ("--input_images @clip.mp4", "is a clip, and `image` takes a picture"),
        ("--input_images @lora.safetensors", "cannot be read as a picture"),
        ("--fully_shard_degree 4", "--fully_shard_degree must be 2"),
        ("--lora @other.safetensors", "has no weights for FluxPipeline"),
        ("--guidance_scale 1e38", "is not finite"),
    ],
)
def test_mistakes_that_need_the_model(ranks, saved, inputs, words, expected, tmp_path):
    line = [*saved("flux"), "--prompt", "a", "--output_directory", tmp_path / "out", "--ulysses_degree", 2]
    for status, screen in ranks.run_uninitialised(2, command, *line, *inputs(words)):
        assert status == 1 and expected in screen and "Traceback" not in screen
    assert {path.name for path in tmp_path.glob("out/*")} <= {"index.html"}


@pytest.mark.parametrize(("name", "dtype"), [("zimage", "float32"), ("zimage", "bfloat16"), ("wan", "bfloat16")])
def test_verify_passes_and_shows_both_results(ranks, saved, name, dtype, tmp_path):
    words = ["verify", *saved(name), "--prompt", "a cat", "--dtype", dtype, "--ring_degree", 2, "--shard_dit"]
    _, screens = generate(ranks, 2, tmp_path, *words, "--use_parallel_vae")
    assert re.search(
        r"Distance: \d.*\nSpeed-up: \d.*\n.*text.*decoding.*\n  In parallel: .*\nPeak memory of a rank: \d", screens[0]
    )
    assert pixels(*tmp_path.glob("verify.*")).shape[-3:] == (80, 3 * 48, 3)


@pytest.mark.parametrize(("dtype", "flag"), [("float32", "--use_fp8_comms"), ("bfloat16", "")])
def test_verify_fails_on_a_wrong_result(ranks, saved, dtype, flag, tmp_path):
    words = ["verify", *saved("flux"), "--prompt", "a", "--dtype", dtype, "--output_directory", tmp_path, *flag.split()]
    for status, screen in ranks.run_uninitialised(2, command if flag else _with_shards_swapped, *words):
        assert status == 1 and f"differ by more than {dtype} explains" in screen


def _with_shards_swapped(*words):
    from wrapper.distributed.segments import Segment

    with patch.object(Segment, "reorder", lambda _, tensor: tensor.roll(len(tensor) // 2, 0)):
        return command(*words)


@pytest.mark.parametrize(
    ("name", "words", "heading", "marked"),
    [
        ("flux", "--height 4096 --width 4096", "65,536 tokens, unguided", "Ulysses 4"),
        ("flux", "--height 1024 --width 512 --ring_degree 4", "2,048 tokens, unguided", "Ring 4"),
        ("qwen", "--height 512 --width 512 --negative_prompt dull", "1,024 tokens, guided", "CFG 2 x data 2"),
        ("wan", "--guidance_scale 1 --prompt a b c d", "30 tokens, unguided", "data 4"),
        ("mochi", "--height 2048 --width 2048 --num_frames 49", "147,456 tokens, guided", "Ulysses 2 x CFG 2"),
        ("sdxl", "--height 512 --width 512", "tokens, guided", "CFG 2 x data 2"),
    ],
)
def test_plan_needs_no_weights(saved, name, words, heading, marked, tmp_path):
    line = saved(name)
    for file in Path(line[1]).rglob("*.json"):
        (copy := tmp_path / file.relative_to(line[1])).parent.mkdir(exist_ok=True)
        copy.write_bytes(file.read_bytes())
    status, screen = command("plan", *line, "--model", tmp_path, "--nproc_per_node", 4, *words.split())
    assert status == 0 and heading in screen, screen
    assert f"With {marked}, on" in screen and re.search(rf"^{marked}  .*x \*", screen, re.MULTILINE), screen
    speed_ups = re.findall(r"(\d+\.\d)x", screen)
    assert "a projection" in screen and "Ulysses 2 x Ring 2" in screen and all(float(x) <= 4 for x in speed_ups)


def test_tiny_work_is_not_divided_unless_the_user_says_so_and_the_record_keeps_the_shares(ranks, saved, tmp_path):
    words = [*saved("flux"), "--prompt", "a cat", "--height", 16]
    alone, screens = generate(ranks, 2, tmp_path / "chosen", *words)
    assert "Layout: data 2 (chosen" in screens[0] and "Each result gets 1 of the 2 ranks" in screens[0]
    divided, screens = generate(ranks, 2, tmp_path / "stated", *words, "--shares", 2, 1)
    assert "Layout: Ulysses 2" in screens[0] and "Shares of the tokens: 2 : 1" in screens[0]
    assert_same(divided, alone)
    assert [read_record(path).get("shares") for path in (*alone, *divided)] == [None, [2, 1]]


def test_a_limit_gives_the_placement_that_plan_shows_and_the_same_result(ranks, saved, tmp_path):
    words = [*saved("flux"), "--prompt", "a cat", "--ulysses_degree", 2]
    free = re.search(
        r"all weights are on the card \(peak about (.*) MB", command("plan", *words, "--memory_limit=1GB")[1]
    )
    words += ["--memory_limit", f"{0.97 * float(free[1]):.3f}MB"]
    planned = re.search(r"Placement within .*?: (.*)\nTime: \d.*\nPace: \d", command("plan", *words)[1])[1]
    results, screens = generate(ranks, 2, tmp_path / "limited", *words)
    assert f"Placement: {planned}\n" in screens[0] and "Placement" not in screens[1]
    assert_same(results, generate(ranks, 1, tmp_path / "free", *words[:-4])[0])
    for status, screen in ranks.run_uninitialised(2, command, *words[:-1], "20KB", "--output_directory", tmp_path):
        assert status == 1 and "needs about" in screen


def test_quantising_is_in_the_record_and_the_name(ranks, saved, tmp_path):
    words = [*saved("flux"), "--prompt", "a cat"]
    (exact,), _ = generate(ranks, 1, tmp_path, *words)
    (quantised,) = set(generate(ranks, 1, tmp_path, *words, "--quantize", "int8")[0]) - {exact}
    assert json.loads(PIL.Image.open(quantised).text["Comment"])["flags"]["quantize"] == "int8"
    assert 0 < np.abs(pixels(quantised).astype(int) - pixels(exact)).mean() < 5


@pytest.mark.parametrize("exchange", ["overlapped", "lanes"])
def test_the_exchange_flag_reaches_attention(ranks, saved, exchange):
    words = [*saved("flux"), "--prompt", "a cat", "--ulysses_degree", 2, "--exchange", exchange]
    assert f"Last call: the {exchange} exchange" in ranks.run_uninitialised(2, after_a_call, _described, *words)[0]


def _described(runner):
    return wrapper.describe(runner.pipe)


@pytest.mark.parametrize(("pause", "status"), [(0.6, 0), (6, 1)])
def test_a_replica_is_taken_for_stopped_only_when_it_makes_no_step(ranks, saved, pause, status, tmp_path):
    words = [*saved("flux"), "--prompt", "a", "b", "--data_parallel_degree", 2, "--output_directory", tmp_path]
    words += ["--num_iterations", 1 if status else 5]
    results = ranks.run_uninitialised(2, _second_replica_is_slow, pause, *words)
    assert [own for own, _ in results] == [status] * 2 and ("A replica has stopped" in results[0][1]) == bool(status)


def _second_replica_is_slow(pause, *words):
    stock_call, stock_run = Runner.run, making.Making.run

    def slow_call(runner, *args):
        time.sleep(pause * runner.world.replica)
        return stock_call(runner, *args)

    def impatient(run, *args):  # Only now: how long the ranks take to start is not under test.
        object.__setattr__(run._engine.config, "timeout", 2)
        return stock_run(run, *args)

    with patch.object(Runner, "run", slow_call), patch.object(making.Making, "run", impatient):
        return command(*words)


def test_verify_rounds_a_large_output_in_place_and_in_pieces():
    pipe = CASES["flux"].build()
    layer, inputs = pipe.transformer.proj_out, torch.ones(4096, pipe.transformer.proj_out.in_features)
    with (
        torch.no_grad(),
        patch.object(comparison, "_NUDGED_AT_ONCE", 1000),
        patch("torch.rand", wraps=torch.rand) as rand,
    ):
        stock = layer(inputs)
        with comparison._rounding_differently(pipe, torch.device("cpu")):
            rounded = layer(inputs)
    assert max(item.args[0].numel() for item in rand.call_args_list) == 1000
    assert 0 < distance(rounded, stock) < torch.finfo(torch.float32).eps


def test_verify_gives_the_distance_of_quantised_weights(ranks, saved, tmp_path):
    _, screens = generate(ranks, 2, tmp_path, "verify", *saved("flux"), "--prompt", "a", "--quantize", "fp8")
    assert 1e-5 < float(re.search(r"Against float32: distance (\S+),", screens[0])[1]) < 0.1


def test_plan_names_what_sets_the_pace_and_the_flag_that_helps(tmp_path):
    index = {"_class_name": "Flux2Pipeline", "transformer": ["diffusers", "Flux2Transformer2DModel"]}
    (tmp_path / "transformer").mkdir(), (tmp_path / "transformer/config.json").write_text("{}")
    (tmp_path / "model_index.json").write_text(json.dumps(index))
    status, screen = command("plan", "--model", tmp_path, "--nproc_per_node", 2, "--card", 4090, "--height", 512, 1024)
    assert status == 0 and screen.count("set by each card's slot") == 2 and "Host: at most 64" in screen, screen
    assert re.search(r"try --quantize fp8.* or --num_images_per_prompt 8", screen)
