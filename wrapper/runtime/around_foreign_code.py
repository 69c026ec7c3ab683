"""How one forward goes around a model's foreign code: divided but for those layers, or whole."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..compat import tree_leaves
from ..plans.foreign_code import ForeignCode
from ..plans.language import Arguments
from ..reports import note_fallback
from .binding import Binding
from .whole_layers import Recording, UnknownAxisError, WholeCalls

_MOST_SHAPES = 64  # of forward that a model remembers


@dataclass
class Recorded:
    """What is known of the forwards of one shape."""

    calls: WholeCalls
    why_whole: str = ""
    is_rehearsed: bool = False


def key_of(foreign: ForeignCode, arguments: Arguments, ranks: int) -> Hashable:
    leaves = tree_leaves(arguments)
    return foreign, ranks, tuple(getattr(leaf, "shape", leaf) for leaf in leaves if isinstance(leaf, Tensor | str))


def why_always_whole(foreign: ForeignCode, binding: Binding, arguments: Arguments) -> str:
    """What can be said before any forward. Empty if the foreign layers may be taken one by one."""
    if "" in foreign.replaced:
        return "its own forward has been replaced, or every module has a hook"
    if torch.is_grad_enabled():
        return "gradients are on"
    if not binding.plan.gathers_for_layers or binding.plan.layers:
        return "its layers' shards cannot be joined"
    if any(inner.startswith(f"{path}.") for path in foreign.replaced for inner in binding.paths_with_rules):
        return "its plan splits or gathers within that code"
    return "it keeps keys and values from an earlier forward" if holds_state(arguments) else ""


def holds_state(value: Any) -> bool:
    """Whether it has an object, such as a cache of keys, that a whole and a divided forward could not share."""
    return not all(leaf is None or isinstance(leaf, Tensor | str | int | float) for leaf in tree_leaves(value))


def keep(recorded: dict[Hashable, Recorded], key: Hashable, recording: Recording, output: Any) -> None:
    if len(recorded) >= _MOST_SHAPES:
        recorded.clear()
    reason = f"a hook on {recording.reshaping_hook} changes a shape" if recording.reshaping_hook else ""
    recorded[key] = Recorded(recording.calls, "it keeps keys and values for later" if holds_state(output) else reason)


def rehearse(recorded: Recorded, run: Callable[[WholeCalls], object]) -> None:
    """Once for each shape, so that a forward never has to start again after foreign code has run."""
    if not (recorded.is_rehearsed or recorded.why_whole):
        try:
            run(recorded.calls)
        except UnknownAxisError as error:
            recorded.why_whole = str(error)
        recorded.is_rehearsed = True


def say_whole(model: nn.Module, foreign: ForeignCode, reason: str) -> None:
    note_fallback(
        f"Each rank computes all of {type(model).__name__}, so that your code at {foreign} gets whole tensors: "
        f"{reason}. If that code treats each token alone, declare it with wrapper.tokenwise."
    )
