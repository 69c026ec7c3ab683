"""The entry points that know every family."""

from wrapper.patching.components import required_denoisers
from wrapper.patching.division import divide
from wrapper.patching.pipeline import Pipeline
from wrapper.patching.plan import Plan
from wrapper.patching.registry import import_models, register_plan

__all__ = ["parallelize", "register_plan"]

# Importing a family registers its plans. That has to come before a user's, which may replace them.
for _family in ("flux", "qwen", "wan", "zimage", "cogvideox", "mochi", "sdxl"):
    import_models(f"wrapper.{_family}.{_family}_xfuser")


def parallelize(pipe: Pipeline, plan: Plan | None = None) -> Pipeline:
    """Make `pipe` run on all ranks of this replica, in place, by `plan` or by the plan for its denoiser's class."""
    if plan is not None and not isinstance(plan, Plan):
        raise TypeError(f"`plan` must be a wrapper.Plan, not a {type(plan).__name__}.")
    return divide(pipe, plans=dict.fromkeys(required_denoisers(pipe), plan) if plan else None)
