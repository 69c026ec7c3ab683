"""Finding this rank's device."""

import functools
import os
from typing import Any

import torch

from ..errors import StateError
from .cuda import Cuda
from .host import Platform
from .unusable import HIDING, are_cards_hidden

_claimed: Platform | None = None


def platform() -> Platform:
    """This rank's, on any thread. Until one is claimed, it is that of the calling thread's current card."""
    if _claimed is not None:
        return _claimed
    if not torch.cuda.is_available():
        return platform_of(torch.device("cpu"))
    return platform_of(torch.device("cuda", torch.cuda.current_device() if torch.cuda.is_initialized() else 0))


def own_device() -> torch.device:
    return platform().device


@functools.cache
def platform_of(device: torch.device) -> Platform:
    return Cuda(device) if device.type == "cuda" else Platform(device)


def card_count() -> int:
    """It asks the driver's management library, and opens no card."""
    return torch.cuda.device_count()


def cards() -> list[Platform]:
    return [platform_of(torch.device("cuda", index)) for index in range(card_count())]


def claim_device() -> Platform:
    """Give this rank the card of its local number, which becomes torch's current one, or the CPU if there is none."""
    global _claimed
    _refuse_unusable_accelerators()
    own = cards() or [platform_of(torch.device("cpu"))]
    _claimed = own[int(os.environ.get("LOCAL_RANK", 0)) % len(own)]
    _claimed.select()
    return _claimed


def keep_device() -> None:
    """For a script that has chosen its rank's card itself. Other threads then get that card too."""
    global _claimed
    _claimed = platform()


def autocasts() -> dict[str, torch.dtype]:
    """The dtype for each kind of device on which this thread has autocast on."""
    return {kind: torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)}


def replays_graphs(module: torch.nn.Module) -> bool:
    """Whether it is compiled in place with CUDA graphs, as by the mode "reduce-overhead"."""
    options: Any = getattr(module._compiled_call_impl, "get_compiler_config", dict)()
    return bool(options and options.get("triton.cudagraphs"))


def _refuse_unusable_accelerators() -> None:
    on_the_cpu = f"To run on the CPU, set {HIDING} to nothing."
    if card_count() and not torch.cuda.is_available():
        raise StateError(
            f"torch sees {card_count()} GPUs but cannot use them, most often because the driver is too old for its "
            f"CUDA {torch.version.cuda}. Upgrade the driver, or install a torch that is built for an older CUDA. "
            + on_the_cpu
        )
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is not None and accelerator.type != "cuda" and not are_cards_hidden():
        makers = {"xpu": "Intel's cards", "npu": "Ascend cards", "mps": "Apple's GPU", "hpu": "Gaudi cards"}
        raise StateError(
            f"torch's accelerator here is `{accelerator.type}` ({makers.get(accelerator.type, 'an unknown kind')}), "
            f"and dit-wrapper runs only on NVIDIA's and AMD's cards. {on_the_cpu}"
        )
