"""What the runtime asks of weights that are not all on the card."""

from contextlib import AbstractContextManager
from typing import Protocol

from torch import nn

from ..distributed.agreement import Evidence
from ..plans.language import Arguments


class Weights(Protocol):
    """They are fetched block by block."""

    is_sharded: bool  # whether all ranks must fetch the same blocks, in the same order

    def evidence(self) -> Evidence | None:
        """What the ranks compare in place of the weights that they cannot read."""

    def note_agreement(self) -> None:
        """The ranks have compared the last `evidence`, and found it alike."""

    def fetching(self, model: nn.Module, arguments: Arguments) -> AbstractContextManager[None]:
        """While this lasts, each block fetches its weights when it is called. `arguments` are the forward's, whole."""

    def skip_block(self, block: nn.Module) -> None:
        """Take part in fetching the weights of a block that only other ranks run."""

    def make_whole(self) -> None: ...
