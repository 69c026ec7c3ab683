"""Guidance by one forward on a doubled batch."""

from typing import Any

import torch
from torch import Tensor, nn

from ...compat import tree_map, tree_map_only
from ...distributed.collectives import all_gather
from ...plans.language import Arguments, Batched, Plan
from .base import Assignment, Guidance


class BatchGuidance(Guidance):
    """Each half of the ranks takes half of any even batch."""

    follows_a_loop = True

    def assign(self, model: nn.Module, plan: Plan, arguments: Arguments) -> Assignment:
        rule, cfg = plan.guidance, self.mesh.cfg
        if not (self.is_split and isinstance(rule, Batched)):
            return self._without_split()
        half, odd = divmod(len(arguments[rule.arguments[0]]), 2)
        if odd:
            return Assignment(self.mesh.replica_grid, local_residuals=True)

        def is_samples(value: object) -> bool:
            return rule.lists and isinstance(value, list)

        def take(value: Any) -> Any:
            is_batch = is_samples(value) or (isinstance(value, Tensor) and value.shape[:1] == (2 * half,))
            return value[cfg.rank * half : (cfg.rank + 1) * half] if is_batch else value

        def gather(samples: Tensor | list[Tensor]) -> Tensor | list[Tensor]:
            if isinstance(samples, list):
                return list(all_gather(torch.stack(samples), [half, half], cfg))
            return all_gather(samples, [half, half], cfg)

        def gather_all(output: Any) -> Any:
            return tree_map_only((Tensor, list), gather, output, is_leaf=is_samples)

        for name in arguments.keys() & rule.arguments:
            arguments[name] = tree_map(take, arguments[name], is_leaf=is_samples)
        combine = gather_all if rule.gathers else None
        return Assignment(self.mesh.branch, local_residuals=True, halves_batch=True, combine=combine)
