"""Mochi. Its processor drops the padded text and attends once for each sample, so the text stays whole."""

from diffusers import MochiTransformer3DModel
from torch import Tensor

from ..attention.call import AttentionCall
from ..plans.language import Batched, Blocks, Gather, Plan, Split
from ..plans.registry import offer_plan
from ..wrapping.division import divide
from ..wrapping.pipeline import Pipeline

__all__ = ["parallelize_transformer"]


def _attend(call: AttentionCall) -> Tensor:
    call.layout.define("text", call.key.shape[1] - call.layout.held("video"), whole=True)
    return call.across("video", "text")


PLAN = Plan(
    inputs={"transformer_blocks.*": {"hidden_states": Split("video")}},
    outputs={"rope": Split("video", dim=0), "proj_out": Gather("video")},
    attention={"transformer_blocks.*.attn1": _attend},
    blocks={"transformer_blocks.*": Blocks(("video",), returns=("hidden_states", "encoder_hidden_states"))},
    guidance=Batched("hidden_states", "encoder_hidden_states", "timestep", "encoder_attention_mask"),
    pipelines=("diffusers.pipelines.mochi",),
)

MODELS = (MochiTransformer3DModel,)
offer_plan(MochiTransformer3DModel, PLAN)


def parallelize_transformer(pipe: Pipeline) -> Pipeline:
    """Make a Mochi pipeline run on all ranks of this replica, in place.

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
