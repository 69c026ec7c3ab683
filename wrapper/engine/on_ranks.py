"""The engine's tasks for its ranks."""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ..distributed.mesh import current_mesh
from ..pool.worker import Worker
from ..results.result import Result
from ..runtime.watching import Step, watching_steps
from ..screen import say, show_notes
from .calls import Call
from .config import EngineConfig
from .preparing import Checkpoint
from .previews import is_due, preview
from .runner import Runner, Text


def load(config: EngineConfig, checkpoint: Checkpoint, divide: bool, worker: Worker) -> None:
    show_notes()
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
        if is_due(step, previews) and not runner.moves_models:  # Moving the models would take longer than it gains.
            output = preview(pipe, arguments, step, "strength" in call.pipeline_defaults)
            worker.tell(runner.results(output, call)[0].as_bytes())

    seconds = []
    for _ in range(iterations):
        start = time.perf_counter()
        pipe, arguments = runner.prepare(call, texts)
        with watching_steps(worker.after_step, show):
            results = runner.run(pipe, arguments, call, texts[0])
        seconds.append(time.perf_counter() - start)
    grid = current_mesh().replica_grid
    facts: dict[str, Any] = {"seconds": tuple(seconds), "shares": () if grid.is_even else grid.weights}
    return [replace(result.as_bytes(), **facts) for result in results if worker.world.should_save]


def warm_up(call: Call, texts: Sequence[Text], calls: int, worker: Worker) -> None:
    make(call, texts, 0, calls, worker)
