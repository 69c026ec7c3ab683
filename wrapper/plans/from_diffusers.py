"""A plan from a model's own `_cp_plan`, for models with one token sequence and cross-attention to their text.

`_cp_plan` does not say what each attention attends to, so only this shape can be known to be exact.
"""

import re
from collections import Counter, defaultdict
from functools import partial
from typing import Any

from diffusers import ModelMixin
from diffusers.models._modeling_parallel import ContextParallelInput, ContextParallelOutput
from torch import Tensor, nn

from ..attention.call import AttentionCall
from ..distributed.layout import Layout
from ..errors import UnsupportedError
from .language import LOCAL, Blocks, Gather, OutputRule, Plan, Rule, Split, split_if_per_token
from .paths import find, positional_names

_REMEDY = "Write a plan for it and pass that to wrapper.parallelize(pipe, plan=...)."


class DerivedPlan(Plan):
    """One that nobody has written for its model."""


def plan_from_diffusers(model: ModelMixin) -> Plan:
    inputs: dict[str, dict[str | int, Rule]] = defaultdict(dict)
    outputs: dict[str, OutputRule] = {}
    for path, entry in model._cp_plan.items():
        if path.count(".") > 1:
            raise _refusal(model, f"it splits inside a block, at {path!r}")
        if isinstance(entry, ContextParallelOutput):
            outputs[path] = Gather("tokens", dim=entry.gather_dim)
        elif isinstance(entry, list | tuple):
            outputs[path] = tuple(Gather("tokens", dim=item.gather_dim) for item in entry)
        elif all(isinstance(key, int) for key in entry):
            outputs[path] = tuple(partial(_split, entry[index]) for index in range(len(entry)))
        else:
            # The text stays whole, so that cross-attention sends nothing.
            inputs[path] = {name: partial(_split, item) for name, item in entry.items() if "encoder_" not in name}
    if "timestep" in positional_names(model):
        inputs[""].setdefault("timestep", split_if_per_token("tokens"))
    if "hidden_states" in inputs[""]:
        for name in positional_names(model):
            if name.endswith("_hidden_states") and "encoder_" not in name:
                raise _refusal(model, f"`{name}` is a second token sequence")
        divided: tuple[str, ...] = ("",)
    else:
        divided = tuple(path.partition(".")[0] + "." for path in inputs if "hidden_states" in inputs[path])
    attention = {path: _attend if path.startswith(divided) else LOCAL for path in _attention_paths(model)}
    lists = [path.partition(".")[0] + ".*" for path, rule in attention.items() if rule is _attend and ".*." in path]
    blocks = dict.fromkeys(lists, Blocks(("tokens",))) if len(set(lists)) == 1 else {}
    return DerivedPlan(inputs=dict(inputs), outputs=outputs, attention=attention, blocks=blocks)


def _attention_paths(model: nn.Module) -> list[str]:
    """One path for all blocks of a list where they are alike: a compiled block is specialised to its entry's name."""
    paths = {path for path, module in model.named_modules() if hasattr(module, "processor")}
    patterns = {path: re.sub(r"(?<=\.)\d+(?=\.)", "*", path, count=1) for path in paths}
    counts = Counter(patterns.values())
    blocks = {pattern: len(find(model, "".join(pattern.partition("*")[:2]))) for pattern in counts}
    return sorted({pattern if counts[pattern] == blocks[pattern] else path for path, pattern in patterns.items()})


def _split(entry: ContextParallelInput, value: Any, layout: Layout) -> Any:
    # As in diffusers, a tensor with another number of axes is not per token.
    is_per_token = not isinstance(value, Tensor) or entry.expected_dims in (None, value.ndim)
    return Split("tokens", dim=entry.split_dim)(value, layout) if is_per_token else value


def _attend(call: AttentionCall) -> Tensor:
    if not call.has_context:
        return call.across("tokens")
    if call.query.shape[1] != call.layout.held("tokens"):
        raise UnsupportedError(
            f"{type(call.processor).__name__} attends over text and tokens together, in an order that diffusers' "
            f"`_cp_plan` does not state, so this model cannot be divided exactly by it. {_REMEDY}"
        )
    return call.locally()


def _refusal(model: nn.Module, reason: str) -> UnsupportedError:
    return UnsupportedError(f"The `_cp_plan` of {type(model).__name__} cannot be followed exactly: {reason}. {_REMEDY}")
