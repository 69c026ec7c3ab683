"""A pool's call as it travels, and the settings that its arguments stand for."""

import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from ..cache.settings import CACHES
from ..engine.declarations import declarations_of
from ..engine.request import NUMBERS, Settings
from ..errors import ArgumentTypeError, UsageError, WrapperError
from ..hub import checked_loras, commit_of, split_expert
from ..inputs.files import INPUT_ENDINGS

OWN = frozenset({"prompt", "negative_prompt", "generator", "output_type"})  # that no setting covers
LoraNames = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
Loras = tuple[tuple[str, ...], tuple[float, ...]]  # with their scales
_COUNTS = {"windows", "exact_attention_steps"}
_FOR_FILES = ("crf", "lossless_frames")
# The command's settings that are no argument of a pipeline, or only of some.
_SETTINGS = [name for name, declared in declarations_of(Settings).items() if not declared.is_argument]


@dataclass(frozen=True)
class GeneratorPlace:
    """In place of a generator, since each rank has another card."""

    index: int


@dataclass(frozen=True)
class Asked:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    settings: dict[str, Any]  # those that are not among `kwargs`
    scheduler: Any  # an object, or a class of the user's
    keeps_users_loras: bool
    states: list[tuple[str, Tensor]]  # of its generators, each with its kind of device
    seed: int  # for where there is none, so that torch.manual_seed in the caller still decides
    own_seed: int | None  # of its generator, if that is all that the command needs to draw the same noise
    unrecorded: tuple[str, ...]  # what has changed the pipeline, and no flag can say

    @staticmethod
    def of(
        args: tuple[Any, ...], kwargs: Mapping[str, Any], usual_loras: Loras | None, unrecorded: tuple[str, ...]
    ) -> "Asked":
        kwargs = dict(kwargs)
        if "seed" in kwargs and kwargs.get("generator") is None:
            kwargs["generator"] = torch.Generator().manual_seed(kwargs.pop("seed"))
        settings = {name: value for name in _SETTINGS if (value := kwargs.pop(name, None)) is not None}
        if unused := [name for name in _FOR_FILES if name in settings]:
            raise UsageError(f"A pool returns the frames themselves, and takes no {unused[0]}.", setting=unused[0])
        if "lora_scale" in settings and "lora" not in settings:
            raise UsageError("lora_scale needs a lora in the same call.", setting="lora_scale")
        loras = whole_loras(settings["lora"], settings.get("lora_scale")) if "lora" in settings else usual_loras
        settings["lora"], settings["lora_scale"] = loras or ((), ())
        settings["sigmas"] = tuple(map(float, settings.get("sigmas", ())))
        texts = settings.get("window_prompts", ())
        settings["window_prompts"] = tuple(texts) if isinstance(texts, list | tuple) else (texts,)
        settings |= {name: _checked_number(name, settings[name]) for name in settings.keys() & _COUNTS}
        scheduler = settings.pop("scheduler", None)
        if isinstance(scheduler, type) and scheduler.__module__.startswith("diffusers."):
            scheduler = scheduler.__name__
        if isinstance(scheduler, str):
            settings["scheduler"], scheduler = scheduler, None
        settings |= _as_settings(kwargs.pop("cache", None))
        inputs = {name: _as_files(kwargs[name]) for name in kwargs if name.endswith(INPUT_ENDINGS)}
        settings["inputs"] = {name: files for name, files in inputs.items() if files}
        kwargs = {name: value for name, value in kwargs.items() if name not in settings["inputs"]}
        generators = generators_in(args, kwargs)
        args, kwargs = tree_map_only(
            torch.Generator, lambda item: GeneratorPlace(generators.index(item)), (args, kwargs)
        )
        states = [(item.device.type, item.get_state()) for item in generators]
        seeds = int(torch.randint(2**62, (), device="cpu")), _seed_of(generators[0]) if len(generators) == 1 else None
        return Asked(args, kwargs, settings, scheduler, loras is None, states, *seeds, unrecorded)

    @property
    def kind(self) -> str | None:
        """Calls of one kind differ only in their texts and their noise, and so can share a batch."""
        texts = [self.kwargs.get(name) for name in ("prompt", "negative_prompt")]
        rest = {name: value for name, value in self.kwargs.items() if name not in ("prompt", "negative_prompt")}
        is_plain = all(
            isinstance(value, int | float | GeneratorPlace | None) or name == "output_type"
            for name, value in rest.items()
        )
        if self.args or self.scheduler or not (is_plain and type(texts[0]) is str and isinstance(texts[1], str | None)):
            return None
        return (
            None
            if rest.get("return_dict") is False
            else repr(
                (
                    sorted(rest.items()),
                    self.settings,
                    self.keeps_users_loras,
                    "negative_prompt" in self.kwargs,
                    texts[1] is None,
                )
            )
        )


