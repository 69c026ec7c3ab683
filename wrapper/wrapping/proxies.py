"""Stand-ins that a pipeline's own code gets for its scheduler, guiders, callbacks and `interrupt`.

The real objects are never changed. A copy or a pickle of a stand-in is one of the real object.
"""

import functools
from typing import Any, SupportsIndex

from diffusers import DiffusionPipeline
from diffusers.modular_pipelines import BlockState
from torch import Tensor, nn

from ..compat import INTERRUPT
from ..runtime.adapter import denoisers_of
from ..runtime.generation import Generation, current_generation
from ..runtime.hooks import Call


class _Proxy:
    __slots__ = ("__wrapped__", "_generation")

    def __init__(self, target: object, generation: Generation) -> None:
        object.__setattr__(self, "__wrapped__", target)
        object.__setattr__(self, "_generation", generation)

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
    """Notes what the user's callback changes. A forward that it makes is a direct call, and not one of the step's."""

    __slots__ = ()

    def __init__(self, callback: Call, generation: Generation) -> None:
        # A subclass may hand the stand-in that it was given to its base's loop.
        super().__init__(callback.__wrapped__ if type(callback) is CallbackProxy else callback, generation)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # The last argument is a dictionary of tensors or, for the older kind of callback, the latents.
        given = args[-1] if args else None
        tensors = dict(given) if isinstance(given, dict) else {"latents": given}
        with self._generation.in_callback(tensors):
            result = self.__wrapped__(*args, **kwargs)
            if isinstance(result, dict):
                tensors.update(
                    {name: value for name, value in result.items() if name in tensors or isinstance(value, Tensor)}
                )
        return result


class SchedulerProxy(_Proxy):
    __slots__ = ()

    @property
    def step(self) -> Call:
        return _through(self._generation.step_scheduler, self.__wrapped__, self.__wrapped__.step)

    @property
    def set_timesteps(self) -> Call:
        return _through(self._generation.set_timesteps, self.__wrapped__, self.__wrapped__.set_timesteps)

    def __bool__(self) -> bool:
        return bool(self.__wrapped__)

    def __len__(self) -> int:
        return len(self.__wrapped__)


class GuiderProxy(_Proxy):
    __slots__ = ()

    def prepare_inputs(self, *args: Any, **kwargs: Any) -> list[BlockState]:
        return self._deal(self.__wrapped__.prepare_inputs(*args, **kwargs))

    def prepare_inputs_from_block_state(self, *args: Any, **kwargs: Any) -> list[BlockState]:
        batches = self.__wrapped__.prepare_inputs_from_block_state(*args, **kwargs)
        return self._deal(batches)

    def prepare_models(self, model: nn.Module) -> None:
        self._generation.guidance.begin_branch(functools.partial(self._skip_branch, model))
        self.__wrapped__.prepare_models(model)

    def cleanup_models(self, model: nn.Module) -> None:
        self.__wrapped__.cleanup_models(model)
        self._generation.guidance.skip_others(functools.partial(self._skip_branch, model))

    def __call__(self, batches: list[BlockState]) -> Any:
        return self.__wrapped__(self._generation.guidance.join(self.__wrapped__, batches))

    def _deal(self, batches: list[BlockState]) -> list[BlockState]:
        generation = self._generation
        inputs = {str(index): batch.as_dict() for index, batch in enumerate(batches)}
        generation.inputs_ready(denoisers_of(generation.pipe)[0], inputs)  # The halves' forwards will get other ones.
        return generation.guidance.deal(self.__wrapped__, batches)

    def _skip_branch(self, model: nn.Module) -> None:
        self.__wrapped__.prepare_models(model)
        self.__wrapped__.cleanup_models(model)


class Followed:
    """A component of a wrapped pipeline's class: a stand-in within its call, and the real one everywhere else."""

    def __init__(self, proxy: type) -> None:
        self._proxy = proxy

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, pipe: DiffusionPipeline | None, owner: type | None = None) -> object:
        if pipe is None or self._name not in vars(pipe):
            raise AttributeError(self._name)
        component, generation = vars(pipe)[self._name], current_generation.get()
        if component is None or generation is None or generation.pipe is not pipe:
            return component
        real: type = type(component)
        return _passing_for(self._proxy, real)(component, generation)

    def __set__(self, pipe: DiffusionPipeline, component: object) -> None:
        vars(pipe)[self._name] = component.__wrapped__ if isinstance(component, _Proxy) else component

    def __delete__(self, pipe: DiffusionPipeline) -> None:
        del vars(pipe)[self._name]


class _EqualToTheReal(type):
    """Some pipelines compare `type(self.scheduler)` with a class, or read its name."""

    real: type

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls.real

    def __hash__(cls) -> int:
        return hash(cls.real)


@functools.cache
def _passing_for(proxy: type, real: type) -> type:
    return _EqualToTheReal(real.__name__, (proxy,), {"__slots__": (), "real": real})


def shared_interrupt(stock: property) -> property:
    """The `interrupt` that a loop reads before each step: true on all ranks if it is on any."""

    def interrupt(pipe: DiffusionPipeline) -> Any:
        own, generation = stock.__get__(pipe), current_generation.get()
        if generation is None or generation.pipe is not pipe:
            return own
        is_interrupted = generation.between_steps(bool(own))
        if is_interrupted:
            vars(pipe)[INTERRUPT] = True
        return is_interrupted

    return stock.getter(interrupt)


def _through(follower: Call, scheduler: object, method: Call) -> Call:
    @functools.wraps(method)  # Pipelines read its signature.
    def followed(*args: Any, **kwargs: Any) -> Any:
        return follower(scheduler, *args, **kwargs)

    return followed
