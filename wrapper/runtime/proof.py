"""Checking by numbers a plan that was not written for the model's own class."""

from typing import Any

import torch
from torch import Tensor, nn

from ..compat import tree_leaves
from ..distributed.mesh import Mesh
from ..errors import PlanError
from ..plans.from_diffusers import DerivedPlan
from ..plans.language import Plan
from ..plans.registry import is_inherited

# Relative L2 of one forward's output. Sums in another order leave a few hundredths in a deep model in bf16.
_TOLERANCE, _COARSE_TOLERANCE = 1e-3, 0.1


def needs_proof(model: nn.Module, plan: Plan) -> bool:
    return isinstance(plan, DerivedPlan) or is_inherited(plan, model)


def check_against_whole(model: nn.Module, divided: Any, whole: Any, mesh: Mesh) -> None:
    """Raise on every rank if the outputs differ on any."""
    ours, theirs = (_floats(output) for output in (divided, whole))
    is_coarse = any(type(weight) is not nn.Parameter or weight.itemsize < 4 for weight in model.parameters())
    is_coarse |= any(torch.is_autocast_enabled(kind) for kind in ("cpu", "cuda"))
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
