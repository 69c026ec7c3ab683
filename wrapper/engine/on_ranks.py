"""The engine's tasks for its ranks."""

import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from ..costs import Hardware
from ..distributed.mesh import current_mesh
from ..distributed.world import devices_in_words
from ..pool.worker import Worker
from ..results.long_videos import Handover
from ..results.previews import Pace
from ..results.result import Result
from ..screen import say, show_notes
from . import preparing
from .calls import PipelineCall
from .config import EngineConfig
from .long_videos import make_windows
from .pixels import output_type_for
from .runner import Job, Listeners, Runner
from .text_cache import TextCache


class Text(NamedTuple):
    """What each request of a call has for itself."""

    prompt: str
    negative_prompt: str | None
    seed: int


def load(config: EngineConfig, start: preparing.Start, is_command: bool, worker: Worker) -> Hardware | None:
    """A program's own output may be data, so a pool's ranks keep out of it."""
    screen = sys.stdout if is_command else sys.stderr
    if is_command:
        show_notes()
    say(f"Loading {'the pipeline' if config.loader else config.source} on {devices_in_words()}", screen)
    worker.subject = runner = Runner(config, start, worker.world)
    if start.divides:
        preparing.divide(runner.pipe, config)
        preparing.compile_blocks(runner.pipe, config)
        runner.place()
    if not (grid := current_mesh().replica_grid).is_even:
        say(f"Shares of the tokens: {' : '.join(map(str, grid.weights))}", screen)
    return runner.hardware()


def job_for(call: PipelineCall, texts: Sequence[Text], **more: Any) -> Job:
    own: dict[str, list[Any]] = {
        "prompt": [text.prompt for text in texts],
        "negative_prompt": [text.negative_prompt for text in texts],
        "generator": [torch.Generator().manual_seed(text.seed) for text in texts],
    }
    given = {name: items if len(items) > 1 else items[0] for name, items in own.items() if items[0] is not None}
    return Job(call, {**given, "output_type": output_type_for(call.pipeline_class)}, texts[0].seed, **more)


def make(
    call: PipelineCall,
    texts: Sequence[Text],
    worker: Worker,
    later_prompts: Sequence[Any] = (),
    previews: Pace = 0,
    iterations: int = 1,
    handover: Handover | None = None,
) -> list[Result]:
    """Previews reach the caller as events, like the steps. So does each window but the last, which is the result."""
    runner: Runner = worker.subject
    seconds = []
    for iteration in range(iterations):
        if iteration:  # Each is timed as a prompt's first call.
            runner.texts = TextCache()
        start, listeners = time.perf_counter(), Listeners(after_step=worker.after_step, on_preview=worker.tell)
        job = job_for(call, texts, later_prompts=later_prompts, previews=previews)
        if call.windows is None:
            results = runner.results_of(job, listeners, worker.world.should_save)
        else:
            for window in make_windows(runner, job, listeners, handover):
                if window.handover.windows < call.windows.count:
                    worker.tell(window)
            results = [window.result]
        seconds.append(time.perf_counter() - start)
    stages = listeners.stopwatch.stop()
    return [replace(result, seconds=tuple(seconds), stages=stages) for result in results]
