"""Plans: what to split and gather in a model, as data. `docs/plans.md` is the guide."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NoReturn

from diffusers import ModelMixin
from torch import Tensor

from ..attention.call import AttentionCall
from ..attention.processor import Attend, AttentionRule
from ..compat import tree_map_only
from ..distributed.layout import Layout
from ..errors import UnsupportedError

__all__ = ["LOCAL", "Attend", "Batched", "Blocks", "Gather", "Plan", "Residuals", "Split", "TwoCalls"]

Arguments = dict[str, Any]
Rule = Callable[[Any, Layout], Any]  # from an argument or an output to what takes its place
OutputRule = Rule | tuple[Rule, ...]  # for the whole output, or one for each of its items
Methods = dict[str, Callable[..., Any]]
LayerRule = Callable[[Any, Layout], Methods]  # from a layer to the methods that replace its own


class Split:
    """A rule that keeps this rank's tokens of every tensor in a value. A tensor that is already split is kept.

    Args:
        segments: The names of what lies along `dim`, in order.
        dim: The token axis.

    Example:
        >>> inputs = {"": {"hidden_states": Split("image"), "img_ids": Split("image", dim=-2)}}
    """

    def __init__(self, *segments: str, dim: int = 1) -> None:
        self.segments, self.dim = segments, dim

    def __call__(self, value: Any, layout: Layout) -> Any:
        if isinstance(value, Tensor):  # This runs in every block, and walking a tree is slow.
            return layout.split(value, *self.segments, dim=self.dim)
        return tree_map_only(Tensor, lambda tensor: layout.split(tensor, *self.segments, dim=self.dim), value)


def split_if_per_token(segment: str) -> Rule:
    """The rule for a timestep, which is (batch,) or (batch, 1) for all tokens, or else (batch, tokens)."""
    return partial(_split_if_per_token, segment)


def _split_if_per_token(segment: str, timestep: Tensor, layout: Layout) -> Tensor:
    return layout.split(timestep, segment) if timestep.ndim == 2 and timestep.shape[1] > 1 else timestep


class Gather:
    """A rule that makes every tensor in a value whole again.

    Args:
        segments: The names of what lies along `dim`, in order.
        dim: The token axis.

    Example:
        >>> outputs = {"proj_out": Gather("image")}
    """

    def __init__(self, *segments: str, dim: int = 1) -> None:
        self.segments, self.dim = segments, dim

    def __call__(self, value: Any, layout: Layout) -> Any:
        return tree_map_only(Tensor, lambda tensor: layout.gather(tensor, *self.segments, dim=self.dim), value)


@dataclass(frozen=True)
class Residuals:
    """A rule for what a ControlNet hands to its transformer. A known pipeline skips it, and the value stays divided.

    Args:
        rule: What applies anywhere else.

    Example:
        >>> inputs = {"": {"controlnet_block_samples": Residuals(Split("image"))}}
    """

    rule: Rule

    def __call__(self, value: Any, layout: Layout) -> Any:
        return value if layout.local_residuals else self.rule(value, layout)


def refuse(message: str) -> Rule:
    """The rule for an argument that must be left out."""
    return partial(_refuse, message)


def _refuse(message: str, value: object, layout: Layout) -> NoReturn:
    raise UnsupportedError(message)


def LOCAL(call: AttentionCall) -> Tensor:
    """The rule for attention whose keys are not divided, such as cross-attention to whole text.

    Example:
        >>> attention = {"blocks.*.attn1": Attend("video"), "blocks.*.attn2": LOCAL}
    """
    return call.locally()


@dataclass(frozen=True)
class TwoCalls:
    """Guidance by two calls in a row. Each half of the ranks runs one of them.

    The pipeline may compute with the first result before it makes the second call, but not decide anything by it.

    Args:
        output_shape: A function from the model and a forward's arguments to the shape of its output. For several
            outputs it gives a tuple like the model's, with a `torch.Size` in place of each tensor.

    Example:
        >>> guidance = TwoCalls(lambda model, arguments: arguments["hidden_states"].shape)
    """

    output_shape: Callable[[ModelMixin, Arguments], Sequence[Any]]


def like_the_input(model: ModelMixin, arguments: Arguments) -> tuple[int, ...]:
    return arguments["hidden_states"].shape


def with_output_channels(model: ModelMixin, arguments: Arguments) -> tuple[int, ...]:
    """The output shape of a model that takes and returns a latent (batch, channels, ...)."""
    batch, _, *size = arguments["hidden_states"].shape
    return batch, model.config.out_channels, *size


def image_and_text_tokens(model: ModelMixin, arguments: Arguments) -> tuple[int, int]:
    """For `lanes`, where the forward takes both as (batch, tokens, features)."""
    batch, tokens, _ = arguments["hidden_states"].shape
    return batch, tokens + arguments["encoder_hidden_states"].shape[1]


def modular_loops(package: str, *denoisers: str) -> tuple[str, ...]:
    """For `pipelines`. These are named one by one, so that a block that diffusers adds later is not split unseen."""
    return tuple(f"diffusers.modular_pipelines.{package}.denoise.{name}LoopDenoiser" for name in denoisers)


class Batched:
    """Guidance by one call on a doubled batch. Each half of the ranks runs half of it.

    Args:
        arguments: Those of the forward that have a batch axis. The first gives the batch's size.
        lists: Whether a batch may be a list of samples, and not only a tensor's first axis.
        gathers: False for a ControlNet whose half goes straight into the transformer's half.

    Example:
        >>> guidance = Batched("hidden_states", "encoder_hidden_states", "timestep")
    """

    def __init__(self, *arguments: str, lists: bool = False, gathers: bool = True) -> None:
        self.arguments, self.lists, self.gathers = arguments, lists, gathers


@dataclass(frozen=True)
class Blocks:
    """A list of blocks that a step cache may skip.

    Args:
        segments: What lies along `dim` of a block's `main` argument.
        returns: The arguments of which a block returns new values, in order.
        mask: An argument (batch, all tokens) that is false for padding.
        main: The argument by whose change a cache decides. By default it is the first.
        dim: Its token axis.

    Example:
        >>> blocks = {"transformer_blocks.*": Blocks(("image",), returns=("encoder_hidden_states", "hidden_states"))}
    """

    segments: tuple[str, ...]
    returns: tuple[str, ...] = ("hidden_states",)
    mask: str = ""
    main: str = ""
    dim: int = 1


@dataclass(frozen=True, kw_only=True)
class Plan:
    """How to run one model class on several ranks.

    Keys are module paths. "" is the model itself, `*` is every item of a list, -1 is its last item, and `**.name`
    is every module of that name.

    Args:
        inputs: A rule for each argument that carries tokens, by its name or position.
        outputs: A rule for a module's whole output, or one for each of its items.
        attention: A rule for every module that has a processor.
        check: Raises if the model cannot be divided as it is. It runs before the first divided forward, and again
            only when the model's modules have changed.
        prepare: Runs before all rules, and may change the arguments.
        reads: Further arguments that the plan's functions rely on, so that a renaming is noticed.
        layers: For each class of layer that mixes tokens, a function that gives methods in place of its own.
        blocks: The main lists of blocks, in the order that they run.
        tokenless: Linear layers in the blocks that get the same input on every rank, such as those that modulate by
            the timestep. Lanes compute them once.
        modulates_ahead: Whether each of those gets the first one's input, or its first rows, and the forward takes the
            scheduler's `timestep`, or a thousandth of it. Where memory is short, their outputs are then computed for
            all steps at once, and their weights stay on the host.
        lanes: A function from the model and a forward's arguments to its batch size and about how many tokens a sample
            has. It vouches that the forward changes neither the model nor its arguments, so that two can be under way.
        guidance: How the pipelines run their two branches.
        pipelines: The packages, modules or classes whose denoising loops are known to keep to `guidance`.
        keeps_keys: Whether the model keeps a branch's keys from its first step, so that the branch must stay with the
            ranks that have them.
        refused_processors: A remedy for each name of a processor class that cannot be divided.
        gathers_for_layers: False if joining the ranks' shards at a layer would not give what one rank has there, as
            when `prepare` reorders tokens. A forward with a user's hook or layer then runs whole.

    Example:
        >>> plan = Plan(
        ...     inputs={"blocks.*": {"hidden_states": Split("video")}},
        ...     outputs={"rope": Split("video"), "proj_out": Gather("video")},
        ...     attention={"blocks.*.attn1": Attend("video"), "blocks.*.attn2": LOCAL},
        ... )
    """

    inputs: Mapping[str, Mapping[Any, Rule]]
    outputs: Mapping[str, OutputRule]
    attention: Mapping[str, AttentionRule]
    check: Callable[[ModelMixin], None] | None = None
    prepare: Callable[[ModelMixin, Arguments, Layout], None] | None = None
    reads: tuple[str, ...] = ()
    layers: Mapping[type, LayerRule] = field(default_factory=dict)
    blocks: Mapping[str, Blocks] = field(default_factory=dict)
    tokenless: tuple[str, ...] = ()
    modulates_ahead: bool = field(default=False, kw_only=True)
    lanes: Callable[[ModelMixin, Arguments], tuple[int, int]] | None = None
    guidance: TwoCalls | Batched | None = None
    pipelines: tuple[str, ...] = ()
    keeps_keys: bool = False
    refused_processors: Mapping[str, str] = field(default_factory=dict)
    gathers_for_layers: bool = True
