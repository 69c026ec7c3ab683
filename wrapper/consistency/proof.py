"""Checking by numbers a plan that was not written for the model's own class."""

from typing import Any

import torch
from torch import Tensor, nn

from ..compat import tree_leaves
from ..devices.current import autocasts
from ..distributed.mesh import Mesh
from ..errors import PlanError
from ..plans.from_diffusers import DerivedPlan
from ..plans.language import Plan
from ..plans.registry import is_inherited
from ..runtime.events import Listener
from ..runtime.forward import Forward
from ..runtime.planned_forward import planned_forward_of

# Relative L2 of one forward's output. Sums in another order leave a few hundredths in a deep model in bf16.
_TOLERANCE, _COARSE_TOLERANCE = 1e-3, 0.1


def awaits_proof(model: nn.Module, plan: Plan) -> bool:
    return plan is not planned_forward_of(model).proven and (isinstance(plan, DerivedPlan) or is_inherited(plan, model))


class PlanProof(Listener):
    """The first divided forward is also run whole."""

    _whole: Any = None

    def before_forward(self, forward: Forward) -> None:
        if forward.binding is not None and forward.is_divided and awaits_proof(forward.model, forward.binding.plan):
            forward.may_approximate, spare = False, forward.spare()
            spare.run_whole()
            self._whole = spare.run_aside()

    def after_forward(self, forward: Forward, output: Any) -> None:
        whole, self._whole = self._whole, None
        if whole is not None and forward.binding is not None:
            _check_against_whole(forward.model, output, whole, forward.mesh)
            planned_forward_of(forward.model).proven = forward.binding.plan


def _check_against_whole(model: nn.Module, divided: Any, whole: Any, mesh: Mesh) -> None:
    """Raise on every rank if the outputs differ on any."""
    ours, theirs = (_floats(output) for output in (divided, whole))
    is_coarse = any(type(weight) is not nn.Parameter or weight.itemsize < 4 for weight in model.parameters())
    is_coarse |= bool(autocasts())
    own = torch.inf
    if [item.shape for item in ours] == [item.shape for item in theirs]:
        first, second = (torch.cat([item.detach().flatten().float() for item in items]) for items in (ours, theirs))
        own = float(((first - second).norm() / second.norm().clamp_min(1e-30)).nan_to_num(torch.inf, torch.inf))
    if (distance := max(mesh.all_gather_object(own))) > (_COARSE_TOLERANCE if is_coarse else _TOLERANCE):
        raise PlanError(
            f"{type(model).__name__} has no plan of its own, and with its base class's or diffusers' `_cp_plan`, its "
            f"divided forward is off by {distance:.0e}. wrapper.check_plan names the module. Write a plan for it, "
            "and give that to wrapper.register_plan."
        )


def _floats(output: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor) and leaf.is_floating_point()]
