"""The entry point for Qwen-Image and Qwen-Image 2.1."""

from ..plans.registry import import_models
from ..wrapping.division import divide
from ..wrapping.pipeline import Pipeline

__all__ = ["parallelize_transformer"]

MODELS = import_models(f"{__package__}.qwen_image", f"{__package__}.qwen_image21")


def parallelize_transformer(pipe: Pipeline) -> Pipeline:
    """Make a Qwen-Image pipeline run on all ranks of this replica, in place.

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
