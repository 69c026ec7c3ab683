"""The entry point for Qwen-Image and Qwen-Image 2.1."""

from wrapper.patching.division import divide
from wrapper.patching.pipeline import Pipeline
from wrapper.patching.registry import import_models

__all__ = ["parallelize_transformer"]

MODELS = import_models("wrapper.qwen.qwen_image", "wrapper.qwen.qwen_image21")


def parallelize_transformer(pipe: Pipeline) -> Pipeline:
    """Make a Qwen-Image pipeline run on all ranks of this replica, in place."""
    return divide(pipe, MODELS)
