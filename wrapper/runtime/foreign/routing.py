"""How one forward goes around a model's foreign code: divided but for those layers, or whole."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ...compat import tree_leaves
from ...plans.foreign_code import ForeignCode
from ...reports import note_fallback
from ..forward import Forward
from ..planned_forward import planned_forward_of
from .whole_layers import Gathering, Recording, Rehearsal, UnknownAxisError, WholeCalls

_MOST_SHAPES = 64  # of forward that a model remembers


@dataclass
class _Recorded:
    """What is known of the forwards of one shape."""

    calls: WholeCalls
    why_whole: str = ""
    is_rehearsed: bool = False


def route(forward: Forward, foreign: ForeignCode, has_cache: bool, note: Callable[[str, Any], None]) -> None:
    """Have `forward` gather at the foreign layers, or else run whole."""
    model, ranks, leaves = forward.model, forward.layout.grid.ranks.size, tree_leaves(forward.arguments)
    shapes = tuple(getattr(leaf, "shape", leaf) for leaf in leaves if isinstance(leaf, Tensor | str))
    key = foreign, forward.layout.grid.shares.weights, shapes
    reason, recorded = _why_always_whole(forward, foreign), planned_forward_of(model).recorded.get(key)
    # A cache cannot take over a whole step's values in a divided one.
    began_whole = has_cache and forward.history and forward.history.values.setdefault(Recording, recorded is None)
    if not reason and recorded is None:
        forward.sites = Recording(model, foreign, key)
    elif not (reason or began_whole) and recorded is not None and ranks > 1:
        _rehearse(forward, foreign, recorded)
        if not (reason := recorded.why_whole):
            forward.sites = Gathering(model, foreign, recorded.calls, forward.layout, note)
            return
    if reason:
        note_fallback(
            f"Each rank computes all of {type(model).__name__}, so that your code at {foreign} gets whole tensors: "
            f"{reason}. If that code treats each token alone, declare it with wrapper.tokenwise."
        )
    forward.run_whole()


def remember(model: nn.Module, recording: Recording, output: Any) -> None:
    recorded = planned_forward_of(model).recorded
    if len(recorded) >= _MOST_SHAPES:
        recorded.clear()
    reason = f"a hook on {recording.reshaping_hook} changes a shape" if recording.reshaping_hook else ""
    reason = "it keeps keys and values for later" if holds_state(output) else reason
    recorded[recording.key] = _Recorded(recording.calls, reason)


def holds_state(value: Any) -> bool:
    """Whether it has an object, such as a cache of keys, that a whole and a divided forward could not share."""
    return not all(leaf is None or isinstance(leaf, Tensor | str | int | float) for leaf in tree_leaves(value))


def _why_always_whole(forward: Forward, foreign: ForeignCode) -> str:
    """What can be said before any forward. Empty if the foreign layers may be taken one by one."""
    binding = forward.binding
    assert binding is not None
    if "" in foreign.replaced:
        return "its own forward has been replaced, or every module has a hook"
    if torch.is_grad_enabled():
        return "gradients are on"
    if not binding.plan.gathers_for_layers or binding.plan.layers:
        return "its layers' shards cannot be joined"
    if any(inner.startswith(f"{path}.") for path in foreign.replaced for inner in binding.paths_with_rules):
        return "its plan splits or gathers within that code"
    return "it keeps keys and values from an earlier forward" if holds_state(forward.arguments) else ""


def _rehearse(forward: Forward, foreign: ForeignCode, recorded: _Recorded) -> None:
    """Once for each shape, so that a forward never has to start again after foreign code has run."""
    if recorded.is_rehearsed or recorded.why_whole:
        return
    spare = forward.spare()
    spare.sites = Rehearsal(forward.model, foreign, recorded.calls, spare.layout, lambda *_: None)
    try:
        spare.run_aside()
    except UnknownAxisError as error:
        recorded.why_whole = str(error)
    recorded.is_rehearsed = True
