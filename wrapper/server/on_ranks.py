"""The server's tasks for the pool's ranks."""

from argparse import Namespace

from ..cli.advice import advising
from ..cli.media import Result
from ..cli.outline import Outline
from ..cli.prompts import Prompt
from ..cli.runner import Runner
from ..distributed.mesh import current_mesh
from ..pool.worker import Worker
from ..runtime.watching import Step, watching_steps
from .previews import is_due, preview


def load(options: Namespace, worker: Worker) -> None:
    outline = Outline(options)
    with advising(outline, current_mesh().degrees):
        worker.subject = Runner(outline, worker.world, sharded=options.shard_dit)
        worker.subject.divide()
        worker.subject.compile()


def make(prompt: Prompt, previews: int, worker: Worker) -> Result:
    """Previews reach the caller as events, like the steps."""
    runner: Runner = worker.subject
    pipe, arguments = runner.call_for([prompt])

    def show(step: Step) -> None:
        if is_due(step, previews) and not runner.options.offload:  # Moving the models would take longer than it gains.
            output = preview(pipe, arguments, step, "strength" in runner.defaults_for(prompt))
            worker.tell(runner.results(output, prompt, arguments)[0].as_bytes())

    with watching_steps(worker.after_step, show):
        return runner.run(pipe, arguments, prompt)[0].as_bytes()
