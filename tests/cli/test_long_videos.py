"""Video from draft to final: refining, going on from a clip, and windows."""

import json
import signal
from unittest.mock import patch

import diffusers
import numpy as np
import PIL.Image
import pytest
import torch

import wrapper
from harness.tensors import noise
from tests.cli.test_batches import parsed, results_in
from tests.cli.test_commands import command, generate, saved  # noqa: F401
from tests.hub import publish
from tests.loading.test_loras import saved as saved_lora
from tests.memory.placed import only_weights_count
from tests.stock_windows import assert_same_frames, at_sigmas, from_pictures, levels, refined, wan_22, with_masks
from tests.test_scripts import pixels
from tests.tiny import CASES
from tests.tiny.parts import picture
from wrapper.cli.making import Making
from wrapper.cli.stopping import Stopped
from wrapper.engine.runner import Runner
from wrapper.inputs.media import read_inputs
from wrapper.inputs.videos import frames_at_rate, sound_of
from wrapper.memory import choice
from wrapper.results.long_videos import LongVideo
from wrapper.results.page import PREVIEW
from wrapper.results.result import read_record
from wrapper.results.videos import encode_mp4

pytestmark = pytest.mark.cards
CALL = {"height": 80, "width": 48, "num_inference_steps": 3, "max_sequence_length": 8}
LIGHTNING = [1, 0.9375, 2.5 / 3, 0.625]


def frames_in(video):
    """Those that --lossless_frames has saved."""
    return np.stack([PIL.Image.open(path) for path in sorted(video.with_suffix("").iterdir())])


def as_read(clip):
    return np.array(read_inputs({"video": [str(clip)]}, None, None, False)["video"])


def made(ranks, count, folder, *words):
    generate(ranks, count, folder, *words, "--lossless_frames")
    (video,) = folder.glob("*.mp4")
    return video


def _streaming(*words):
    """The command, with a limit under which blocks are streamed."""
    stock = choice.choose

    def choose(models, machine):
        machine = machine._replace(shard_ranks=1)
        with patch.object(choice, "choose", stock):
            return stock(models, machine._replace(limit=choice.limit_giving("streamed", models, machine)))

    with only_weights_count(), patch.object(choice, "choose", choose):
        return command(*words)


def test_from_draft_to_final_with_wan_22_lightning_on_two_cards_with_streamed_blocks(ranks, tmp_path):
    def run(folder, *words):
        own = ["--model", "Wan2.2-I2V-Lightning", "--ulysses_degree", 2, "--memory_limit", "1GB", "--lossless_frames"]
        (status, screen), _ = ranks.run_uninitialised(2, _streaming, *own, *words, "--output_directory", folder)
        assert status == 0 and "blocks are streamed" in screen, screen
        return sorted(folder.glob("*.mp4"))

    (stock := wan_22()).save_pretrained(tmp_path / "model")
    (loras := tmp_path / "loras/Wan2.2-I2V-A14B-4steps-lora-rank64-Seko-V1").mkdir(parents=True)
    for seed, name in enumerate(("high", "low")):
        factors = {"A": noise(2, 32, seed=seed), "B": noise(32, 2, seed=seed)}
        weights = {f"transformer.blocks.0.ffn.net.2.lora_{part}.weight": item for part, item in factors.items()}
        saved_lora(weights, loras / f"{name}_noise_model.safetensors")
        stock.load_lora_weights(weights, adapter_name=name, load_into_transformer_2=name == "low")
    publish(tmp_path / "model", "Wan-AI/Wan2.2-I2V-A14B-Diffusers")
    publish(tmp_path / "loras", "lightx2v/Wan2.2-Lightning")
    (fox := picture(60, 100)).save(tmp_path / "fox.png")
    tiny, call = (
        ["--dtype", "float32", "--num_frames", 9],
        {"guidance_scale": 1, "num_frames": 9, "num_inference_steps": 4},
    )
    ranks.close()  # They may know another commit of those ids.

    first = ["--input_images", tmp_path / "fox.png", "--prompt", "It runs", "--seed", 1, 2, 3]
    drafts = run(tmp_path / "drafts", *first, "--height", 32, "--width", 48, *tiny)
    expected = from_pictures(at_sigmas(stock, LIGHTNING), fox, ["It runs"], 2, height=32, width=48, **call)
    assert len(drafts) == 3
    assert_same_frames(frames_in(drafts[1]), expected)

    (final,) = run(tmp_path / "final", "--from", drafts[1], "--strength", 0.5, "--height", 48, "--width", 80)
    call |= {"height": 48, "width": 80}
    generator = torch.Generator().manual_seed(2)
    expected = refined(stock, as_read(drafts[1]), fox, LIGHTNING[2:], generator, prompt="It runs", **call)
    assert_same_frames(frames_in(final), expected)

    (long,) = run(tmp_path / "long", "--continue_video", final, "--prompt", "It lies down", "--windows", 2, *tiny)
    start = as_read(final)
    expected = from_pictures(
        at_sigmas(stock, LIGHTNING), PIL.Image.fromarray(start[-1]), ["It lies down"] * 2, 42, **call
    )
    assert_same_frames(frames_in(long), [*start, *expected[1:]])
    assert pixels(long).shape == (9 + 2 * 8, 48, 80, 3)
    (again,) = run(tmp_path / "again", "--from", long)
    assert again.name == long.name and np.array_equal(frames_in(again), frames_in(long))
    assert sorted(path.suffix for path in long.parent.iterdir()) == ["", ".html", ".json", ".mp4"]


