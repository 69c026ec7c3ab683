"""The parallel attention processor: the model's own processor, with its attention calls answered by a plan's rule."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from wrapper.attention.call import AttentionCall
from wrapper.attention.parallel import ParallelAttention
from wrapper.attention.redirect import receiver
from wrapper.distributed.layout import Layout
from wrapper.distributed.segments import join

AttentionRule = Callable[[AttentionCall], Tensor]


class Attend:
    """The usual rule: each call is self-attention over these segments, in the order that the processor joins them.

    `early_values` lists processor classes whose values are exactly `add_v_proj(encoder_hidden_states)`, if that is
    given, followed by `to_v(hidden_states)`. For those, the values are projected first, and travel while the
    processor computes queries and keys.
    """

    def __init__(self, *segments: str, early_values: tuple[type, ...] = ()) -> None:
        self.segments = segments
        self.early_values = early_values

    def __call__(self, call: AttentionCall) -> Tensor:
        return call.across(*self.segments)


class ParallelProcessor:
    """Stands in for `stock` during one forward. Make one with `parallel_processor`."""

    takes_context_first: bool  # whether `encoder_hidden_states` comes right after `hidden_states`

    def __init__(self, stock: Any, rule: AttentionRule, entry: str, layout: Layout) -> None:
        self.stock, self.rule, self.entry, self.layout = stock, rule, entry, layout

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stock, name)

    def run(self, attn: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        context = args[0] if args and self.takes_context_first else kwargs.get("encoder_hidden_states")
        self.layout.entry = self.entry
        started = None
        if self._can_send_values_early(attn):
            attn = _WithValues(attn, attn.to_v(hidden_states), None if context is None else attn.add_v_proj(context))
            started = self._send_values(attn)
        calls: list[None] = []

        def answer(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **options: Any) -> Tensor:
            if isinstance(mask, Tensor):
                mask = mask[(None,) * (4 - mask.ndim)]
            source = (len(calls), self.stock, context is not None, self.layout)
            calls.append(None)
            receiver.answer = None  # The kernels that we call ourselves must not come back here.
            output = self.rule(AttentionCall(query, key, value, mask, *source, **options, started=started))
            receiver.answer = answer
            return output

        receiver.answer = answer
        try:
            output = self.stock(attn, hidden_states, *args, **kwargs)
        finally:
            receiver.answer = None
        if not calls:
            raise unusable_processor(self.stock)
        return output

    def _can_send_values_early(self, attn: Any) -> bool:
        return (
            not torch.compiler.is_compiling()
            and not torch.is_grad_enabled()
            and isinstance(self.rule, Attend)
            and type(self.stock) in self.rule.early_values  # Not a subclass, which may change the values.
            and not attn.fused_projections
            and not self.layout.tokens(self.rule.segments).whole
        )

    def _send_values(self, attn: "_WithValues") -> ParallelAttention | None:
        assert isinstance(self.rule, Attend)
        value = join([part for part in (attn.context_values, attn.values) if part is not None], 1)
        if value.shape[1] != self.layout.held(*self.rule.segments):
            return None  # The attention call will say what is wrong.
        tokens = self.layout.tokens(self.rule.segments)
        value = value.unflatten(2, (attn.heads, -1))
        attention = ParallelAttention(value, tokens, tokens, self.layout.grid, self.layout.fp8)
        attention.send_values()
        return attention


def parallel_processor(stock: Any, rule: AttentionRule, entry: str, layout: Layout) -> ParallelProcessor:
    return _class_like(type(stock))(stock, rule, entry, layout)  # type: ignore[arg-type]


@functools.cache
def _class_like(stock_class: Any) -> type[ParallelProcessor]:
    """A subclass with the stock signature: attention modules drop the arguments that their processor does not name."""

    @functools.wraps(stock_class.__call__)
    def __call__(self: ParallelProcessor, *args: Any, **kwargs: Any) -> Any:
        return self.run(*args, **kwargs)

    takes_context_first = list(inspect.signature(__call__).parameters)[3:4] == ["encoder_hidden_states"]
    members = {"__call__": __call__, "takes_context_first": takes_context_first}
    return type(f"Parallel{stock_class.__name__}", (ParallelProcessor,), members)


@dataclass
class _WithValues:
    """An attention module whose value projections have already run."""

    attn: Any
    values: Tensor
    context_values: Tensor | None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.attn, name)

    def to_v(self, _: Tensor) -> Tensor:
        return self.values

    def add_v_proj(self, _: Tensor) -> Tensor | None:
        return self.context_values


def unusable_processor(processor: Any) -> ValueError:
    return ValueError(
        f"The attention processor {type(processor).__name__} calls neither diffusers' dispatch_attention_fn nor "
        "torch's scaled_dot_product_attention, so it would attend only within one rank's tokens. "
        "Use the model's stock processor, or make yours call one of the two."
    )
