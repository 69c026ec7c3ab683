"""The server and the pool refine, continue and join windows as the stock calls do."""

import base64
import io
import os
from contextlib import suppress
from functools import partial
from unittest.mock import patch

import numpy as np
import openai
import PIL.Image
import pytest
import torch

import wrapper
from harness.server import Server, until
from tests.cli.test_long_videos import CALL, LIGHTNING, as_read
from tests.engine.test_experts import lora
from tests.server.running import FOREVER, SIZE, as_file
from tests.server.test_videos import finished
from tests.stock_windows import assert_same_frames, from_pictures, levels, refined, wan_22
from tests.tiny.parts import picture
from wrapper.results.result import read_record

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # The client says so of every video method.
EULER = {"scheduler": "FlowMatchEulerDiscreteScheduler", "sigmas": LIGHTNING, "num_inference_steps": 4}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    wan_22().save_pretrained((folder := tmp_path_factory.mktemp("long")) / "wan")
    wrapper.save_video([picture(80, 48, seed) for seed in range(5)], folder / "clip.mp4", 16)
    return folder


@pytest.fixture(scope="module")
def server(folder, two_cards):
    words = ["--model", folder / "wan", *SIZE, "--num_frames", 5, "--crf", 0, "--ulysses_degree", 2]
    words += ["--max_steps", 5000, "--max_frames", 20, "--output_directory", folder]
    with Server(*words, env=os.environ | two_cards) as running:
        yield running


def continued(folder, prompts):
    start = as_read(folder / "clip.mp4")
    return np.array(
        [*start, *from_pictures(wan_22(), PIL.Image.fromarray(start[-1]), prompts, 1, **CALL, num_frames=5)[1:]]
    )


def redrawn(folder):
    clip, generator = as_read(folder / "clip.mp4"), torch.Generator().manual_seed(1)
    return refined(wan_22(), clip, PIL.Image.fromarray(clip[0]), LIGHTNING[2:], generator, prompt="a", **CALL)


def assert_gives(server, folder, expected, reference=openai.omit, **fields):
    job = server.client.videos.create(prompt="a", input_reference=reference, extra_body={"seed": 1, **fields})
    video = finished(server, job)
    assert video.status == "completed" and float(video.seconds) == pytest.approx(len(expected) / 16, abs=0.01)
    server.client.videos.download_content(video.id).write_to_file(served := folder / "served.mp4")
    with patch("wrapper.results.videos.CRF", "0"):
        wrapper.save_video(expected, folder / "stock.mp4", 16)
    assert_same_frames(as_read(served), as_read(folder / "stock.mp4"))
    assert not list(folder.glob("videos/*.unfinished"))
    return read_record(served)["flags"]


def test_an_mp4_is_continued_or_with_a_strength_redrawn(server, folder):
    clip = "clip.mp4", (folder / "clip.mp4").read_bytes()
    flags = assert_gives(server, folder, continued(folder, ["a", "[1]", "/x/y"]), clip, window_prompts=["[1]", "/x/y"])
    assert flags["window_prompts"] == ["[1]", "/x/y"] and flags["input"][0].startswith("continue_video=upload-")
    assert_gives(server, folder, continued(folder, "a"), continue_video=as_address("video/mp4", clip[1]))
    assert_gives(server, folder, redrawn(folder), clip, strength=0.5, **EULER)
    with pytest.raises(openai.BadRequestError, match="`windows` is 21 frames, and this server's limit is 20"):
        server.client.videos.create(prompt="a", input_reference=as_file(picture(80, 48)), extra_body={"windows": 5})


def as_address(kind, content):
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def test_a_clip_can_end_on_a_picture(server, folder):
    first, last = picture(80, 48), picture(80, 48, 1)
    expected = from_pictures(wan_22(), first, "a", 1, **CALL, num_frames=5, last_image=last)
    assert_gives(server, folder, expected, as_file(first), last_image=as_address("image/png", as_file(last)[1]))


def test_a_running_job_has_a_thumbnail_and_deleting_it_leaves_no_window(server, folder):
    videos = server.client.videos
    job = videos.create(prompt="a", input_reference=as_file(picture(80, 48)), extra_body={**FOREVER, "windows": 2})

    def thumbnail():
        try:
            return videos.download_content(job.id, variant="thumbnail").content
        except openai.BadRequestError:
            return None

    until(thumbnail)
    assert PIL.Image.open(io.BytesIO(thumbnail())).size == (48, 80) and videos.retrieve(job.id).status == "in_progress"
    videos.delete(job.id), server.wait_for_requests(0)
    assert not list(folder.glob(f"videos/{job.id}*"))


def test_a_pool_does_the_same(folder, two_cards):
    steps, previews, call = [], [], {**CALL, "prompt": "a", "seed": 1}
    with patch.dict(os.environ, two_cards), wrapper.Pool(folder / "wan", dtype=torch.float32, cfg_degree=2) as pool:
        long = {**call, "continue_video": folder / "clip.mp4", "num_frames": 5, "window_prompts": ["b"]}
        future = pool.submit(**long, on_progress=lambda *step: steps.append(step), on_preview=previews.append)
        assert_same_frames(levels(future.result().frames[0]), expected := continued(folder, "ab"))
        assert steps == [(done, 6) for done in range(1, 7)]
        assert [preview.frames.shape for preview in previews] == [(1, 2, 10, 6, 3)] * 3
        assert_same_frames(pool(**long, output_type="pil", return_dict=False)[0][0], expected)
        assert_same_frames(
            levels(pool(**call | EULER, video=folder / "clip.mp4", strength=0.5).frames[0]), redrawn(folder)
        )
        with pytest.raises(wrapper.ArgumentTypeError, match="given twice"):  # This pipeline's first is its picture.
            pool("a", image=folder / "clip.mp4")
        files = [lora(folder / f"{seed}.safetensors", seed) for seed in range(2)]
        with pytest.raises(wrapper.UsageError, match="changed between two windows"):
            pool(**long, lora=files[0], callback_on_step_end=partial(_replacing, *files))
        for mistake, cause in [
            ({"continue_video": [picture(80, 48)]}, "as a file, or its last frame as `image`"),
            ({"output_type": "latent"}, "give pixels"),
            ({"windows": 2.5}, "windows must be a whole number"),
            ({"window_prompts": [1]}, "must be text"),
            ({"latents": torch.zeros(1)}, "`latents`"),
        ]:
            with pytest.raises(wrapper.WrapperError, match=cause):
                pool(**long | mistake)


def _replacing(file, other, pipe, step, timestep, tensors):
    with suppress(FileNotFoundError):
        other.replace(file)
    return tensors
