"""The engine's tasks for its ranks."""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ..distributed.mesh import current_mesh
from ..distributed.world import devices_in_words
from ..memory.placement import moves_weights
from ..pool.worker import Worker
from ..results.result import Result
from ..runtime.watching import Step, watching_steps
from ..screen import say, show_notes
from .calls import Call
from .config import EngineConfig
from .pixels import results_of
from .preparing import Checkpoint
from .previews import is_due, preview
from .runner import Runner, Text, skipped_steps
from .stopwatch import Stopwatch
from .text_cache import TextCache


def load(config: EngineConfig, checkpoint: Checkpoint, divide: bool, worker: Worker) -> None:
    show_notes()
    say(f"Loading {config.source} on {devices_in_words()}")
    worker.subject = Runner(config, checkpoint, worker.world, sharded=divide and config.is_sharded)
    if divide:
        worker.subject.divide()
        worker.subject.compile()
        worker.subject.place()
    if not (grid := current_mesh().replica_grid).is_even:
        say(f"Shares of the tokens: {' : '.join(map(str, grid.weights))}")


def make(call: Call, texts: Sequence[Text], previews: int, iterations: int, worker: Worker) -> list[Result]:
    """Previews reach the caller as events, like the steps."""
    runner: Runner = worker.subject

    def show(step: Step) -> None:
        if is_due(step, previews) and not moves_weights(pipe):  # Moving the models would take longer than it gains.
            output = preview(pipe, arguments, step, "strength" in call.pipeline_defaults)
            worker.tell(results_of(output, pipe, call.fps)[0] if worker.world.should_save else None)

    seconds = []
    for iteration in range(iterations):
        if iteration:  # Each is timed as a prompt's first call.
            runner.texts = TextCache()
        start, stopwatch = time.perf_counter(), Stopwatch()
        with stopwatch.during("inputs"):
            pipe, arguments = runner.prepare(call, texts)
        with watching_steps(worker.after_step, show):
            output = runner.run(pipe, arguments, texts[0], stopwatch)
        results = results_of(output, pipe, call.fps) if worker.world.should_save else []
        del output  # It may be on the card.
        seconds.append(time.perf_counter() - start)
    grid = current_mesh().replica_grid
    shares, stages = () if grid.is_even else grid.weights, stopwatch.stop()
    facts: dict[str, Any] = {"crf": call.settings.crf, "skipped_steps": skipped_steps(pipe, call)}
    return [replace(result, seconds=tuple(seconds), stages=stages, shares=shares, **facts) for result in results]


def warm_up(call: Call, texts: Sequence[Text], calls: int, worker: Worker) -> None:
    make(call, texts, 0, calls, worker)
