"""CogVideoX. Its patch embedding takes text and video together and adds their positions, so they are split after it."""

from diffusers import CogVideoXTransformer3DModel

from wrapper.patching.division import divide
from wrapper.patching.pipeline import Pipeline
from wrapper.patching.plan import Attend, Batched, Blocks, Gather, Plan, Split
from wrapper.patching.registry import register_plan

__all__ = ["parallelize_transformer"]

PLAN = Plan(
    inputs={
        "": {"image_rotary_emb": Split("video", dim=0)},
        "transformer_blocks.*": {"hidden_states": Split("video"), "encoder_hidden_states": Split("text")},
    },
    outputs={"proj_out": Gather("video")},
    attention={"transformer_blocks.*.attn1": Attend("text", "video")},
    blocks={"transformer_blocks.*": Blocks(("video",), returns=("hidden_states", "encoder_hidden_states"))},
    guidance=Batched("hidden_states", "encoder_hidden_states", "timestep", "timestep_cond", "ofs"),
    pipelines=("diffusers.pipelines.cogvideo",),
)

MODELS = (CogVideoXTransformer3DModel,)
register_plan(CogVideoXTransformer3DModel, PLAN)


def parallelize_transformer(pipe: Pipeline) -> Pipeline:
    """Make a CogVideoX pipeline run on all ranks of this replica, in place."""
    return divide(pipe, MODELS)