class GeneratorsInUse:
    """A generator goes on from where its call leaves it, which is not known while that call waits.

    So each draws one number as its call is queued. If it is still in that state for another call, nobody has seeded it
    since, and both calls would get the same noise.
    """

    def __init__(self) -> None:
        self._marks: dict[torch.Generator, Tensor] = {}
        self.lock = threading.RLock()

    def check(self, generators: Sequence[torch.Generator]) -> None:
        if any(item in self._marks and self._marks[item].equal(item.get_state()) for item in generators):
            raise UsageError(
                "Several calls share a generator, but they run side by side. Give each its own, seed it before each, "
                "or wait for the earlier call."
            )

    def take(self, generators: Sequence[torch.Generator]) -> list[Tensor]:
        """Returns their marks."""
        for generator in generators:
            torch.rand(1, generator=generator, device=generator.device)
            self._marks[generator] = generator.get_state()
        return [self._marks[generator] for generator in generators]

    def give_back(
        self, generators: Sequence[torch.Generator], marks: Sequence[Tensor], states: Sequence[Tensor]
    ) -> None:
        """One that has been seeded or taken again is left alone."""
        with self.lock:
            for generator, mark, state in zip(generators, marks, states, strict=True):
                if self._marks.get(generator) is mark:
                    del self._marks[generator]
                    if mark.equal(generator.get_state()):
                        generator.set_state(state)


def generators_in(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[torch.Generator]:
    return list(dict.fromkeys(leaf for leaf in tree_leaves((args, dict(kwargs))) if isinstance(leaf, torch.Generator)))


def whole_loras(lora: LoraNames, scale: float | Sequence[float] | None) -> Loras:
    names, scales = checked_loras(lora, scale)
    return tuple(name.removesuffix(source := split_expert(name)[1]) + whole_path(source) for name in names), scales


def whole_path(source: str) -> str:
    """The ranks stay in the folder in which they were started."""
    return source if commit_of(source) else os.path.abspath(source)


def settings_from(asked: Asked, named: Mapping[str, Any]) -> Settings:
    """With the call's arguments by their names."""
    given = {name: value for name, value in named.items() if name not in OWN and value is not None}
    numbers = {name: value for name, value in given.items() if name in NUMBERS and type(value) in (int, float)}
    others = {
        **(asked.settings.get("pipeline_arguments") or {}),
        **{name: given[name] for name in given if name not in numbers},
    }
    own = {name: NUMBERS[name].kind(value) if NUMBERS[name].kind is float else value for name, value in numbers.items()}
    settings: dict[str, Any] = {**asked.settings, **own, "pipeline_arguments": others or None}
    return Settings(**settings)


@contextmanager
def in_pythons_words() -> Iterator[None]:
    """Errors spell settings as the command's flags."""
    try:
        yield
    except WrapperError as error:
        error.args = (error.worded(lambda name: f"`{name}`"),)
        raise


def _as_settings(cache: object) -> dict[str, Any]:
    if cache is None or cache is False:
        return {} if cache is None else {"cache_method": "none"}
    if (method := next((name for name, kind in CACHES.items() if type(cache) is kind), None)) is None:
        raise ArgumentTypeError(f"cache must be one such as wrapper.FirstBlockCache(), or False, not {cache!r:.60}.")
    return {"cache_method": method, "cache_config": asdict(cache)}  # type: ignore[call-overload]


def _checked_number(name: str, value: object) -> float:
    try:
        return NUMBERS[name].read(str(value))
    except UsageError as error:
        raise UsageError(f"{name} {error}.", setting=name) from None


def _as_files(value: Any) -> tuple[str, ...]:
    items = value if isinstance(value, list | tuple) else [value]
    return tuple(map(os.path.abspath, items)) if all(isinstance(item, str | os.PathLike) for item in items) else ()


def _seed_of(generator: torch.Generator) -> int | None:
    seed = generator.initial_seed()
    is_fresh = generator.device.type == "cpu" and generator.get_state().equal(
        torch.Generator().manual_seed(seed).get_state()
    )
    return seed if is_fresh else None