def test_windows_from_text_have_their_own_prompts_and_a_stopped_run_resumes_at_its_window(ranks, saved, tmp_path):
    words = [
        *saved("wan-ti2v"),
        "--num_frames",
        5,
        "--prompt",
        "one",
        "--window_prompts",
        "two",
        "three",
        "--windows",
        4,
    ]
    words += ["--output_directory", tmp_path, "--lossless_frames"]
    ((status, screen),) = ranks.run_uninitialised(1, _stopped_after_windows, 3, *words)
    (folder,) = tmp_path.glob("*.unfinished")
    assert status != 0 and not results_in(tmp_path), screen
    (folder / "0003.npz").write_bytes((folder / "0003.npz").read_bytes()[:-200])
    (status, screen, prompts), _ = ranks.run_uninitialised(2, _noting_prompts, *words, "--cfg_degree", 2)
    assert (
        status == 0 and "goes on at window 3 of 4" in screen and prompts == ["three", "three"] and not folder.exists()
    )

    text, generator = CASES["wan-ti2v"].build(), torch.Generator().manual_seed(42)
    pipe = diffusers.WanImageToVideoPipeline(**text.components, expand_timesteps=True)
    frames = list(levels(text("one", **CALL, num_frames=5, generator=generator).frames[0]))
    for prompt in ("two", "three", "three"):
        window = pipe(PIL.Image.fromarray(frames[-1]), prompt, **CALL, num_frames=5, generator=generator)
        frames += list(levels(window.frames[0])[1:])
    (video,) = tmp_path.glob("*.mp4")
    assert_same_frames(frames_in(video), frames)
    assert read_record(video)["flags"]["window_prompts"] == ["two", "three"]


def _stopped_after_windows(count, *words):
    stock = LongVideo.add

    def add(video, window):
        stock(video, window)
        if window.handover.windows == count:
            raise Stopped(signal.SIGINT)

    with patch.object(LongVideo, "add", add):
        return command(*words)


def _noting_prompts(*words):
    with patch.object(Runner, "run", autospec=True, side_effect=Runner.run) as run:
        return *command(*words), [call.args[1].own["prompt"] for call in run.call_args_list]


@pytest.mark.parametrize("start", ["text", "a clip", "a control video"])
def test_vace_goes_on_from_several_frames(ranks, saved, start, tmp_path):
    wrapper.save_video([picture(80, 48, seed) for seed in range(13)], clip := tmp_path / "clip.mp4", 16)
    given = {"text": [], "a clip": ["--continue_video", clip], "a control video": ["--input_video", clip]}[start]
    words = [*saved("wan-vace"), "--num_frames", 9, "--prompt", "a", "--window_prompts", "b", *given]
    own = {
        "a clip": {"frames": as_read(clip)},
        "a control video": {"control": list(map(PIL.Image.fromarray, as_read(clip)))},
    }
    expected = with_masks(CASES["wan-vace"].build(), "ab", 42, 5, **own.get(start, {}), **CALL, num_frames=9)
    assert_same_frames(frames_in(made(ranks, 2, tmp_path / "out", *words, "--ulysses_degree", 2)), expected)
    assert len(expected) == (21 if start == "a clip" else 13)


