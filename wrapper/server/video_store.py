"""The video jobs, which are kept in a folder so that they outlive the server. Several servers may share the folder."""

import json
import logging
import os
import secrets
import shutil
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from ..results.folder import Content, Folder, claiming, write_whole
from .public_names import without_folders
from .refusals import Refusal

Video = dict[str, Any]  # as OpenAI's API has it

FETCH_SECONDS = 30  # for which a server that is stopping waits for the client of a job that has ended
_logger = logging.getLogger("wrapper")


class VideoStore:
    """It is used only on the event loop, so a job cannot be deleted and finished at the same time."""

    def __init__(self, folder: Path, keep_seconds: float) -> None:
        self._folder, self._keep_seconds = folder, keep_seconds
        self._videos: dict[str, Video] = {}
        self._claims: dict[str, ExitStack] = {}  # on each job that this server has yet to end
        self._unfetched: dict[str, float] = {}  # when each job ended, until its client has what came of it
        for path in sorted(folder.glob("video_*.json")):
            self._take_over(path)

    def add(self, model: str, prompt: str, seed: int, size: str, seconds: float) -> Video:
        video: Video = {
            "id": f"video_{time.time_ns():016x}{secrets.token_hex(12)}",  # They sort by age, and cannot be guessed.
            **{"object": "video", "model": model, "prompt": prompt, "size": size, "seconds": f"{seconds:.3g}"},
            **{"status": "queued", "progress": 0, "seed": seed, "created_at": int(time.time())},
            **dict.fromkeys(("completed_at", "expires_at", "remixed_from_video_id", "error")),
        }
        with ExitStack() as claim:
            claim.enter_context(claiming(Folder(self._folder).path, video["id"], wait=True))
            self._save(video)
            self._videos[video["id"]], self._claims[video["id"]] = video, claim.pop_all()
        return video

    def complete(self, video: Video, content: Content, size: str, seconds: float) -> None:
        write_whole(self.path_of(video), content)
        facts = {"size": size, "seconds": f"{seconds:.3g}", "completed_at": int(time.time())}
        self._end(video, status="completed", progress=100, **facts)

    def fail(self, video: Video, code: str, message: str) -> None:
        self._end(video, status="failed", error={"code": code, "message": message})

    def all(self) -> list[Video]:
        """The oldest first."""
        self.remove_expired()
        return list(filter(self._is_there, self._videos.values()))

    def get(self, name: str) -> Video:
        video = self._videos.get(name)
        if video is None or not self._is_there(video):
            raise Refusal(404, "There is no such video. It may have expired.", "not_found", "video_id")
        return video

    def note_fetched(self, video: Video) -> None:
        self._unfetched.pop(video["id"], None)

    def expects_a_client(self) -> bool:
        return any(time.monotonic() - ended < FETCH_SECONDS for ended in self._unfetched.values())

    def path_of(self, video: Video) -> Path:
        return self._folder / f"{video['id']}.mp4"

    def windows_of(self, video: Video) -> Path:
        """The folder in which they wait until it has ended."""
        return self.path_of(video).with_suffix(".unfinished")

    def remove(self, video: Video) -> None:
        del self._videos[video["id"]]
        self.note_fetched(video)
        with self._claims.pop(video["id"], ExitStack()):
            shutil.rmtree(self.windows_of(video), ignore_errors=True)
            for suffix in (".mp4", ".json"):
                self.path_of(video).with_suffix(suffix).unlink(missing_ok=True)

    def remove_expired(self) -> None:
        for video in list(filter(_has_expired, self._videos.values())):
            self.remove(video)

    def _is_there(self, video: Video) -> bool:
        """Its operator, or another server on this folder, may have taken its file."""
        return not _has_expired(video) and (video["status"] != "completed" or self.path_of(video).exists())

    def _take_over(self, path: Path) -> None:
        """A job that has not ended is another server's while that holds its claim, and was cut off if none does."""
        try:
            if (video := json.loads(path.read_bytes()))["id"] == path.stem and video["expires_at"] is None:
                with claiming(self._folder, path.stem) as is_free:
                    if not is_free:
                        return
                    if (video := json.loads(path.read_bytes()))["expires_at"] is None:  # It may just have ended.
                        self.fail(
                            video, "interrupted", "The server stopped before this video was finished. Ask for it again."
                        )
            _take_paths_out(video)
            if video["id"] != path.stem or not isinstance(video["status"], str) or video["expires_at"] < 0:
                raise ValueError
        except FileNotFoundError:
            return
        except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
            return _logger.warning("%s is damaged or is not ours, and is left out.", path)
        self._videos[path.stem] = video

    def _end(self, video: Video, **changes: Any) -> None:
        video.update(changes, expires_at=int(time.time() + self._keep_seconds))
        if video["id"] in self._claims:
            self._unfetched[video["id"]] = time.monotonic()
        with self._claims.pop(video["id"], ExitStack()):
            shutil.rmtree(self.windows_of(video), ignore_errors=True)
            self._save(video)

    def _save(self, video: Video) -> None:
        write_whole(self.path_of(video).with_suffix(".json"), json.dumps(video).encode())


def _take_paths_out(video: Video) -> None:
    """Its file may name the model, or a cause, by one."""
    if os.path.exists(video["model"]) or video["model"].startswith(("/", ".")) or video["model"].count("/") > 1:
        video["model"] = os.path.basename(os.path.abspath(video["model"]))
    if video["error"]:
        video["error"]["message"] = without_folders(video["error"]["message"])


def _has_expired(video: Video) -> bool:
    return video["expires_at"] is not None and video["expires_at"] <= time.time()
