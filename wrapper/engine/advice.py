"""What to do after running out of memory."""

from collections.abc import Iterator
from contextlib import contextmanager

from ..degrees import Degrees
from ..devices.out_of_memory import is_out_of_memory
from ..errors import UsageError
from .config import EngineConfig


@contextmanager
def advising(config: EngineConfig, degrees: Degrees, batch_size: int = 1) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        is_in_vae = getattr(error, "stage", "") in ("inputs", "decoding")
        where, remedies = (
            " in the VAE" if is_in_vae else "",
            "; ".join(_remedies(config, degrees, batch_size, is_in_vae)),
        )
        raise UsageError(f"Out of memory{where}. Try, in this order: {remedies}.") from error


def _remedies(config: EngineConfig, degrees: Degrees, batch_size: int, is_in_vae: bool) -> Iterator[str]:
    """Those that cost the least time come first."""
    replica = degrees.replica_ranks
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
