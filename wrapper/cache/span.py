"""What is remembered of consecutive blocks that are computed or skipped together."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from math import factorial

from torch import Tensor

from .settings import Policy

Tensors = dict[Hashable, Tensor]


@dataclass
class Span:
    """Steps are counted as a History's age."""

    probe: Tensors = field(default_factory=dict)  # what the test compares, from the last computed step
    derivatives: list[Tensors] = field(default_factory=list)  # of what the blocks add to each stream, from order 0
    computed_at: int = 0
    skipped: int = 0

    def may_skip(self, step: int, policy: Policy) -> bool:
        return (
            bool(self.derivatives)
            and step >= policy.warmup_steps
            and (policy.most_in_all is None or self.skipped < policy.most_in_all)
            and (policy.most_in_a_row is None or step - self.computed_at <= policy.most_in_a_row)
        )

    def learn(self, step: int, probe: Tensors, added: Tensors, order: int) -> None:
        derivatives, gap = [added], step - self.computed_at
        # The first step starts from pure noise, and its difference from the second says little about the later ones.
        if step > 1:
            for old in self.derivatives[:order]:
                derivatives.append({stream: (new - old[stream]) / gap for stream, new in derivatives[-1].items()})
        self.probe, self.derivatives, self.computed_at = probe, derivatives, step

    def has(self, stream: Hashable) -> bool:
        return stream in self.derivatives[0]

    def predict(self, step: int, stream: Hashable) -> Tensor:
        total = self.derivatives[0][stream]
        for order, derivative in enumerate(self.derivatives[1:], 1):
            total = total.add(derivative[stream], alpha=(step - self.computed_at) ** order / factorial(order))
        return total
