"""Keeping the folder's page up to date while a run goes on."""

import threading
import time
from contextlib import suppress

from ..errors import UsageError
from ..results.folder import Folder, write_whole
from ..results.page import PREVIEW, write_page
from ..results.previews import Preview

_PAGE_SHARE = 0.01  # of a run's time, at most. A page reads the header of each result.


class Showing:
    """Any thread may report to it. It follows one running result at a time."""

    def __init__(self, folder: Folder) -> None:
        self._folder, self._lock = folder, threading.Lock()
        self._followed: int | None = None
        self._next_page, self._is_page_behind = 0.0, True
        self.has_written = False

    def after_preview(self, place: int, preview: Preview) -> None:
        with (
            self._lock,
            suppress(UsageError, OSError),
        ):  # What is wrong with the folder is named when a result meets it.
            self._folder.check_is_in_place()
            if self._followed in (None, place):
                self._followed = place
                write_whole(self._folder.path / PREVIEW, preview.as_webp())
                self._update_page()

    def after_call(self, place: int) -> None:
        with self._lock:
            self._followed = None if self._followed == place else self._followed
            self._is_page_behind = True

    def close(self) -> None:
        with self._lock, suppress(OSError):
            self._followed = -1  # Calls that are still ending show nothing more.
            (self._folder.path / PREVIEW).unlink()

    def _update_page(self) -> None:
        if self._is_page_behind and (start := time.monotonic()) >= self._next_page:
            write_page(self._folder, is_running=True)
            self._next_page = start + (time.monotonic() - start) / _PAGE_SHARE
            self._is_page_behind, self.has_written = False, True
