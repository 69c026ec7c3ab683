"""One call of an attention function by a processor, and the two ways to answer it."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ..compat import function_modes
from ..distributed.collectives import needs_gradient
from ..distributed.layout import Layout
from ..distributed.segments import Tokens
from ..errors import UnsupportedError
from ..reports import note_fallback
from . import kernels
from .operator import compiled_attention
from .overlapped import OverlappedAttention
from .packed import attend_packed
from .parallel import parallel_attention
from .schedule import make_schedule


@dataclass
class AttentionCall:
    """What a plan's attention rule receives. It may change the tensors before it answers."""

    query: Tensor  # (batch, this rank's tokens, heads, head_dim), like key and value
    key: Tensor
    value: Tensor
    mask: Tensor | None  # (batch, heads, queries, keys); may be 1 along the first three
    scale: float | None
    backend: str
    locally: Callable[[], Tensor]  # makes the call as the processor wrote it: right when its keys are not divided
    unsupported: str  # an option of the call that only `locally` can honour
    index: int  # how many calls the processor has made before this one
    processor: object
    has_context: bool  # whether the processor was given `encoder_hidden_states`
    layout: Layout
    started: OverlappedAttention | None  # set when the values are already on their way

    def across(self, *keys: str, queries: tuple[str, ...] = ()) -> Tensor:
        """Attend to all ranks' parts of the segments `keys`, from this rank's of `queries` (by default the same)."""
        key_tokens = self._tokens("keys", self.key, keys)
        query_tokens = self._tokens("queries", self.query, queries or keys)
        if self.unsupported:
            raise UnsupportedError(
                f"{type(self.processor).__name__} asks for {self.unsupported}, which cannot be divided. "
                "Use the stock processor."
            )
        query, key, value = as_autocast_would(self.query, self.key, self.value)
        mask, grid, fp8 = self.mask, self.layout.grid, self.layout.fp8
        if query.shape[2] != key.shape[2]:
            query, key, value = _as_groups(query, key, value, mask)
        if function_modes():
            return self._attend_whole(query, key, value, queries or keys, keys)
        if key_tokens.whole:  # Every rank has every key, so there is nothing to send.
            if mask is not None and mask.shape[2] == query_tokens.length:
                mask = query_tokens.take_held(mask, 2, grid.ranks.rank)
            return kernels.attend(query, key, value, mask, self.scale, self.backend)
        if self.started is not None:
            return self.started.attend(query, key, mask, self.scale, self.backend)
        arguments = (query, key, value, mask, self.scale, self.backend, query_tokens.numbers, key_tokens.numbers)
        if not torch.compiler.is_dynamo_compiling():
            return parallel_attention(*arguments, grid, fp8, self.layout.lanes)
        if not needs_gradient(query, key, value):
            return compiled_attention(*arguments)
        # The operator has no backward, so for training the compiler traces the exchange itself.
        schedule = make_schedule(grid, query_tokens, key_tokens, value.shape[2], "packed")
        return attend_packed(schedule, query, key, value, mask, self.scale, self.backend)

    def to_gathered(self, *keys: str) -> Tensor:
        """Attend to the segments `keys`, which every rank gathers. For few keys, that sends less than `across`."""
        if self._tokens("keys", self.key, keys).whole:
            return self.locally()
        query, key, value = as_autocast_would(self.query, self.key, self.value)
        key, value = self.layout.gather(torch.cat([key, value], 2), *keys).chunk(2, 2)
        return kernels.attend(query, key, value, self._whole_mask(keys), self.scale, self.backend)

    def _attend_whole(
        self, query: Tensor, key: Tensor, value: Tensor, queries: tuple[str, ...], keys: tuple[str, ...]
    ) -> Tensor:
        """A torch function mode may do anything to attention, so it must see the call that one rank would make."""
        note_modes()
        layout = self.layout
        whole = layout.gather(query, *queries), layout.gather(key, *keys), layout.gather(value, *keys)
        return layout.split(kernels.attend(*whole, self._whole_mask(keys), self.scale, self.backend), *queries)

    def _whole_mask(self, keys: tuple[str, ...]) -> Tensor | None:
        if self.mask is None or self.mask.shape[3] == self.layout.tokens(keys).length:
            return self.mask
        return self.layout.gather(self.mask.transpose(2, 3), *keys, dim=2).transpose(2, 3)

    def _tokens(self, kind: str, tensor: Tensor, names: tuple[str, ...]) -> Tokens:
        tokens, held = self.layout.shard(names)
        if tensor.shape[1] != held:
            processor = type(self.processor).__name__
            finding = (
                f"At the plan's {self.layout.entry}, {processor} attends with {tensor.shape[1]} {kind} on this rank"
            )
            raise self.layout.mismatch(finding, names)
        return tokens


def _as_groups(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """For grouped-query attention. The queries that share a key travel as one wide head, so each key travels once."""
    query = query.reshape(*query.shape[:2], key.shape[2], -1)  # (batch, tokens, key heads, group x head_dim)
    if mask is not None and mask.shape[1] > 1:  # It would have to be cut by groups too.
        return kernels.ungrouped(query, key, value)
    return query, key, value


def note_modes() -> None:
    if not torch.compiler.is_dynamo_compiling():
        names = ", ".join(type(mode).__name__ for mode in function_modes())
        note_fallback(f"Attention within {names} is computed whole on each rank, so that the mode sees all of it.")


def as_autocast_would(*tensors: Tensor) -> tuple[Tensor, ...]:
    """Under autocast, norms return fp32 and torch's attention casts it down. Do so before it is sent."""
    device = tensors[0].device.type
    if device == "meta" or not torch.is_autocast_enabled(device):  # torch 2.9 cannot compile is_autocast_available.
        return tensors
    return tuple([tensor.to(torch.get_autocast_dtype(device)) for tensor in tensors])
