"""A scheduler with other settings than the checkpoint's."""

import functools
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import diffusers
import numpy as np

from ..errors import UsageError


def scheduler_for(
    present: Any,
    chosen: Any = None,
    settings: Mapping[str, Any] | None = None,
    shift: float | None = None,
    sigmas: Sequence[float] | None = None,
) -> Any:
    """`chosen` is a scheduler, or a class or its name, which then gets the present one's settings."""
    chosen = scheduler_named(chosen) if isinstance(chosen, str) else chosen
    scheduler = chosen.from_config(present.config) if callable(chosen) else chosen or present
    if not (settings or shift or sigmas):
        return scheduler
    name, changes = type(scheduler).__name__, dict(settings or {})
    known = list(inspect.signature(type(scheduler).__init__).parameters)[1:]
    for key in changes.keys() - known:
        raise UsageError(f"{name} has no `{key:.40}`, but only {', '.join(known)}.", setting="scheduler_config")
    if shift is not None:
        key = next((key for key in ("flow_shift", "shift") if key in known), "")
        if not key or {**scheduler.config, **changes}.get("use_dynamic_shifting"):
            raise UsageError(f"This model's {name} takes no `flow_shift`. Leave it out.", setting="flow_shift")
        changes[key] = shift
    scheduler = scheduler.from_config({**scheduler.config, **changes, "_use_default_values": []})
    return _with_sigmas(scheduler, tuple(sigmas)) if sigmas else scheduler


def scheduler_named(name: str) -> type:
    if not (name.endswith("Scheduler") and hasattr(diffusers, name)):
        message = f"diffusers has no {name:.60}. Give a class such as UniPCMultistepScheduler."
        raise UsageError(message, setting="scheduler")
    return getattr(diffusers, name)


def _with_sigmas(scheduler: Any, sigmas: tuple[float, ...]) -> Any:
    """Many pipelines, such as Wan's, have no argument for them."""
    stock = type(scheduler).set_timesteps
    if "sigmas" not in inspect.signature(stock).parameters:
        message = f"{type(scheduler).__name__} takes no `sigmas`. Give --scheduler FlowMatchEulerDiscreteScheduler."
        raise UsageError(message, setting="sigmas", mentions=["scheduler"])
    scheduler.set_timesteps = functools.update_wrapper(
        functools.partial(_set_timesteps, scheduler, sigmas), scheduler.set_timesteps
    )
    return scheduler


def _set_timesteps(scheduler: Any, own: tuple[float, ...], /, *args: Any, **kwargs: Any) -> None:
    stock = type(scheduler).set_timesteps
    given = inspect.signature(stock).bind(scheduler, *args, **kwargs).arguments
    steps = given.get("num_inference_steps") or len(given.get("sigmas", own))
    stock(**given | {"sigmas": np.array(own)} if steps == len(own) else given)
