"""The entry point for FLUX.1, Chroma and FLUX.2."""

from diffusers import ChromaTransformer2DModel, Flux2Transformer2DModel, FluxTransformer2DModel

from wrapper.flux import chroma, flux1, flux2  # noqa: F401 (they register their plans)
from wrapper.patching.pipeline import Pipeline, wrap

__all__ = ["parallelize_transformer"]


def parallelize_transformer(pipe: Pipeline) -> Pipeline:
    """Make a FLUX.1, Chroma or FLUX.2 pipeline run on all ranks of this replica, in place."""
    return wrap(pipe, family=(FluxTransformer2DModel, ChromaTransformer2DModel, Flux2Transformer2DModel))