def test_a_long_draft_is_refined_window_by_window_and_only_the_last_ends_on_its_picture(ranks, saved, tmp_path):
    (first := picture(80, 48)).save(tmp_path / "first.png"), (last := picture(80, 48, 1)).save(tmp_path / "last.png")
    words = [
        *saved("wan-i2v-two-experts"),
        "--num_frames",
        5,
        "--prompt",
        "a",
        "--windows",
        2,
        "--num_inference_steps",
        4,
    ]
    words += ["--input_images", tmp_path / "first.png", "--input", f"last_image={tmp_path}/last.png"]
    draft = made(
        ranks, 1, tmp_path / "draft", *words, "--scheduler", "FlowMatchEulerDiscreteScheduler", "--sigmas", *LIGHTNING
    )
    video = made(ranks, 1, tmp_path / "final", "--from", draft, "--strength", 0.8)
    pipe, generator = CASES["wan-i2v-two-experts"].build(), torch.Generator().manual_seed(42)
    one = refined(pipe, as_read(draft)[:5], first, LIGHTNING[1:], generator, prompt="a", **CALL)
    start = PIL.Image.fromarray(one[-1])
    two = refined(pipe, as_read(draft)[4:], start, LIGHTNING[1:], generator, prompt="a", last_image=last, **CALL)
    assert_same_frames(frames_in(video), [*one, *two[1:]])
    (request,), _ = parsed("--from", video, "--continue_video", video)
    assert request.settings.inputs == {"continue_video": (str(video),)} and request.settings.window_count == 1
    assert request.settings.strength is None and request.settings.sigmas == tuple(LIGHTNING)


def test_a_continued_clip_keeps_its_speed_its_sound_and_its_last_frame(ranks, saved, tmp_path):
    ramp = np.arange(0, 240, 8, dtype=np.uint8)[:, None, None, None] + np.zeros((50, 70, 3), np.uint8)
    tone = 0.5 * np.sin(np.arange(44_100, dtype=np.float32) / 10)[None]
    (clip := tmp_path / "a clip: 100%.mp4").write_bytes(encode_mp4(ramp, 30, "", tone, 44_100))
    words = ["--model", saved("wan-i2v-two-experts")[1], "--num_frames", 5, "--num_inference_steps", 1, "--prompt", "a"]
    video = made(ranks, 1, tmp_path / "out", *words, "--continue_video", clip)
    frames = frames_in(video)
    assert (
        frames.shape == (16 + 4, 48, 64, 3) and np.abs(frames[:16].mean((1, 2, 3)) - np.linspace(0, 232, 16)).max() < 12
    )
    assert abs(frames[15].mean() - 232) < 2
    sound, rate = sound_of(str(video))
    assert sound.shape[1] / rate == pytest.approx(1, abs=0.1) and 0.2 < sound.std() < 0.4
    assert [times for _, times in frames_at_rate(str(clip), 60)] == [2] * 29 + [1]


@pytest.mark.parametrize(
    ("name", "words", "expected"),
    [
        ("wan", "--windows 2", "cannot go on from a frame, as --windows needs"),
        ("flux", "--continue_video @clip.mp4", "cannot go on from a frame, as --continue_video needs"),
        (
            "wan-ti2v",
            "--continue_video @fox.png",
            "is a picture, and `continue_video` takes a clip. Use --input_images",
        ),
        ("wan-ti2v", "--input_images @clip.mp4", "Use --continue_video to go on from it, or --input_video"),
        ("wan-ti2v", "--continue_video @clip.mp4 --input_images @fox.png", "would both give the start"),
        ("wan-ti2v", "--input continue_video=@clip.mp4 continue_video=@clip.mp4", "Only one clip"),
        ("wan-ti2v", "--windows 2 --num_frames 4", "needs at least 5 frames"),
        ("wan-ti2v", "--windows 2 --window_prompts b c", "need 3 --windows"),
        ("wan-ti2v", '--windows 2 --pipeline_arguments {"num_videos_per_prompt":2}', "one video in each call"),
        ("wan-vace", "--windows 2 --num_frames 5 --input_video @clip.mp4", "which has 9 frames, and has only 5"),
        ("wan-i2v-two-experts", "--windows 2", "needs an input as its `image`"),
        ("wan-ti2v", "--windows 2 --exact_attention_steps 2", "is for an approximate --attention_backend"),
    ],
)
def test_mistakes_are_refused_before_the_load(ranks, saved, name, words, expected, tmp_path):
    picture(80, 48).save(tmp_path / "fox.png"), wrapper.save_video([picture(80, 48)] * 5, tmp_path / "clip.mp4", 16)
    line = [*saved(name), "--prompt", "a", "--output_directory", tmp_path, *words.replace("@", f"{tmp_path}/").split()]
    ((status, screen),) = ranks.run_uninitialised(1, command, *line)
    assert status == 1 and expected in screen and "Loading" not in screen, screen


