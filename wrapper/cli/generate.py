"""`dit-wrapper generate`: deals the unfinished prompts to the replicas, and saves what they make."""

import hashlib
import json
import statistics
import time
from argparse import Namespace
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

import torch.distributed as dist

from ..distributed.mesh import current_mesh
from ..distributed.world import shutdown
from ..errors import UsageError
from ..runtime.watching import watching_steps
from .advice import advising
from .arguments import completed
from .folder import Folder, key, writing
from .gallery import write_gallery
from .media import Result, encode
from .progress import Progress, Timings
from .prompts import Prompt
from .records import Records
from .runner import Runner
from .screen import say
from .settings import with_settings
from .starting import start
from .stopping import before_stopping

_MADE, _TAKEN, _OURS = range(3)  # what a replica finds when it comes to a result


def run(options: Namespace, prompts: list[Prompt]) -> None:
    outline, degrees, world = start(options, prompts)
    folder, records = Folder(options.output_directory), Records(options, degrees, partial(completed, outline))
    if world.should_save:
        folder.remove_leftovers()
    jobs = unfinished(prompts, records, folder)
    say(f"{len(jobs):,} to make, and {len(prompts) - len(jobs):,} already in {folder.path}")
    if jobs:
        with advising(outline, degrees):
            runner = Runner(outline, world, sharded=options.shard_dit)
            runner.divide()
            runner.compile()
            _Batch(runner, prompts, records, folder, Progress(len(jobs), world)).run(
                jobs[world.replica :: world.replicas]
            )
    if world.rank == 0:
        say(f"The results are in {folder.path.resolve()}, and its {write_gallery(folder).name} shows them.")
    shutdown()


def unfinished(prompts: list[Prompt], records: Records, folder: Folder) -> list[int]:
    """Their places in `prompts`. Nodes may have folders of their own, so they pool what they find."""
    views = [folder.finished()] * dist.get_world_size()
    dist.all_gather_object(views, views[0])
    finished, seen, jobs, checksum = set().union(*views), set(), [], hashlib.sha256()
    for index, prompt in enumerate(prompts):
        own = key(prompt.name, records.fingerprint(prompt))
        checksum.update(own.encode())
        if own not in seen and not (finished and _is_among(finished, own, prompt, records)):
            jobs.append(index)
        seen.add(own)
    checksums = [checksum.digest()] * dist.get_world_size()
    dist.all_gather_object(checksums, checksums[0])
    if len(set(checksums)) > 1:
        raise UsageError("The ranks have different prompts or flags. Give every node the same command and files.")
    return jobs


def _is_among(finished: set[str], own: str, prompt: Prompt, records: Records) -> bool:
    return own in finished or any(key(prompt.name, other) in finished for other in records.other_fingerprints(prompt))


