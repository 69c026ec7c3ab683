"""ConsisID, which has CogVideoX's blocks. Its face attention takes each token alone, over whole keys."""

from dataclasses import replace

from diffusers import ConsisIDTransformer3DModel

from ..cogvideox import cogvideox_xfuser
from ..distributed.layout import Layout
from ..plans.language import Arguments
from ..plans.registry import offer_plan


def _keep_text_whole(model: ConsisIDTransformer3DModel, arguments: Arguments, layout: Layout) -> None:
    """After the blocks it is sliced off by its whole length."""
    layout.define("text", arguments["encoder_hidden_states"].shape[1], whole=True)


PLAN = replace(cogvideox_xfuser.PLAN, prepare=_keep_text_whole, guidance=None, pipelines=())
offer_plan(ConsisIDTransformer3DModel, PLAN)
