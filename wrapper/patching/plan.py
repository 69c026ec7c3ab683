"""Plans: what to split and gather in a model, as data. `docs/plans.md` is the guide."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_map_only

from wrapper.attention.call import AttentionCall
from wrapper.attention.processor import Attend, AttentionRule
from wrapper.distributed.layout import Layout

__all__ = ["LOCAL", "Attend", "Batched", "Blocks", "Gather", "Plan", "Residuals", "Split", "TwoCalls"]

Arguments = dict[str, Any]
Rule = Callable[[Any, Layout], Any]
LayerRule = Callable[[Any, Layout], dict[str, Any]]  # from a layer to the methods that replace its own


class Split:
    """Keep this rank's tokens of every tensor in a value. `segments` name what lies along `dim`, in order."""

    def __init__(self, *segments: str, dim: int = 1) -> None:
        self.segments, self.dim = segments, dim

    def __call__(self, value: Any, layout: Layout) -> Any:
        return tree_map_only(Tensor, lambda tensor: layout.split(tensor, *self.segments, dim=self.dim), value)


class Gather:
    """Make every tensor in a value whole again."""

    def __init__(self, *segments: str, dim: int = 1) -> None:
        self.segments, self.dim = segments, dim

    def __call__(self, value: Any, layout: Layout) -> Any:
        return tree_map_only(Tensor, lambda tensor: layout.gather(tensor, *self.segments, dim=self.dim), value)


@dataclass(frozen=True)
class Residuals:
    """A rule for what a ControlNet hands to its transformer. A known pipeline skips it, and the value stays divided."""

    rule: Rule

    def __call__(self, value: Any, layout: Layout) -> Any:
        return value if layout.local_residuals else self.rule(value, layout)


def LOCAL(call: AttentionCall) -> Tensor:
    """The rule for attention whose keys are not divided, such as cross-attention to whole text."""
    return call.locally()


@dataclass(frozen=True)
class TwoCalls:
    """Guidance by two calls in a row. Each half of the ranks runs one of them.

    The pipeline must not read the first result before it makes the second call, though it may slice it.
    """

    output_shape: Callable[[Any, Arguments], Sequence[int]]  # from the model and its arguments


class Batched:
    """Guidance by one call on a doubled batch. Each half of the ranks runs half of these `arguments`."""

    def __init__(self, *arguments: str, lists: bool = False, gathers: bool = True) -> None:
        self.arguments = arguments
        self.lists = lists  # whether a batch may be a list of samples, and not only a tensor's first axis
        self.gathers = gathers  # false for a ControlNet, whose half goes straight into the transformer's half


@dataclass(frozen=True)
class Blocks:
    """A list of blocks that a step cache may skip."""

    segments: tuple[str, ...]  # along axis 1 of a block's first argument
    returns: tuple[str, ...] = ("hidden_states",)  # the arguments of which a block returns new values, in order
    mask: str = ""  # an argument (batch, all tokens) that is false for padding


@dataclass(frozen=True, kw_only=True)
class Plan:
    """How to run one model class on several ranks.

    Keys are module paths. "" is the model itself, `*` is every item of a list, -1 is its last item, and `**.name`
    is every module of that name.
    """

    inputs: Mapping[str, Mapping[Any, Rule]]  # a rule for each argument that carries tokens, by name or position
    outputs: Mapping[str, Rule | tuple[Rule, ...]]  # a rule for the whole output, or one for each of its items
    attention: Mapping[str, AttentionRule]  # a rule for every module that has a processor
    prepare: Callable[[Any, Arguments, Layout], None] | None = None  # runs first, and may change the arguments
    reads: tuple[str, ...] = ()  # further arguments that the plan's functions rely on, so that a renaming is noticed
    layers: Mapping[type, LayerRule] = field(default_factory=dict)  # for layers that mix tokens, by class
    blocks: Mapping[str, Blocks] = field(default_factory=dict)  # the main lists of blocks, in the order that they run
    guidance: TwoCalls | Batched | None = None
    pipelines: tuple[str, ...] = ()  # the modules or packages whose pipelines are known to keep to `guidance`
    refused_processors: Mapping[str, str] = field(default_factory=dict)  # a remedy for each class name
