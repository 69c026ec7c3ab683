"""Where a call's models have foreign code on any rank, and whether that code does the same on all of them."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..compat import hooks_registered, tree_leaves
from ..distributed.agreement import check_agreement, projection_of
from ..distributed.mesh import Mesh
from ..errors import UnsupportedError
from ..plans.foreign_code import ForeignCode
from ..plans.language import Plan
from .planned_forward import planned_forward_of

_REMEDY = "A hook may look on one rank, but it must make the same changes on every rank of a replica."


class ForeignSites:
    """A hook may be on one rank only, and all ranks have to gather for it."""

    def __init__(self, mesh: Mesh, plans: Mapping[nn.Module, Plan | None]) -> None:
        self._mesh = mesh
        self._divided = {
            model: plan for model, plan in plans.items() if plan is not None and mesh.cpu_group is not None
        }
        self.agreed = dict.fromkeys(self._divided, ForeignCode())
        self.late: set[nn.Module] = set()  # the models that have gained some since the call began
        self._scanned: dict[nn.Module, object] = {}  # what each model was like when it was last searched
        self._hooks_then = hooks_registered()
        self._projections: dict[str, Tensor] = {}
        self._is_half_precision = False

    def __bool__(self) -> bool:
        return any(self.agreed.values())

    @property
    def has_new_hooks(self) -> bool:
        """On this rank, and on any module."""
        return hooks_registered() != self._hooks_then

    def agree(self) -> None:
        """All ranks search their models, and each takes over what any has found."""
        self._hooks_then = hooks_registered()
        own = [(self._search(model), len(planned_forward_of(model).recorded)) for model in self._divided]
        each_ranks = check_agreement({"the divided models": len(own)}, self._mesh, "", own)
        for model, found in zip(self._divided, zip(*each_ranks, strict=True), strict=True):
            self.agreed[model] = self.agreed[model].joined(*(code for code, _ in found))
            if len({recorded for _, recorded in found}) > 1:  # A fault has ended a forward on some ranks only.
                planned_forward_of(model).recorded.clear()

    def agree_again(self) -> None:
        before = dict(self.agreed)
        self.agree()
        self.late |= {model for model in before if self.agreed[model] != before[model]}

    def of(self, model: nn.Module) -> ForeignCode:
        """For a forward that is about to run."""
        if model not in self.agreed:
            return ForeignCode()
        agreed = self.agreed[model]
        if self._scanned.get(model) != self._state_of(model) and agreed.joined(own := self._search(model)) != agreed:
            raise UnsupportedError(
                f"{type(model).__name__} has got a hook or a layer of yours ({own}) in the middle of a step, where the "
                "ranks cannot agree to gather for it. Add it before the call or in a step callback, or declare it with "
                "wrapper.tokenwise."
            )
        return agreed

    def note(self, name: str, value: Any) -> None:
        """Add whole tensors that foreign code has left to those that are compared, without waiting for the card."""
        for tensor in tree_leaves(value):
            if isinstance(tensor, Tensor) and tensor.is_floating_point():
                self._projections[name] = projection_of(tensor.detach()) + self._projections.get(name, 0)
                self._is_half_precision |= tensor.itemsize < 4

    def compare(self) -> None:
        """All ranks come here as their call ends."""
        if self:
            dtype = torch.bfloat16 if self._is_half_precision else torch.float32  # It sets the tolerance.
            values = {f"what your code makes of {name}": item.to(dtype) for name, item in self._projections.items()}
            check_agreement(
                {"the models with your code": [str(code) for code in self.agreed.values()], **values},
                self._mesh,
                _REMEDY,
            )

    def _search(self, model: nn.Module) -> ForeignCode:
        self._scanned[model] = self._state_of(model)
        return planned_forward_of(model).foreign_code(self._divided[model])

    def _state_of(self, model: nn.Module) -> object:
        return hooks_registered(), planned_forward_of(model).bindings_made
