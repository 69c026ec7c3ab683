"""The entry points that know every family."""

# Importing a family registers its plans. That has to come before a user's, which may replace them.
import wrapper.flux.flux_xfuser
import wrapper.qwen.qwen_xfuser
import wrapper.wan.wan_xfuser
import wrapper.zimage.zimage_xfuser  # noqa: F401
from wrapper.patching.pipeline import Pipeline, wrap
from wrapper.patching.plan import Plan
from wrapper.patching.registry import register_plan

__all__ = ["parallelize", "register_plan"]


def parallelize(pipe: Pipeline, plan: Plan | None = None) -> Pipeline:
    """Make `pipe` run on all ranks of this replica, in place, by `plan` or by the plan for its transformer's class."""
    return wrap(pipe, plan)
