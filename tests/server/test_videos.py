"""Video jobs on a replica that spans two nodes, and what outlives a server."""

import io
import json
import shutil
import time
from pathlib import Path

import av
import numpy as np
import openai
import PIL.Image
import pytest

from harness.ranks import free_port
from harness.server import Server, until
from tests.cli.test_commands import generate
from tests.pool.test_callers import assert_all_end
from tests.server.drawn import assert_no_500
from tests.server.running import FOREVER, SIZE, as_file, without_paths
from tests.test_scripts import pixels
from tests.tiny import CASES
from tests.tiny.parts import picture
from wrapper.cli.main import main
from wrapper.results.result import Result, encode, read_record
from wrapper.server.video_store import VideoStore

STORED = Path(__file__).parents[1] / "stored/videos"  # by bcbd8cb
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # The client says so of every video method.


@pytest.fixture(scope="module")
def words(tmp_path_factory):
    folder = tmp_path_factory.mktemp("videos")
    CASES["wan"].build().save_pretrained(folder / "wan")
    return ["--model", folder / "wan", *SIZE, "--output_directory", folder]


@pytest.fixture(scope="module")
def nodes(words):
    meeting = ["--nnodes", 2, "--master_addr", "127.0.0.1", "--master_port", free_port(), "--ulysses_degree", 2]
    line = [*words, *meeting, "--num_frames", 5, "--max_steps", 5000, "--max_frames", 100]
    with Server(*line, "--node_rank", 1, waits=False) as second, Server(*line, "--node_rank", 0) as first:
        yield first, second


def finished(server, video):
    until(lambda: server.client.videos.retrieve(video.id).status in ("completed", "failed"))
    return server.client.videos.retrieve(video.id)


def create(server, prompt="a cat", **fields):
    return server.client.videos.create(prompt=prompt, extra_body={"num_frames": 5, **fields})


def test_a_video_and_its_record_are_those_of_generate(nodes, words, ranks, tmp_path):
    videos = nodes[0].client.videos
    video = videos.create_and_poll(prompt="a cat", seconds="1", poll_interval_ms=100, extra_body={"seed": 3, "fps": 8})
    assert (video.status, video.progress, video.size, video.seconds) == ("completed", 100, "48x80", "1.12")
    videos.download_content(video.id).write_to_file(served := tmp_path / "served.mp4")
    own = ["--prompt", "a cat", "--seed", 3, "--fps", 8, "--num_frames", 9, "--ulysses_degree", 2]
    (path,), _ = generate(ranks, 2, tmp_path, *words, *own, crf="17")
    (other,), _ = generate(ranks, 2, tmp_path / "other", *words, *own, "--seed", 4)
    # Lossy coding spreads a level that has rounded the other way.
    near, far = (np.abs(pixels(served).astype(int) - pixels(item)).mean() for item in (path, other))
    assert (
        near < far / 4
        and read_record(served) == without_paths(read_record(path), words[-1])
        and pixels(served).shape == (9, 80, 48, 3)
    )
    thumbnail = PIL.Image.open(io.BytesIO(videos.download_content(video.id, variant="thumbnail").content))
    assert thumbnail.size == (48, 80)
    assert f"{video.id} accepted as " in nodes[0].output() and f"{video.id} completed" in nodes[0].output()


def test_a_long_upload_reaches_the_ranks_and_a_longer_one_is_refused(nodes):
    def clip(frames):
        return "clip.mp4", encode(Result(np.random.default_rng(0).random((frames, 160, 160, 3))), {})[0]

    videos = nodes[0].client.videos
    assert len(clip(97)[1]) > 2**20
    video = finished(
        nodes[0], videos.create(prompt="a cat", input_reference=clip(97), size="16x16", extra_body={"num_frames": 97})
    )
    with av.open(io.BytesIO(videos.download_content(video.id).content)) as result:
        assert result.streams.video[0].frames == 97 and "upload-" in result.metadata["comment"]
    with pytest.raises(openai.APIStatusError, match="413"):
        videos.create(prompt="a cat", input_reference=clip(101))
    with pytest.raises(openai.BadRequestError, match="not a whole PNG"):
        videos.create(prompt="a cat", input_reference=("a.png", as_file(picture(32, 32))[1][:500]))


def test_a_job_has_its_seed_and_odd_inputs_get_a_result_or_the_true_cause(nodes, words):
    videos, clip = nodes[0].client.videos, encode(Result(np.zeros((5, 46, 34, 3))), {})[0]
    with pytest.raises(openai.BadRequestError, match="takes no picture"):
        videos.create(prompt="a cat", input_reference=as_file(picture(32, 32)))
    with pytest.raises(openai.BadRequestError, match="`fps`"):
        create(nodes[0], fps=10**400)
    video = finished(nodes[0], videos.create(prompt="a cat", input_reference=("clip.mp4", clip), seconds="4"))
    file = words[-1] / f"videos/{video.id}.mp4"
    assert video.status == "completed" and read_record(file)["flags"]["seed"] == video.seed
    file.rename(file.with_name("moved"))
    assert nodes[0].send(f"/v1/videos/{video.id}/content")[0] == 404
    assert video.id not in [item.id for item in videos.list()]
    file.with_name("moved").rename(file)


def test_no_drawn_body_gets_a_500_from_a_model_for_videos(nodes):
    assert_no_500(nodes[0], ["/v1/videos"])
    nodes[0].wait_for_requests(0)
    failures = {video.error.code for video in nodes[0].client.videos.list() if video.error}
    assert failures <= {"invalid_value"}


