"""The parallel attention processor: the model's own processor, with its attention calls answered by a plan's rule."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..distributed.layout import Layout
from ..errors import UnsupportedError
from .call import AttentionCall
from .early_values import send_values_early
from .overlapped import OverlappedAttention
from .present import present

AttentionRule = Callable[[AttentionCall], Tensor]
Processor = Callable[..., Any]


class Attend:
    """The usual rule for attention: each call is self-attention over divided tokens.

    Args:
        segments: The names of the segments, in the order that the processor joins them.
        early_values: Processor classes whose values are exactly `add_v_proj(encoder_hidden_states)`, if that is
            given, followed by `to_v(hidden_states)`. Under the overlapped schedule their values are projected first,
            and travel while the processor computes queries and keys.
        may_skip: Processor classes that sometimes leave attention out, and then treat each token alone. Any other
            that makes no attention call is refused.

    Example:
        >>> attention = {"transformer_blocks.*.attn": Attend("text", "image")}
    """

    def __init__(self, *segments: str, early_values: tuple[type, ...] = (), may_skip: tuple[type, ...] = ()) -> None:
        self.segments = segments
        self.early_values = early_values
        self.may_skip = may_skip

    def __call__(self, call: AttentionCall) -> Tensor:
        return call.across(*self.segments)


class ParallelProcessor:
    """Stands in for `stock` while a forward runs. Its class comes from `parallel_class_for`."""

    takes_context_first: bool  # whether `encoder_hidden_states` comes right after `hidden_states`

    def __init__(self, stock: Processor, rule: AttentionRule, entry: str) -> None:
        self.stock, self.rule, self.entry = stock, rule, entry

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stock, name)

    def run(self, attn: nn.Module, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        if (layout := present.layout) is None:
            return self.stock(attn, hidden_states, *args, **kwargs)
        context = args[0] if args and self.takes_context_first else kwargs.get("encoder_hidden_states")
        layout.entry = self.entry
        started = None
        if not torch.compiler.is_dynamo_compiling() and (segments := self._segments_with_early_values()):
            attn, started = send_values_early(attn, hidden_states, context, segments, layout)

        calls = _Calls(self, layout, context is not None, started)
        present.answer = calls.answer
        try:
            output = self.stock(attn, hidden_states, *args, **kwargs)
        finally:
            present.answer = None
        if calls.count == 0 and not (isinstance(self.rule, Attend) and type(self.stock) in self.rule.may_skip):
            raise unusable_processor(self.stock)
        return output

    def _segments_with_early_values(self) -> tuple[str, ...]:
        # Not for a subclass of the processor, which may change the values.
        if isinstance(self.rule, Attend) and type(self.stock) in self.rule.early_values:
            return self.rule.segments
        return ()


class _Calls:
    """Hands the attention calls of one run of a processor to its rule."""

    def __init__(
        self, processor: ParallelProcessor, layout: Layout, has_context: bool, started: OverlappedAttention | None
    ) -> None:
        self.processor, self.layout, self.has_context, self.started = processor, layout, has_context, started
        self.count = 0

    def answer(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor | None,
        scale: float | None,
        backend: str,
        locally: Callable[[], Tensor],
        unsupported: str,
    ) -> Tensor:
        if isinstance(mask, Tensor) and mask.ndim < 4:
            mask = mask[(None,) * (4 - mask.ndim)]
        processor = self.processor
        origin = (self.count, processor.stock, self.has_context, self.layout, self.started)
        self.count += 1
        self.started = None
        present.answer = None  # The kernels that we call ourselves must not come back here.
        output = processor.rule(AttentionCall(query, key, value, mask, scale, backend, locally, unsupported, *origin))
        present.answer = self.answer
        return output


@functools.cache
def parallel_class_for(stock_class: type) -> type[ParallelProcessor]:
    """A subclass with the stock signature: attention modules drop the arguments that their processor does not name."""

    @functools.wraps(stock_class.__call__)
    def __call__(self: ParallelProcessor, *args: Any, **kwargs: Any) -> Any:
        return self.run(*args, **kwargs)

    takes_context_first = list(inspect.signature(__call__).parameters)[3:4] == ["encoder_hidden_states"]
    members = {"__call__": __call__, "takes_context_first": takes_context_first}
    return type(f"Parallel{stock_class.__name__}", (ParallelProcessor,), members)


def unusable_processor(processor: Processor) -> UnsupportedError:
    return UnsupportedError(
        f"The attention processor {type(processor).__name__} calls neither diffusers' dispatch_attention_fn nor "
        "torch's scaled_dot_product_attention, so it would attend only within one rank's tokens. "
        "Use the model's stock processor, or make yours call one of the two."
    )
