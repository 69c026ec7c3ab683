"""JoyImage Edit Plus, whose rope has a batch axis."""

from dataclasses import replace

from diffusers import JoyImageEditPlusTransformer3DModel

from ..plans.language import Rule, Split
from ..plans.registry import offer_plan
from . import joyimage

_INPUTS: dict[str, Rule] = {**joyimage.PLAN.inputs["double_blocks.*"], "image_rotary_emb": Split("image")}

PLAN = replace(joyimage.PLAN, inputs={"double_blocks.*": _INPUTS})
offer_plan(JoyImageEditPlusTransformer3DModel, PLAN)
