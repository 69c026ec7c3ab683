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
        self._bar = tqdm(total=results, bar_format="{l_bar}{bar}| {n:.1f}/{total} [{elapsed}<{remaining}]")
        self._finished = 0
        self._running: dict[int, float] = {}  # how much of a result each call has made, by its first request
        self._lock = threading.Lock()

    def after_step(self, call: int, results: int, progress: "Progress") -> None:
        with self._lock:  # The last part is for decoding. A call that is repeated brings no result nearer.
            self._running[call] = max(self._running.get(call, 0), results * progress.done / (progress.total + 1))
            self._show()

    def after_results(self, call: int, results: int) -> None:
        with self._lock:
            self._running.pop(call, None)
            self._finished += results
            self._show()

    def close(self) -> None:
        self._bar.close()

    def _show(self) -> None:
        self.last_news, self._bar.n = time.monotonic(), self._finished + sum(self._running.values())
        self._bar.update(0)
