"""One bar for all replicas. They report through the store, so that none waits for another."""

import json
import time

import torch.distributed as dist
from tqdm import tqdm

from ..distributed.world import World
from ..errors import RankTimeoutError
from ..runtime.watching import Step

Timings = dict[str, list[float]]  # the seconds of each call, by the result's name
_PARTS = 1000  # of one result, as the store counts progress in whole numbers


class Progress:
    def __init__(self, results: int, world: World) -> None:
        group = dist.group.WORLD
        assert group is not None
        self.store, self.world, self.reported = dist.PrefixStore("progress", group.get_group_store()), world, 0
        shape = "{l_bar}{bar}| {n:.1f}/{total} [{elapsed}<{remaining}]"
        self.bar = tqdm(total=results, bar_format=shape, disable=world.rank > 0)

    def after_step(self, results: int, step: Step) -> None:
        self._report(results * _PARTS * step.done // (step.total + 1))  # The last part is for decoding.

    def show_life(self, *_: Step) -> None:
        """A step of a warm-up or of a repeated call brings no result nearer, but shows that this replica is at work."""
        if self.world.should_save:
            self.store.add("spare steps", 1)

    def after_results(self, count: int) -> None:
        self._report(count * _PARTS)
        self.reported = 0

    def collect(self, timings: Timings, timeout: float) -> Timings:
        """On the first rank, wait for all replicas and return their timings."""
        keys = [f"timings/{replica}" for replica in range(self.world.replicas)]
        if self.world.rank > 0:
            if self.world.should_save:
                self._hand_over(keys[self.world.replica], json.dumps(timings))
            return {}
        last_work, last_change = None, time.monotonic()
        while keys[1:] and not self.store.check(keys[1:]):
            if (work := (self._report(0), self.store.add("spare steps", 0))) != last_work:
                last_work, last_change = work, time.monotonic()
            if time.monotonic() > last_change + timeout:
                raise RankTimeoutError("Another replica has stopped. Run the same command again to make the rest.")
            time.sleep(0.1)
        self._report(0)
        texts = [
            b"".join(self.store.get(f"{key}/{part}") for part in range(int(self.store.get(key)))) for key in keys[1:]
        ]
        return timings | {stem: seconds for text in texts for stem, seconds in json.loads(text).items()}

    def _hand_over(self, key: str, text: str, most: int = 1 << 22) -> None:
        """In pieces, since the store takes no value over 8 MiB."""
        starts = range(0, len(text), most)
        for part, start in enumerate(starts):
            self.store.set(f"{key}/{part}", text[start : start + most])
        self.store.set(key, str(len(starts)))

    def _report(self, parts: int) -> float:
        """Say how far this replica is with its call. Returns how far the whole run is."""
        if self.world.should_save:
            self.bar.n, self.reported = self.store.add("parts", parts - self.reported) / _PARTS, parts
            self.bar.update(0)
        return self.bar.n