def test_a_foreign_file_among_the_videos_is_left_alone(tmp_path):
    contents = ["[]", '{"expires_at": 1}', '{"expires_at": null, "id": "../x"}', '{"id": "video_3", "expires_at": "a"}']
    for number, content in enumerate(contents):
        (tmp_path / f"video_{number}.json").write_text(content)
    assert VideoStore(tmp_path, 1).all() == [] and [path.read_text() for path in sorted(tmp_path.iterdir())] == contents


def test_a_size_that_the_model_cannot_make_is_refused_at_once(nodes):
    with pytest.raises(openai.BadRequestError, match="For a width of 72, ask for 64 or 80"):
        nodes[0].client.videos.create(prompt="a cat", size="72x128")


def test_deleting_stops_the_work_and_a_deleted_job_never_comes_back(nodes):
    server, videos = nodes[0], nodes[0].client.videos
    running, queued = create(server, **FOREVER), create(server, **FOREVER)
    until(lambda: videos.retrieve(running.id).status == "in_progress")
    assert videos.retrieve(queued.id).status == "queued"
    with pytest.raises(openai.BadRequestError, match="no content"):
        videos.download_content(running.id)
    deleted = [running.id, queued.id]
    assert all(videos.delete(name).deleted for name in deleted)
    for wait in (0, 0.1, 0.2, 0.3):  # Before, about and after its end.
        deleted.append(create(server).id)
        time.sleep(wait)
        videos.delete(deleted[-1])
    last = finished(server, create(server))
    listed = [video.id for video in videos.list(limit=1)]
    assert listed[0] == last.id and listed[::-1] == [video.id for video in videos.list(order="asc")]
    assert not set(deleted) & set(listed) and server.send(f"/v1/videos/{deleted[0]}")[0] == 404


def test_without_a_key_other_sites_pages_are_refused(nodes):
    assert nodes[0].send("/v1/videos", Origin="https://example.com")[0] == 403
    assert nodes[0].send("/v1/videos", Origin="http://localhost:3000")[0] == 200
    hosts = {"example.com:8000": 403, "localhost.example.com": 403, "[": 403, "localhost:8000": 200, "[::1]:8000": 200}
    for route in ("/v1/videos", "/metrics"):
        assert {host: nodes[0].send(route, Host=host)[0] for host in hosts} == hosts
    assert "makes videos" in nodes[0].send("/v1/images/generations", {"prompt": "a"})[2]["error"]["message"]


@pytest.mark.exhaustive
def test_a_rank_that_dies_on_the_other_node_is_started_again(nodes):
    running, queued = create(nodes[0], **FOREVER), create(nodes[0])
    until(lambda: nodes[0].client.videos.retrieve(running.id).status == "in_progress")
    nodes[1].ranks()[-1].kill()
    assert finished(nodes[0], running).error.code == "rank_failed" and finished(nodes[0], queued).status == "completed"


def test_sigterm_to_every_process_drains_and_videos_outlive_the_server(nodes, words):
    (server, second), folder = nodes, words[-1] / "videos"
    for earlier in server.client.videos.list():  # Nobody else is waited for.
        earlier.status == "completed" and server.client.videos.download_content(earlier.id)
        server.client.videos.retrieve(earlier.id)
    processes, video = [*server.ranks(), *second.ranks()], create(server, num_inference_steps=40)
    restarts = server.metric("dit_wrapper_rank_restarts")
    for process in (server.process, second.process, *processes):
        process.terminate()
    server.wait_until("draining")
    assert server.send("/v1/videos", {"prompt": "a"})[0] == 503
    assert finished(server, video).status == "completed" and server.metric("dit_wrapper_rank_restarts") == restarts
    time.sleep(2)  # A client may take its time.
    content = server.client.videos.download_content(video.id).content
    assert server.process.wait(20) == second.process.wait(20) == 0 and len(processes) == 2
    assert_all_end(processes)
    jobs = [json.loads(path.read_text()) for path in folder.glob("*.json")]
    assert {path.stem for path in folder.glob("*.mp4")} == {job["id"] for job in jobs if job["status"] != "failed"}
    shutil.copytree(STORED, folder, dirs_exist_ok=True)
    with Server(*words, waits=False) as again:
        again.wait_until("loading")
        assert again.client.videos.download_content(video.id).content == content
        listed = {item.id: item for item in again.client.videos.list()}
        completed, failed = (listed[path.stem] for path in sorted(STORED.glob("*.json")))
        assert again.client.videos.download_content(completed.id).content == next(STORED.glob("*.mp4")).read_bytes()
        assert (completed.model, failed.error.message) == ("wan", "OSError: vae cannot be read")
        again.process.kill()


def test_videos_expire_and_only_a_job_whose_server_has_gone_has_failed(tmp_path):
    store = VideoStore(tmp_path, keep_seconds=0)
    old, cut_off, running = (store.add("model", "a cat", 0, "auto", 1) for _ in range(3))
    store.complete(old, b"frames", "8x8", 1)
    store._claims.pop(cut_off["id"]).close()  # As the kernel does when a server dies.
    (tmp_path / "video_damaged.json").write_text("{")
    (video,) = VideoStore(tmp_path, keep_seconds=100).all()
    assert (video["id"], video["status"], video["error"]["code"]) == (cut_off["id"], "failed", "interrupted")
    assert json.loads((tmp_path / f"{video['id']}.json").read_text()) == video and not list(tmp_path.glob("*.mp4"))
    assert json.loads((tmp_path / f"{running['id']}.json").read_text())["status"] == "queued"


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--host 0.0.0.0", "Give --api_key"),
        ("--prompt a", "its own prompt"),
        ("--nnodes 2", "--master_addr"),
        ("--lora_modules a", "NAME=LORA"),
    ],
)
def test_a_mistake_stops_it_before_it_listens(flags, expected, capsys):
    assert main(["serve", "--model", "FLUX.1-dev", *flags.split()]) == 1 and expected in capsys.readouterr().err
