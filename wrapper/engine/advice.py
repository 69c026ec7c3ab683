"""What to do after running out of memory."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ..degrees import Degrees
from ..devices.out_of_memory import is_out_of_memory
from ..errors import UsageError
from ..memory.sharded_weights import weights_per_rank
from ..runtime.adapter import denoisers_of
from .pipeline_spec import PipelineSpec


def gigabytes_of_weights(spec: PipelineSpec, ranks: int) -> float:
    """Of the denoisers, on each of `ranks` that shard them."""
    itemsize = getattr(torch, spec.config.dtype).itemsize
    return itemsize * sum(weights_per_rank(model, ranks) for model in denoisers_of(spec.shell)) / 1e9


@contextmanager
def advising(spec: PipelineSpec, degrees: Degrees, batch_size: int = 1) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        is_in_vae = bool(re.search(r"autoencoders.*, in (?!__init__)", str(error.__cause__)))  # The rank's traceback.
        remedies = "; ".join(_remedies(spec, degrees, batch_size, is_in_vae))
        raise UsageError(f"Out of memory{' in the VAE' * is_in_vae}. Try, in this order: {remedies}.") from error


def _remedies(spec: PipelineSpec, degrees: Degrees, batch_size: int, is_in_vae: bool) -> Iterator[str]:
    """Those that cost the least time come first."""
    config, replica = spec.config, degrees.replica_ranks
    if batch_size > 1:
        yield "--batch_size 1"
    if config.dtype == "float32":
        yield "--dtype bfloat16"
    if is_in_vae and replica > 1 and not config.use_parallel_vae:
        yield "--use_parallel_vae"
    if is_in_vae and not config.enable_tiling:
        yield "--enable_tiling"
    if degrees.data_parallel_degree > 1:
        yield "a lower --data_parallel_degree, so that more ranks share each call"
    if config.places_itself:
        yield "a lower --memory_limit, so that fewer weights stay on the card"
    else:
        yield "no flag for sharding or offloading, so that the weights are placed to fit"
    yield "a smaller size"
