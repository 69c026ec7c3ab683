"""Stand-ins that a pipeline's own code gets for its scheduler and callbacks, so that we can follow its loop.

The real objects are never changed. A copy or a pickle of a stand-in is one of the real object.
"""

import functools
from collections.abc import Callable
from typing import Any, SupportsIndex

from diffusers import DiffusionPipeline

from wrapper.runtime.generation import IN_CALLBACK, Generation, as_current, current_generation
from wrapper.runtime.hooks import Call


class _Proxy:
    __slots__ = ("__wrapped__",)

    def __init__(self, target: object) -> None:
        object.__setattr__(self, "__wrapped__", target)

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # Pipelines ask what kind of scheduler or callback they have.
        return type(self.__wrapped__)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self.__wrapped__, name, value)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return self.__wrapped__.__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)


class CallbackProxy(_Proxy):
    """A forward that the user's callback makes is a direct call, and not one of the step's."""

    __slots__ = ()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with as_current(IN_CALLBACK):
            return self.__wrapped__(*args, **kwargs)


class _SchedulerProxy(_Proxy):
    __slots__ = ("_generation",)

    def __init__(self, scheduler: object, generation: Generation) -> None:
        super().__init__(scheduler)
        object.__setattr__(self, "_generation", generation)

    @property
    def step(self) -> Call:
        return _after(self._generation.end_step, self.__wrapped__.step)

    @property
    def set_timesteps(self) -> Call:
        return _after(self._generation.start_afresh, self.__wrapped__.set_timesteps)

    def __bool__(self) -> bool:
        return bool(self.__wrapped__)

    def __len__(self) -> int:
        return len(self.__wrapped__)


class FollowedScheduler:
    """The `scheduler` of a wrapped pipeline's class: a stand-in within its call, and the real one everywhere else."""

    def __get__(self, pipe: DiffusionPipeline | None, owner: type | None = None) -> object:
        if pipe is None or "scheduler" not in vars(pipe):
            raise AttributeError("scheduler")
        scheduler, generation = vars(pipe)["scheduler"], current_generation.get()
        if scheduler is None or generation is None or generation.pipe is not pipe:
            return scheduler
        return _SchedulerProxy(scheduler, generation)

    def __set__(self, pipe: DiffusionPipeline, scheduler: object) -> None:
        vars(pipe)["scheduler"] = scheduler.__wrapped__ if isinstance(scheduler, _Proxy) else scheduler

    def __delete__(self, pipe: DiffusionPipeline) -> None:
        del vars(pipe)["scheduler"]


def _after(event: Callable[[], None], method: Call) -> Call:
    @functools.wraps(method)  # Pipelines read its signature.
    def announced(*args: Any, **kwargs: Any) -> Any:
        event()
        return method(*args, **kwargs)

    return announced