class _Batch:
    """One replica's share of a run."""

    def __init__(
        self, runner: Runner, prompts: list[Prompt], records: Records, folder: Folder, progress: Progress
    ) -> None:
        self.runner, self.options, self.world = runner, runner.options, runner.world
        self.prompts, self.records, self.folder, self.progress = prompts, records, folder, progress
        self.timings: Timings = {}

    def run(self, jobs: list[int]) -> None:
        with before_stopping(self._leave_unfinished):
            try:
                for index in jobs[:1] * self.options.warmup_calls:
                    self._timed([index], is_spare=True)
                self._make_all(jobs)
                self.timings = self.progress.collect(self.timings, self.options.timeout)
            except BaseException:
                self._leave_unfinished()
                raise
            self.progress.bar.close()
            if summary := self._write_timings():
                say(summary)

    def _make_all(self, jobs: list[int]) -> None:
        """Another command may be making some. They are left to it, unless it has died by the end."""
        deadline = None
        while jobs := self._make_free(deque(jobs)):
            deadline = deadline or time.monotonic() + self.options.timeout
            if self._as_the_first_rank(time.monotonic() > deadline):
                return say(f"Note: Another command is still at work on {len(jobs):,} of the results.")
            self.progress.show_life()
            time.sleep(0.2)

    def _make_free(self, waiting: deque[int]) -> list[int]:
        """Returns those that another command has claimed."""
        taken: list[int] = []
        while waiting:
            with ExitStack() as claims:
                batch: list[int] = []
                while waiting and self._fits(batch, waiting[0]):
                    index = waiting.popleft()
                    state = self._as_the_first_rank(self._claim(index, claims) if self.world.should_save else 0)
                    if state == _MADE:
                        self.progress.after_results(1)
                    else:
                        (batch if state == _OURS else taken).append(index)
                if batch:
                    self._make(batch)
        return taken

    def _fits(self, batch: list[int], index: int) -> bool:
        """A list of pictures means something else to each pipeline, so a result with inputs has a call of its own."""
        if not batch:
            return True
        first, other = self.prompts[batch[0]], self.prompts[index]
        is_alike = first.settings == other.settings and (first.negative_prompt is None) == (
            other.negative_prompt is None
        )
        return (
            len(batch) < self.options.batch_size and is_alike and not with_settings(self.options, first.settings).inputs
        )

    def _claim(self, index: int, claims: ExitStack) -> int:
        prompt = self.prompts[index]
        fingerprint = self.records.fingerprint(prompt)
        first = min([fingerprint, *self.records.other_fingerprints(prompt)])  # The same, however a command is spelt.
        with ExitStack() as claim:
            if not claim.enter_context(self.folder.claiming(key(prompt.name, first))):
                return _TAKEN
            own = key(prompt.name, fingerprint)
            if self.folder.has(self._stem(index)) or _is_among(self.folder.finished(), own, prompt, self.records):
                return _MADE
            claims.enter_context(claim.pop_all())
            return _OURS

    def _as_the_first_rank(self, number: int) -> int:
        with current_mesh().collective_call():
            return current_mesh().all_gather_number(number)[0]

    def _make(self, batch: list[int]) -> None:
        seconds = [self._timed(batch, is_spare=True)[1] for _ in range(self.options.num_iterations - 1)]
        results, last = self._timed(batch, is_spare=False)
        each = len(results) // len(batch)
        for place, index in enumerate(batch if self.world.should_save else ()):
            self._save(index, results[place * each : (place + 1) * each], [*seconds, last])
        self.progress.after_results(len(batch))

    def _timed(self, batch: list[int], is_spare: bool) -> tuple[list[Result], float]:
        start = time.perf_counter()
        with watching_steps(self.progress.show_life if is_spare else partial(self.progress.after_step, len(batch))):
            return self.runner.make([self.prompts[index] for index in batch]), time.perf_counter() - start

    def _save(self, index: int, results: Sequence[Result], seconds: list[float]) -> None:
        """The first of a prompt's results marks it as finished, so it is written last."""
        stem, record = self._stem(index), self.records.record(self.prompts[index])
        files = [encode(result, record) for result in results]
        with writing:
            for place, (content, suffix) in reversed(list(enumerate(files))):
                self.folder.write_new(f"{stem}.{place + 1}" if place else stem, content, suffix)
            self.timings[stem] = seconds

    def _stem(self, index: int) -> str:
        prompt = self.prompts[index]
        return f"{prompt.name or f'{index + 1:06}'}-{self.records.fingerprint(prompt)}"

    def _leave_unfinished(self) -> None:
        """The other replicas may be gone, so each writes timings of its own. The disk may be what has failed."""
        self.progress.bar.close()
        try:
            if self._write_timings():
                write_gallery(self.folder)
        except UsageError:
            pass

    def _write_timings(self) -> str:
        with writing:
            timings, self.timings = self.timings, {}
            if not timings:
                return ""
            median = statistics.median(seconds for items in timings.values() for seconds in items)
            summary = {"median_seconds": median, "seconds": timings, **self.records.context}
            path = self.folder.write_new("timings", json.dumps(summary, indent=1).encode(), ".json")
        return f"Made {len(timings):,}. The median call took {median:.2f} s; {path} has them all."
