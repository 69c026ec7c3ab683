"""Catching attention that a plan calls local, but that runs over a block's own divided tokens."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..attention.present import present
from ..errors import PlanError
from .language import LOCAL, Plan, Split
from .paths import find


class DoubtfulAttention(NamedTuple):
    module: nn.Module
    path: str
    segments: tuple[str, ...]  # of its block's first argument


def doubtful_local_attention(model: nn.Module, plan: Plan) -> Iterator[DoubtfulAttention]:
    """Local attention within a block whose tokens are divided, unless it says itself that it is cross-attention."""
    divided = {path: blocks.segments for path, blocks in plan.blocks.items()}
    for path, rules in plan.inputs.items():
        if path and isinstance(first := next(iter(rules.values()), None), Split):
            divided[path] = first.segments
    within = {
        module: names for path, names in divided.items() for block in find(model, path) for module in block.modules()
    }
    for path in (path for path, rule in plan.attention.items() if rule is LOCAL):
        for module in find(model, path):
            if module in within and not getattr(module, "is_cross_attention", False):
                yield DoubtfulAttention(module, path, within[module])


def refuse_divided_keys(attention: DoubtfulAttention, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if (layout := present.layout) is None:
        return call(*args, **kwargs)
    tokens = args[0] if args else kwargs.get("hidden_states")
    context = args[1] if len(args) > 1 else kwargs.get("encoder_hidden_states")
    has_own_keys = context is None or getattr(attention.module, "add_q_proj", None) is not None
    if has_own_keys and isinstance(tokens, Tensor) and all(name in layout.segments for name in attention.segments):
        whole, held = layout.shard(attention.segments)
        if not whole.whole and tokens.shape[1] == held:
            raise PlanError(
                f"The plan's attention[{attention.path!r}] is LOCAL, but its keys are this rank's part of "
                f"{' + '.join(attention.segments)}, so it would see no other rank's. Use Attend for it."
            )
    return call(*args, **kwargs)
