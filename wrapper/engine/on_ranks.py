"""The engine's tasks for its ranks."""

import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from diffusers import DiffusionPipeline

from ..costs import Hardware
from ..distributed.mesh import current_mesh
from ..distributed.world import devices_in_words
from ..errors import UsageError
from ..pool.worker import Worker
from ..results.result import Result
from ..screen import say, show_notes
from . import preparing
from .calls import PipelineCall
from .config import EngineConfig
from .pixels import output_type_for, pixels_of, results_of
from .runner import Job, Listeners, Outcome, Runner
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


def finite_outcome(runner: Runner, job: Job, listeners: Listeners) -> Outcome:
    if not pixels_of((outcome := runner.run(job, listeners)).output).isfinite().all():
        message = f"The result for {job.own.get('prompt')!r:.80} is not finite. Try a wider --dtype."
        raise UsageError(message, setting="dtype")
    return outcome


def make(
    call: PipelineCall,
    texts: Sequence[Text],
    later_prompts: Sequence[Any],
    previews: int,
    iterations: int,
    worker: Worker,
) -> list[Result]:
    """Previews reach the caller as events, like the steps."""
    runner: Runner = worker.subject

    def on_preview(output: Any, pipe: DiffusionPipeline) -> None:
        worker.tell(results_of(output, pipe, call.fps)[0] if worker.world.should_save else None)

    seconds = []
    for iteration in range(iterations):
        if iteration:  # Each is timed as a prompt's first call.
            runner.texts = TextCache()
        start, listeners = time.perf_counter(), Listeners(after_step=worker.after_step, on_preview=on_preview)
        outcome = finite_outcome(
            runner, job_for(call, texts, later_prompts=later_prompts, previews=previews), listeners
        )
        results = results_of(outcome.output, outcome.pipe, call.fps) if worker.world.should_save else []
        outcome = outcome._replace(output=None)  # It may be on the card.
        seconds.append(time.perf_counter() - start)
    facts: dict[str, Any] = {"crf": call.settings.crf, "seconds": tuple(seconds), "stages": listeners.stopwatch.stop()}
    facts |= {"skipped_steps": outcome.skipped_steps, "recipe": outcome.recipe, "context": outcome.context}
    return [replace(result, **facts) for result in results]
