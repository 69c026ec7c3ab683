"""JoyImage Edit Plus, whose rope has a batch axis."""

from dataclasses import replace

from diffusers import JoyImageEditPlusTransformer3DModel

from wrapper.models import joyimage
from wrapper.plans.language import Rule, Split
from wrapper.plans.registry import offer_plan

_INPUTS: dict[str, Rule] = {**joyimage.PLAN.inputs["double_blocks.*"], "image_rotary_emb": Split("image")}

PLAN = replace(joyimage.PLAN, inputs={"double_blocks.*": _INPUTS})
offer_plan(JoyImageEditPlusTransformer3DModel, PLAN)
