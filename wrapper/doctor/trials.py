"""On the ranks: the tiny model in one layout, in each of its ways, against the stock pipeline."""

import functools
import io
from collections.abc import Callable, Iterator
from contextlib import redirect_stderr
from dataclasses import asdict

import torch
from diffusers import DiffusionPipeline
from torch import Tensor

from ..attention.backends import usable_backends
from ..costs import EXCHANGES, Exchange
from ..degrees import Degrees
from ..devices.current import own_device, platform
from ..distributed.groups import gather_from_all_replicas
from ..distributed.mesh import current_mesh
from ..distributed.world import devices_in_words, initialize, shutdown
from ..families import parallelize
from ..memory.choice import Kind, limit_giving
from ..memory.machine import Limits
from ..memory.placement import place_within
from ..memory.sharding import shard_weights
from ..memory.vae import parallelize_vae
from .findings import REPORT_IT, Finding, failure
from .tiny_model import picture_from, tiny_pipeline

TIMEOUT = 60
_FP32_TOLERANCE = 1e-4
_BF16_MARGIN = 3  # over the stock pipeline's own distance from fp32
_PLACEMENTS: tuple[Kind, ...] = ("resident", "in turn", "streamed")

_Setup = Callable[[DiffusionPipeline], DiffusionPipeline]


def name_devices(worker: object) -> str:
    """For once the ranks have met."""
    return devices_in_words()


def name_backends(worker: object) -> Finding:
    return Finding(f"Attention backends that work in bf16: {', '.join(usable_backends(torch.bfloat16))}.")


def try_layout(degrees: Degrees, worker: object) -> list[Finding]:
    """It stops at the first error, after which the ranks may be out of step."""
    findings, subject = [], str(degrees)
    try:
        initialize(**asdict(degrees), timeout=TIMEOUT)
        for way, dtype, set_up in _ways(degrees):
            subject = f"{degrees}, {way}"
            findings.append(_compared(subject, dtype, set_up))
    except Exception as error:
        findings.append(failure(subject, error))
    shutdown()
    return findings


def _ways(degrees: Degrees) -> Iterator[tuple[str, torch.dtype, _Setup]]:
    if degrees.replica_ranks > 1:
        for exchange in EXCHANGES if degrees.cfg_degree < degrees.replica_ranks else EXCHANGES[:1]:
            yield f"the {exchange} exchange", torch.float32, functools.partial(_divided, exchange)
        yield "bf16", torch.bfloat16, functools.partial(_divided, "overlapped")
        yield "the parallel VAE", torch.float32, lambda pipe: parallelize_vae(_divided(None, pipe))
        yield "sharded weights", torch.float32, lambda pipe: shard_weights(parallelize(pipe), text_encoders=True)
    for kind in _PLACEMENTS:
        yield f"weights {kind}", torch.float32, functools.partial(_placed, kind)


def _divided(exchange: Exchange | None, pipe: DiffusionPipeline) -> DiffusionPipeline:
    current_mesh().choose_exchange(exchange)
    return parallelize(pipe.to(own_device()))


def _placed(kind: Kind, pipe: DiffusionPipeline) -> DiffusionPipeline:
    """A first call shows what the sizes are."""
    mesh = current_mesh()
    placing = place_within(Limits([1e9] * mesh.size), parallelize(pipe), mesh)
    placing.host_bandwidth = 1e15  # so that shards are never the faster
    picture_from(pipe)
    assert placing.plan is not None
    placing.limit = limit_giving(kind, placing.plan.sizes, placing.plan.machine)
    return pipe


def _compared(subject: str, dtype: torch.dtype, set_up: _Setup) -> Finding:
    with platform().exact_fp32(), redirect_stderr(io.StringIO()):  # The lines on each placement are no finding.
        exact = _stock_picture(torch.float32)
        own = _distance(picture_from(set_up(tiny_pipeline(dtype))), exact)
        allowed = max(_FP32_TOLERANCE, _BF16_MARGIN * _distance(_stock_picture(dtype), exact))
    distance = max(gather_from_all_replicas(own))
    if distance <= allowed:
        return Finding(f"{subject}: {distance:.0e} from the stock result.")
    text = f"{subject}: {distance:.0e} from the stock result, where rounding explains {allowed:.0e}."
    return Finding(text, f"Do not use it on this machine. {REPORT_IT}", is_failure=True)


@functools.cache
def _stock_picture(dtype: torch.dtype) -> Tensor:
    return picture_from(tiny_pipeline(dtype).to(own_device()))


def _distance(actual: Tensor, expected: Tensor) -> float:
    return float(((actual - expected).norm() / expected.norm()).nan_to_num(torch.inf))
