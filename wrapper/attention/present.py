"""The divided forward that this thread is running. Hooks, processors and stand-ins keep no state of their own."""

import threading
from collections.abc import Callable

from torch import Tensor

from ..distributed.layout import Layout

# Takes query, key, value, mask, scale, backend, the call as it was written, and any option that we cannot divide.
Answer = Callable[[Tensor, Tensor, Tensor, Tensor | None, float | None, str, Callable[[], Tensor], str], Tensor]


class _Present(threading.local):  # Not a ContextVar, which torch.compile cannot read.
    def __init__(self) -> None:
        self.layout: Layout | None = None  # None outside a divided forward, where every hook passes its call on
        self.answer: Answer | None = None  # who answers attention calls, while a processor runs


present = _Present()
