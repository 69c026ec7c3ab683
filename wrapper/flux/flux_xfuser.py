"""The entry point for FLUX.1, Chroma and FLUX.2."""

from wrapper.patching.division import divide
from wrapper.patching.pipeline import Pipeline
from wrapper.patching.registry import import_models

__all__ = ["parallelize_transformer"]

MODELS = import_models("wrapper.flux.flux1", "wrapper.flux.chroma", "wrapper.flux.flux2")


def parallelize_transformer(pipe: Pipeline) -> Pipeline:
    """Make a FLUX.1, Chroma or FLUX.2 pipeline run on all ranks of this replica, in place."""
    return divide(pipe, MODELS)
