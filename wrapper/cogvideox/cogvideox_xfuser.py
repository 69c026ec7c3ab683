"""CogVideoX. Its patch embedding takes text and video together and adds their positions, so they are split after it."""

from diffusers import CogVideoXTransformer3DModel

from ..plans.language import Attend, Batched, Blocks, Gather, Plan, Split
from ..plans.registry import offer_plan
from ..wrapping.division import divide
from ..wrapping.pipeline import Pipeline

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
offer_plan(CogVideoXTransformer3DModel, PLAN)


def parallelize_transformer(pipe: Pipeline) -> Pipeline:
    """Make a CogVideoX pipeline run on all ranks of this replica, in place.

    Args:
        pipe: The pipeline. From now on, every rank of the replica must make the same calls of it.

    Returns:
        `pipe`.

    Raises:
        UsageError: It is of another family.
        StateError: `wrapper.initialize` has not been called.
        UnsupportedError: One of its processors or hooks cannot be divided exactly.

    Example:
        >>> parallelize_transformer(pipe)
    """
    return divide(pipe, MODELS)
