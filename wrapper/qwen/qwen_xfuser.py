"""The entry point for Qwen-Image and Qwen-Image 2.1."""

from diffusers import QwenImage21Transformer2DModel, QwenImageTransformer2DModel

from wrapper.patching.pipeline import Pipeline, wrap
from wrapper.qwen import qwen_image, qwen_image21  # noqa: F401 (they register their plans)

__all__ = ["parallelize_transformer"]


def parallelize_transformer(pipe: Pipeline) -> Pipeline:
    """Make a Qwen-Image pipeline run on all ranks of this replica, in place."""
    return wrap(pipe, family=(QwenImageTransformer2DModel, QwenImage21Transformer2DModel))
