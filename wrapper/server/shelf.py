"""The video jobs, which are kept in a folder so that they outlive the server."""

import json
import logging
import secrets
import time
from pathlib import Path
from typing import Any

from ..cli.folder import Folder, write_whole
from .refusals import Refusal

Video = dict[str, Any]  # as OpenAI's API has it

_logger = logging.getLogger("wrapper")


class Shelf:
    """It is used only on the event loop, so a job cannot be deleted and finished at the same time."""

    def __init__(self, folder: Path, keep_seconds: float) -> None:
        self._folder, self._keep_seconds = folder, keep_seconds
        self._videos: dict[str, Video] = {}
        for path in sorted(folder.glob("video_*.json")):
            try:
                video = self._videos[path.stem] = json.loads(path.read_bytes())
            except ValueError:
                _logger.warning("%s is damaged, and is left out.", path)
                continue
            if video["expires_at"] is None:
                self.fail(video, "interrupted", "The server stopped before this video was finished. Ask for it again.")

    def add(self, model: str, prompt: str, size: str, seconds: float) -> Video:
        video: Video = {
            "id": f"video_{time.time_ns():016x}{secrets.token_hex(12)}",  # They sort by age, and cannot be guessed.
            **{"object": "video", "model": model, "prompt": prompt, "size": size, "seconds": f"{seconds:.3g}"},
            **{"status": "queued", "progress": 0, "created_at": int(time.time())},
            **dict.fromkeys(("completed_at", "expires_at", "remixed_from_video_id", "error")),
        }
        Folder(str(self._folder))
        self._save(video)
        self._videos[video["id"]] = video
        return video

    def complete(self, video: Video, content: bytes, size: str, seconds: float) -> None:
        write_whole(self.path_of(video), content)
        facts = {"size": size, "seconds": f"{seconds:.3g}", "completed_at": int(time.time())}
        self._end(video, status="completed", progress=100, **facts)

    def fail(self, video: Video, code: str, message: str) -> None:
        self._end(video, status="failed", error={"code": code, "message": message})

    def all(self) -> list[Video]:
        """The oldest first."""
        self.remove_expired()
        return list(self._videos.values())

    def get(self, name: str) -> Video:
        if (video := self._videos.get(name)) is None or _has_expired(video):
            raise Refusal(404, "There is no such video. It may have expired.", "not_found", "video_id")
        return video

    def path_of(self, video: Video) -> Path:
        return self._folder / f"{video['id']}.mp4"

    def remove(self, video: Video) -> None:
        del self._videos[video["id"]]
        for suffix in (".mp4", ".json"):
            self.path_of(video).with_suffix(suffix).unlink(missing_ok=True)

    def remove_expired(self) -> None:
        for video in list(filter(_has_expired, self._videos.values())):
            self.remove(video)

    def _end(self, video: Video, **changes: Any) -> None:
        video.update(changes, expires_at=int(time.time() + self._keep_seconds))
        self._save(video)

    def _save(self, video: Video) -> None:
        write_whole(self.path_of(video).with_suffix(".json"), json.dumps(video).encode())


def _has_expired(video: Video) -> bool:
    return video["expires_at"] is not None and video["expires_at"] <= time.time()
