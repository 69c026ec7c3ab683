"""The plan language under a released import path. New code imports these names from `wrapper`."""

from ..plans.language import LOCAL, Attend, Batched, Blocks, Gather, Plan, Residuals, Split, TwoCalls

__all__ = ["LOCAL", "Attend", "Batched", "Blocks", "Gather", "Plan", "Residuals", "Split", "TwoCalls"]
