"""Loading a pipeline with diffusers' own loader."""

import warnings
from collections.abc import Collection
from typing import Any

import diffusers
import huggingface_hub.utils
import torch
import transformers
from diffusers import DiffusionPipeline, ModularPipeline
from diffusers.modular_pipelines import LoopSequentialPipelineBlocks

from ..compat import looping_blocks
from .components import ClassNames, check_nothing_is_dropped, check_packages, class_names_in, dtypes_for
from .modular import is_modular, load_other_components, modular_pipeline, read_index


def load_stock_pipeline(
    model: str,
    dtype: torch.dtype,
    pipeline_class: Any = DiffusionPipeline,
    variant: str | None = None,
    revision: str | None = None,
    **components: Any,
) -> DiffusionPipeline | ModularPipeline:
    """Whole and unwrapped, on the CPU."""
    warnings.filterwarnings("ignore", "`torch_dtype`")  # The oldest diffusers that we support ignores `dtype`.
    kinds = checked_components(model, pipeline_class, revision, components)
    dtypes = dtypes_for(kinds, dtype)
    if not is_modular(model, pipeline_class, revision):
        return named_class(model, pipeline_class, revision).from_pretrained(
            model, torch_dtype=dict(dtypes), variant=variant, revision=revision, **components
        )
    pipe = modular_pipeline(model, revision)
    load_other_components(pipe, components, dtypes, **({"variant": variant} if variant else {}))
    return pipe


def named_class(model: str, pipeline_class: Any, revision: str | None) -> Any:
    """`DiffusionPipeline` itself ignores an optional component that it is given, such as Wan's transformer."""
    if pipeline_class is not DiffusionPipeline:
        return pipeline_class
    return getattr(diffusers, str(read_index(model, revision)["_class_name"]), pipeline_class)


def hide_progress_bars(pipe: DiffusionPipeline | ModularPipeline | None = None, keep_downloads: bool = False) -> None:
    """Those of this pipeline, and of the libraries. Every rank would show its own."""
    transformers.utils.logging.disable_progress_bar()  # It turns the hub's off too.
    diffusers.utils.logging.disable_progress_bar()
    if keep_downloads:  # They can take an hour.
        huggingface_hub.utils.enable_progress_bars()
    if isinstance(pipe, ModularPipeline):  # Its own method reaches only the outermost blocks.
        for block in looping_blocks(pipe):
            if isinstance(block, LoopSequentialPipelineBlocks):
                block.set_progress_bar_config(disable=True)
    elif pipe is not None:
        pipe.set_progress_bar_config(disable=True)


def checked_components(model: str, pipeline_class: type, revision: str | None, given: Collection[str]) -> ClassNames:
    kinds = class_names_in(read_index(model, revision))
    to_load = {name: kind for name, kind in kinds.items() if name not in given}
    check_packages(to_load)
    check_nothing_is_dropped(pipeline_class, to_load)
    return kinds
