"""`dit-wrapper verify`: the user's checkpoint and settings on one rank and in parallel."""

import re
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from diffusers import DiffusionPipeline
from torch import Tensor, nn

from ..distributed.world import shutdown
from ..errors import UsageError
from ..runtime.adapter import denoisers_of
from .advice import advising
from .arguments import completed
from .folder import Folder
from .media import USUAL_FPS, Result, encode
from .prompts import Prompt
from .records import Records
from .runner import Runner
from .screen import say
from .starting import start

_ALWAYS_ALLOWED = 1e-5
_NUDGED_AT_ONCE = 1 << 20  # numbers. They pass through fp32, for which a whole output may not have room.
_MARGIN = 3  # over the distance that other rounding causes, which itself varies from run to run


def run(options: Namespace, prompts: list[Prompt]) -> None:
    """Every rank makes the one-rank result for itself, so that none waits for another beyond the timeout."""
    if len(prompts) > 1:
        raise UsageError(f"verify takes one prompt, not {len(prompts)}.")
    (outline, degrees, world), (prompt,) = start(options, prompts), prompts
    folder, records = Folder(options.output_directory), Records(options, degrees, partial(completed, outline))

    with advising(outline, degrees):
        runner = Runner(outline, world, sharded=False)
        with _rounding_differently(runner.call_for(prompts)[0], world.device):
            rounded, _ = _call(runner, prompt)
        runner.compile()
        alone, alone_seconds, alone_bytes = _measure(runner, prompt, warm_up=options.use_torch_compile)
        runner.divide()
        parallel, seconds, peak_bytes = _measure(runner, prompt, warm_up=True)

    figures: list[tuple[float, ...]] = [()] * dist.get_world_size()
    dist.all_gather_object(figures, (_distance(parallel, alone), _distance(rounded, alone), seconds, peak_bytes))
    distance, rounding, seconds, peak_bytes = np.max(figures, 0)
    allowed = max(_ALWAYS_ALLOWED, _MARGIN * rounding)
    say(
        f"Distance: {distance:.1e} (relative L2; {options.dtype} explains up to {allowed:.1e})\n"
        f"Speed-up: {alone_seconds / seconds:.2f} ({alone_seconds:.2f} s on one rank, {seconds:.2f} s in parallel)\n"
        f"Peak memory of a rank: {alone_bytes / 1e9:.2f} GB alone, {peak_bytes / 1e9:.2f} GB in parallel"
    )
    if world.rank == 0:
        difference = np.abs(parallel - alone)[0]
        panels = np.concatenate([alone[0], parallel[0], difference / max(difference.max(), 1 / 255)], -2)
        path = folder.write_new("verify", *encode(Result(panels, options.fps or USUAL_FPS), records.record(prompt)))
        say(f"{path} shows one rank's result, the parallel one, and their difference, brightened.")
    dist.barrier()  # torchrun ends all ranks as soon as one fails.
    shutdown()
    if distance > allowed:
        raise UsageError(
            f"The results differ by more than {options.dtype} explains. "
            "--use_fp8_comms and --unet_mode may do that. Without them it is a fault: please report it."
        )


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


def _call(runner: Runner, prompt: Prompt) -> tuple[np.ndarray, float]:
    began = time.perf_counter()
    return np.stack([result.pixels for result in runner.make([prompt])]), time.perf_counter() - began


def _measure(runner: Runner, prompt: Prompt, warm_up: bool) -> tuple[np.ndarray, float, int]:
    """The result, its seconds, and the peak of the GPU's memory or, with none, of the process's."""
    if warm_up:
        _call(runner, prompt)
    if runner.world.device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        return *_call(runner, prompt), torch.cuda.max_memory_allocated()
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    return *_call(runner, prompt), 1024 * int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def _distance(actual: np.ndarray, expected: np.ndarray) -> float:
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected).clip(1e-30))
