"""Pictures of a call that is still running.

Only a pipeline knows how to unpack, scale and decode its latents. So a copy of it makes a call of one step, whose
scheduler returns our estimate of the finished latents.
"""

import copy
import functools
from typing import Any

import torch
from diffusers import DiffusionPipeline
from torch import Tensor

from ..devices.current import platform
from ..runtime.adapter import guiders_of
from ..runtime.features import set_setup, setup_of
from ..runtime.watching import Step, watching_steps


def is_due(step: Step, count: int) -> bool:
    """For `count` of them, evenly spaced between the start and the end."""
    return (
        step.done < step.total and step.done * (count + 1) // step.total > (step.done - 1) * (count + 1) // step.total
    )


def preview(pipe: DiffusionPipeline, arguments: dict[str, Any], step: Step, has_strength: bool) -> Any:
    """The pipeline's output. It leaves the running call as it was."""
    twin, scheduler, estimate = copy.copy(pipe), copy.deepcopy(step.scheduler), _finished_latents(step)

    @functools.wraps(step.scheduler.step)  # Pipelines read its signature.
    def jump(*_: Any, **__: Any) -> Any:
        if isinstance(step.output, tuple):
            return estimate, *step.output[1:]
        return type(step.output)(**{**step.output, "prev_sample": estimate})

    scheduler.step = jump
    set_setup(twin, setup_of(pipe).without(lambda feature: feature.remembers_steps))  # It would start a cache anew.
    vars(twin).update(scheduler=scheduler, **copy.deepcopy(guiders_of(pipe)))
    changes: dict[str, Any] = dict.fromkeys(
        arguments.keys() & {"callback_on_step_end", "generator", "sigmas", "timesteps"}
    )
    changes["num_inference_steps"] = 1
    if isinstance(generator := arguments.get("generator"), torch.Generator):
        changes["generator"] = torch.Generator().manual_seed(generator.initial_seed())
    with watching_steps(), platform().forked_random_state():
        return twin(**arguments | changes | ({"strength": 1.0} if has_strength else {}))


def _finished_latents(step: Step) -> Tensor:
    scheduler, latents = step.scheduler, step.output[0]
    if len(step.output) > 1 and isinstance(step.output[1], Tensor):  # The scheduler has an estimate of its own.
        return step.output[1].to(latents.dtype)
    if "FlowMatch" in type(scheduler).__name__ or scheduler.config.get("prediction_type") == "flow_prediction":
        return (latents - float(scheduler.sigmas[scheduler.step_index]) * step.prediction).to(latents.dtype)
    return latents
