"""`dit-wrapper generate`: deals the unfinished prompts to the replicas, and saves what they make."""

import json
import statistics
import time
from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np
import torch.distributed as dist
from diffusers import DiffusionPipeline
from torch import Tensor
from tqdm import tqdm

import wrapper

from ..errors import RankTimeoutError, UsageError
from .media import encode, write_new
from .prompts import Prompt
from .records import Records
from .runner import Runner

_PARTS = 1000  # of one result, as the store counts progress in whole numbers


def run(options: Namespace, prompts: list[Prompt]) -> None:
    runner = Runner(options, prompts)
    records, world = Records(options, runner.degrees), runner.world
    jobs = _unfinished(records, prompts)
    runner.say(f"{len(jobs):,} to make, and {len(prompts) - len(jobs):,} already in {records.folder}")
    if jobs:
        runner.load(sharded=options.shard_dit)
        runner.divide()
        runner.compile()
        progress, timings = _Progress(len(jobs), world), {}
        own_jobs = jobs[world.replica :: world.replicas]
        for _, prompt in own_jobs[:1] * options.warmup_calls:
            runner.call(prompt, progress.after_spare_step)
        for stem, prompt in own_jobs:
            timings[stem] = [
                runner.call(prompt, progress.after_spare_step)[1] for _ in range(options.num_iterations - 1)
            ]
            results, seconds = runner.call(prompt, progress.after_step)
            timings[stem].append(seconds)
            if world.should_save:
                _save(results, stem, records.record(prompt), records.folder, options.fps)
            progress.after_result()
        if timings := progress.collect(timings, options.timeout):
            runner.say(_summarise(timings, records))
    wrapper.shutdown()


def _save(results: np.ndarray, stem: str, record: dict[str, Any], folder: Path, fps: int | None) -> None:
    """A pipeline may return several results. The first marks the prompt as finished, so it is written last."""
    for index in reversed(range(len(results))):
        name = f"{stem}.{index + 1}" if index else stem
        write_new(folder, name, *encode(results[index], record, fps))


def _unfinished(records: Records, prompts: list[Prompt]) -> list[tuple[str, Prompt]]:
    """Each with its file's stem. Nodes may have folders of their own, so they pool what they find."""
    fingerprints = [records.fingerprint(prompt) for prompt in prompts]
    views: list[tuple[int, set[str]]] = [(0, set())] * dist.get_world_size()
    dist.all_gather_object(views, (sum(int(item, 16) for item in fingerprints), records.finished()))
    if len({checksum for checksum, _ in views}) > 1:
        raise UsageError("The ranks have different prompts or flags. Give every node the same command and files.")
    seen, jobs = set().union(*(finished for _, finished in views)), []
    for number, (fingerprint, prompt) in enumerate(zip(fingerprints, prompts, strict=True), 1):
        if fingerprint not in seen:
            seen.add(fingerprint)
            jobs.append((f"{number:06}-{fingerprint}", prompt))
    return jobs


def _summarise(timings: dict[str, list[float]], records: Records) -> str:
    seconds = [item for items in timings.values() for item in items]
    summary = {"median_seconds": statistics.median(seconds), "seconds": timings, **records.context}
    path = write_new(records.folder, "timings", json.dumps(summary, indent=1).encode(), ".json")
    return f"Made {len(timings):,}. The median call took {summary['median_seconds']:.2f} s; {path} has them all."


class _Progress:
    """One bar for all replicas. They report through the store, so that none waits for another."""

    def __init__(self, results: int, world: wrapper.World) -> None:
        group = dist.group.WORLD
        assert group is not None
        self.store, self.world, self.reported = dist.PrefixStore("progress", group.get_group_store()), world, 0
        shape = "{l_bar}{bar}| {n:.1f}/{total} [{elapsed}<{remaining}]"
        self.bar = tqdm(total=results, bar_format=shape, disable=world.rank > 0)

    def after_step(
        self, pipe: DiffusionPipeline, step: int, timestep: Tensor, tensors: dict[str, Tensor]
    ) -> dict[str, Tensor]:
        self._report(_PARTS * (step + 1) // (len(pipe.scheduler.timesteps) + 1))  # The last part is for decoding.
        return tensors

    def after_spare_step(
        self, pipe: DiffusionPipeline, step: int, timestep: Tensor, tensors: dict[str, Tensor]
    ) -> dict[str, Tensor]:
        """A step of a warm-up or of a repeated call brings no result nearer, but shows that this replica is at work."""
        if self.world.should_save:
            self.store.add("spare steps", 1)
        return tensors

    def after_result(self) -> None:
        self._report(_PARTS)
        self.reported = 0

    def collect(self, timings: dict[str, list[float]], timeout: float) -> dict[str, list[float]]:
        """On the first rank, wait for all replicas and return their timings."""
        keys = [f"timings/{replica}" for replica in range(self.world.replicas)]
        if self.world.should_save:
            self.store.set(keys[self.world.replica], json.dumps(timings))
        if self.world.rank > 0:
            return {}
        last_work, last_change = None, time.monotonic()
        while not self.store.check(keys):
            if (work := (self._report(0), self.store.add("spare steps", 0))) != last_work:
                last_work, last_change = work, time.monotonic()
            if time.monotonic() > last_change + timeout:
                raise RankTimeoutError("Another replica has stopped. Run the same command again to make the rest.")
            time.sleep(0.1)
        self._report(0)
        self.bar.close()
        return {stem: seconds for key in keys for stem, seconds in json.loads(self.store.get(key)).items()}

    def _report(self, parts: int) -> float:
        """Say how far this replica is with its result. Returns how far the whole run is."""
        if self.world.should_save:
            self.bar.n, self.reported = self.store.add("parts", parts - self.reported) / _PARTS, parts
            self.bar.update(0)
        return self.bar.n