def test_a_windows_prompt_is_checked_like_any_other_and_may_come_from_a_sheet(ranks, saved, tmp_path):
    (sheet := tmp_path / "sheet.jsonl").write_text(json.dumps({"prompt": "a", "window_prompts": ["b", "c" * 600]}))
    words = ["--model", saved("wan-ti2v")[1], "--dataset_path", sheet, "--dataset_columns", "all"]
    ((status, screen),) = ranks.run_uninitialised(1, command, *words, "--output_directory", tmp_path)
    assert status == 1 and "line 1: The prompt of window 3 has 600 tokens" in screen


def test_a_clip_that_changes_while_it_is_continued_gives_no_result(ranks, saved, tmp_path):
    wrapper.save_video([picture(80, 48)] * 5, clip := tmp_path / "clip.mp4", 16)
    words = [*saved("wan-ti2v"), "--num_frames", 5, "--prompt", "a", "--continue_video", clip]
    ((status, screen),) = ranks.run_uninitialised(1, _changing, clip, *words, "--output_directory", tmp_path / "out")
    assert (
        status == 1 and "has changed while it was being continued" in screen and not list(tmp_path.glob("out/0*.mp4"))
    )


def _changing(clip, *words):
    stock = Runner.run

    def run(*args):
        wrapper.save_video([picture(80, 48, 1)] * 5, clip, 16)
        return stock(*args)

    with patch.object(Runner, "run", run):
        return command(*words)


def test_the_folder_has_a_moving_preview_and_a_page_for_it_only_while_the_run_goes_on(ranks, saved, tmp_path):
    words = [*saved("wan"), "--prompt", "a", "--num_frames", 9, "--output_directory", tmp_path]
    (((status, _), frames, page),) = ranks.run_uninitialised(1, _looking_before_saving, tmp_path, *words)
    assert status == 0 and frames == 3 and f'data-file="{PREVIEW}"' in page
    assert not (tmp_path / PREVIEW).exists() and 'data-file=""' in (tmp_path / "index.html").read_text()


def _looking_before_saving(folder, *words):
    seen, stock = [], Making._save

    def save(*args):
        seen.extend([PIL.Image.open(folder / PREVIEW).n_frames, (folder / "index.html").read_text()])
        stock(*args)

    with patch.object(Making, "_save", save):
        return command(*words), *seen


@pytest.mark.parametrize(("limit", "ranks_count", "turns"), [("23GB", 1, 2), ("15GB", 2, 2), ("23GB", 2, 1)])
def test_wan_at_720p_fits_small_cards_with_no_flag(limit, ranks_count, turns, tmp_path):
    classes = {"transformer": "WanTransformer3DModel", "vae": "AutoencoderKLWan"}
    for name in classes:
        (tmp_path / name).mkdir(), (tmp_path / name / "config.json").write_text("{}")
    index = {"_class_name": "WanPipeline", **{name: ["diffusers", kind] for name, kind in classes.items()}}
    (tmp_path / "model_index.json").write_text(json.dumps(index))
    words = ["--height", 720, "--width", 1280, "--memory_limit", limit, "--ulysses_degree", ranks_count]
    status, screen = command("plan", "--model", tmp_path, *words)
    assert status == 0 and ("the VAE is divided" if turns == 1 else f"bands in {turns} turns") in screen, screen
