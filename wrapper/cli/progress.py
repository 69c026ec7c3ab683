"""One bar for all replicas."""

import threading
import time
from typing import TYPE_CHECKING

from tqdm import tqdm

if TYPE_CHECKING:
    from ..pool.tasks import Progress


class Bar:
    """Any thread may report to it."""

    def __init__(self, results: int) -> None:
        self.last_news = time.monotonic()
        self._bar = tqdm(
            desc=f"0/{results:,} results",
            total=results,
            bar_format="{percentage:3.0f}%|{bar}| {desc} [{elapsed}<{remaining}]",
        )
        self._finished = 0
        self._running: dict[int, float] = {}  # how much of a result each call has made, by its first request
        self._lock = threading.Lock()

    def after_step(self, call: int, results: int, progress: "Progress") -> None:
        with self._lock:  # The last part is for decoding. A call that is repeated brings no result nearer.
            self._running[call] = max(self._running.get(call, 0), results * progress.done / (progress.total + 1))
            self._show(f", step {progress.done}/{progress.total}")

    def after_results(self, call: int, results: int) -> None:
        with self._lock:
            self._running.pop(call, None)
            self._finished += results
            self._show()

    def close(self) -> None:
        self._bar.close()

    def _show(self, step: str = "") -> None:
        self._bar.set_description_str(f"{self._finished:,}/{self._bar.total:,} results{step}", refresh=False)
        self.last_news, self._bar.n = time.monotonic(), self._finished + sum(self._running.values())
        self._bar.update(0)
