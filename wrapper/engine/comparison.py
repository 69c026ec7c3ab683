"""On the ranks: the same call on one rank and divided, and how far rounding alone would set them apart."""

import gc
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from diffusers import DiffusionPipeline
from torch import Tensor, nn

from ..attention.backends import is_approximate
from ..devices.current import platform
from ..distributed.groups import gather_from_all_replicas
from ..pool.worker import Worker
from ..results.result import Result
from ..results.stages import Stages
from ..runtime.adapter import denoisers_of
from ..wrapping.repeating import only_once
from . import preparing
from .calls import PipelineCall
from .config import EngineConfig
from .on_ranks import Text, job_for
from .pixels import check_is_finite, pixels_of
from .request import MOST_STEPS
from .runner import Listeners, Outcome, Runner
from .text_cache import TextCache

_NUDGED_AT_ONCE = 1 << 20  # numbers. They pass through fp32, for which a whole output may not have room.


class Cost(NamedTuple):
    seconds: float
    peak_bytes: float  # of the GPU's memory or, with none, of the process's
    stages: Stages  # on the first rank


class Effect(NamedTuple):
    """Of an approximation in the divided call, against the same call without it."""

    psnr: float
    speed_up: float
    panels: Result  # the result without it, and with it


class QuantisingEffect(NamedTuple):
    distance: float
    psnr: float


@dataclass(frozen=True)
class Comparison:
    """Distances are relative L2 from one rank's result. Each figure of the divided call is its worst rank's."""

    distance: float
    rounding: float  # the distance of one rank's result when every layer rounds another way
    alone: Cost
    divided: Cost
    panels: Result  # both results, and their difference, brightened
    cache: Effect | None
    skipped_steps: tuple[int, int]  # in which the cache left blocks out, and all steps
    attention: Effect | None  # of an approximate backend, which all other figures are without
    pixels: np.ndarray  # of the divided call


@only_once()  # It divides the model on its way.
def compare(call: PipelineCall, texts: Sequence[Text], worker: Worker) -> Comparison:
    """Every rank makes the one-rank result for itself, so that none waits for another beyond the timeout."""
    runner: Runner = worker.subject
    asked, call = call, _with_exact_attention(call, runner.config)
    with _rounding_differently(runner.pipe, worker.world.device):
        rounded, *_ = _measure(runner, call, texts, warm_up=False)
    preparing.compile_blocks(runner.pipe, runner.config)
    alone, alone_cost, _ = _measure(runner, call, texts, warm_up=runner.config.use_torch_compile)
    preparing.divide(runner.pipe, runner.config)
    divided, cost, outcome = _measure(runner, call, texts, warm_up=True)
    cache = attention = None
    if call.settings.cache:
        uncached = replace(call, settings=replace(call.settings, cache_method="none"))
        cache = _effect(*_measure(runner, uncached, texts, warm_up=False)[:2], divided, cost, call.fps)
    if asked is not call:
        attention = _effect(divided, cost, *_measure(runner, asked, texts, warm_up=True)[:2], call.fps)

    own_figures = (_distance(divided, alone), _distance(rounded, alone), cost.seconds, cost.peak_bytes)
    distance, rounding, seconds, peak_bytes = np.max(gather_from_all_replicas(own_figures), 0)
    difference = np.abs(divided - alone)[0]
    panels = np.concatenate([alone[0], divided[0], difference / max(difference.max(), 1 / 255)], -2)
    worst_cost = Cost(seconds, peak_bytes, cost.stages)
    shown = Result(panels, call.fps, recipe=outcome.recipe, context=outcome.context).as_bytes()
    return Comparison(
        distance, rounding, alone_cost, worst_cost, shown, cache, outcome.skipped_steps, attention, divided
    )


def against_unquantised(
    call: PipelineCall, texts: Sequence[Text], pixels: np.ndarray, worker: Worker
) -> QuantisingEffect:
    config, start, worker.subject = replace(worker.subject.config, quantize=None), worker.subject.start, None
    gc.collect()
    worker.subject = runner = Runner(config, start, worker.world)
    preparing.divide(runner.pipe, config)
    exact, *_ = _measure(runner, _with_exact_attention(call, config), texts, warm_up=False)
    return QuantisingEffect(_distance(pixels, exact), _psnr(pixels, exact))


def _with_exact_attention(call: PipelineCall, config: EngineConfig) -> PipelineCall:
    """An approximate kernel's errors depend on the layout, and would hide a fault of ours."""
    if not is_approximate(config.attention_backend):
        return call
    return replace(call, settings=replace(call.settings, exact_attention_steps=MOST_STEPS))


def _effect(exact: np.ndarray, exact_cost: Cost, rough: np.ndarray, cost: Cost, fps: int) -> Effect:
    both = Result(np.concatenate([exact[0], rough[0]], -2), fps).as_bytes()
    return Effect(_psnr(rough, exact), exact_cost.seconds / cost.seconds, both)


@contextmanager
def _rounding_differently(pipe: DiffusionPipeline, device: torch.device) -> Iterator[None]:
    """Move each layer's outputs by up to half a step of their dtype, as another order of summation would."""
    generator = torch.Generator(device).manual_seed(0)

    def nudge(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        output = output.contiguous()
        for part in output.view(-1).split(_NUDGED_AT_ONCE):
            chance = torch.rand(part.shape, generator=generator, device=device) - 0.5
            part.copy_(part + part * (chance * torch.finfo(output.dtype).eps))
        return output

    with ExitStack() as hooks:
        for layer in (layer for model in (*denoisers_of(pipe), pipe.vae) for layer in model.modules()):
            if isinstance(layer, nn.Linear | nn.Conv2d | nn.Conv3d):
                hooks.enter_context(layer.register_forward_hook(nudge))
        yield


def _measure(
    runner: Runner, call: PipelineCall, texts: Sequence[Text], warm_up: bool
) -> tuple[np.ndarray, Cost, Outcome]:
    def make() -> tuple[np.ndarray, Cost, Outcome]:
        platform().reset_peak()
        began, listeners, runner.texts = time.perf_counter(), Listeners(), TextCache()
        outcome = runner.run(job_for(call, texts), listeners)
        check_is_finite(outcome.output, texts[0].prompt)
        pixels = pixels_of(outcome.output).cpu().float().numpy()
        cost = Cost(time.perf_counter() - began, platform().peak(), listeners.stopwatch.stop())
        return pixels, cost, outcome._replace(output=None)

    if warm_up:
        make()
    return make()


def _distance(actual: np.ndarray, expected: np.ndarray) -> float:
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected).clip(1e-30))


def _psnr(actual: np.ndarray, expected: np.ndarray) -> float:
    return float(-10 * np.log10(np.mean((actual - expected) ** 2).clip(1e-10)))
