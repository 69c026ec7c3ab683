"""ChronoEdit, which has Wan's blocks."""

from dataclasses import replace

from diffusers import ChronoEditTransformer3DModel

from ..plans.registry import offer_plan
from ..wan import wan_xfuser

PLAN = replace(wan_xfuser.PLAN, pipelines=("diffusers.pipelines.chronoedit",))
offer_plan(ChronoEditTransformer3DModel, PLAN)
