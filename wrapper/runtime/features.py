"""What has been turned on for a pipeline. It is kept with the pipeline, because its models may be shared."""

import enum
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, TypeVar

import torch
from diffusers import DiffusionPipeline

from ..distributed.mesh import Mesh
from ..plans.language import Arguments, Plan
from ..reports import Report
from .events import Listener

_Kind = TypeVar("_Kind", bound="Feature")
_ATTRIBUTE = "_parallel_setup"


Shares = tuple[int, ...]  # each rank's part of the tokens


class Stage(enum.IntEnum):
    """The order in which features are applied, plan a call and hear of its events."""

    CACHE = enum.auto()  # Its hooks go inside all others.
    DIVISION = enum.auto()
    TRANSFERS = enum.auto()
    STALE_BANDS = enum.auto()
    SHARDS = enum.auto()
    VAE = enum.auto()
    PLACEMENT = enum.auto()  # It must see the models as all others leave them.


class Feature(Listener):
    """Something that stays on from call to call, such as division, a step cache or fp8 transfers."""

    stage: ClassVar[Stage]
    needs_ranks = True
    remembers_steps = False  # whether it keeps this rank's tokens from one forward to the next

    def __str__(self) -> str:
        """What it is, with its settings. All ranks must give the same text."""
        raise NotImplementedError

    def detail(self) -> str:
        """A line for `describe`, on what it does at present."""
        return ""

    def apply(self, pipe: DiffusionPipeline) -> None:
        """Check everything, and then patch. It runs again before each call, because models may have been replaced."""

    def around_call(self, pipe: DiffusionPipeline) -> AbstractContextManager[object]:
        """Around all of a call on this rank, from before `apply`."""
        return nullcontext()

    def plan_call(self, pipe: DiffusionPipeline, arguments: Arguments, mesh: Mesh, shares: Shares) -> Shares:
        """The shares for this call, from those so far. All ranks come here once they have agreed on the call."""
        return shares

    def begin_call(self, pipe: DiffusionPipeline, mesh: Mesh) -> None:
        """All ranks come here once the call is planned."""

    def make_room(self) -> bool:
        """All ranks come here when a call has run out of memory. Returns whether it is worth making again."""
        return False

    def remove(self, pipe: DiffusionPipeline) -> None:
        """Undo what `apply` did, apart from replaced forwards."""


@dataclass(frozen=True)
class Setup:
    """It is replaced and never changed, so that a shallow copy of a pipeline goes its own way."""

    plans: Mapping[type, Plan] = field(default_factory=dict)  # by the model's class
    features: Mapping[type, Feature] = field(default_factory=dict)
    device: torch.device | None = None  # on which it runs, if its weights do not show that
    defaults: Mapping[str, Any] = field(default_factory=dict)  # a recipe's, for those that are the call's arguments
    report: Report | None = None  # of the last call

    def without(self, is_left_out: Callable[[Feature], bool]) -> "Setup":
        return replace(self, features={kind: item for kind, item in self.features.items() if not is_left_out(item)})


def setup_of(pipe: DiffusionPipeline) -> Setup:
    return vars(pipe).get(_ATTRIBUTE) or Setup()


def set_setup(pipe: DiffusionPipeline, setup: Setup | None) -> None:
    if setup is None:
        vars(pipe).pop(_ATTRIBUTE, None)
    else:
        vars(pipe)[_ATTRIBUTE] = setup


def feature_of(pipe: DiffusionPipeline, kind: type[_Kind]) -> _Kind | None:
    feature = setup_of(pipe).features.get(kind)
    return feature if isinstance(feature, kind) else None
