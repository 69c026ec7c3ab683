"""Estimating what a model needs beside its weights while it runs, in bytes."""

import functools
import json
import statistics
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..compat import TorchDispatchMode, tree_leaves
from ..devices.current import platform
from ..plans.geometry import Demand, Geometry, first_setting

_MOST_WORKSPACE = 32 << 20  # in which the kernels for products lay out their operands
_LATENT_SIDE = 16  # at which a VAE is tried. All that it needs grows with the pixels.
_PIXEL_COPIES = 3  # in fp32, as a pipeline scales and stacks its result


def of_blocks(blocks: Iterable[nn.Module], tokens: float, itemsize: int) -> int:
    """For this many tokens on a rank. The factors bound those of the four main families, which a test holds."""
    widths = [layer.in_features for block in blocks for layer in block.modules() if isinstance(layer, nn.Linear)]
    if not widths:
        return 0
    width, feed_forward = statistics.mode(widths), max(widths)
    workspace = min(_MOST_WORKSPACE, 24 * width**2 * itemsize)
    return int(tokens * (max(2 * feed_forward + 8 * width, 15 * width) * itemsize + 2 * width * 4)) + workspace


def of_vae(geometry: Geometry, demand: Demand) -> tuple[int, int]:
    """For the decoder's maps, which bands would divide, and for the finished pixels."""
    vae, pixels = geometry.vae, demand.height * demand.width
    if not pixels or not hasattr(vae, "decode"):
        return 0, 0
    worked = pixels
    if getattr(vae, "use_tiling", False):
        sides = (first_setting(vae, f"tile_sample_min_{side}", "tile_sample_min_size") for side in ("height", "width"))
        worked = min(pixels, (next(sides) or demand.height) * (next(sides) or demand.width))
    peak, _ = _trial_of(geometry, demand)
    batch = 1 if getattr(vae, "use_slicing", False) else demand.batch
    maps = peak * batch * worked // (_LATENT_SIDE * geometry.latent_side) ** 2
    return maps, _PIXEL_COPIES * 3 * 4 * pixels * demand.frames * demand.batch


def of_encoding(geometry: Geometry, demand: Demand) -> int:
    """For the maps of a VAE that takes frames, and keeps only its last ones. They are smaller than the decoder's."""
    side = _LATENT_SIDE * geometry.latent_side
    channels = (geometry.vae.config.get("in_channels") or 3) // (geometry.vae.config.get("patch_size") or 1) ** 2
    shape = 1, channels, min(demand.frames, 1 + 3 * geometry.frames_per_token), side, side
    return _trial(geometry.vae, "encode", shape)[0] * demand.height * demand.width // side**2


def decoding_flops(geometry: Geometry, demand: Demand) -> float:
    """Those of its convolutions, which are nearly all."""
    if not demand.height or not hasattr(geometry.vae, "decode"):
        return 0
    trials = demand.batch * demand.height * demand.width / (_LATENT_SIDE * geometry.latent_side) ** 2
    return trials * _trial_of(geometry, demand)[1]


def peak_of(function: Callable[[], object]) -> int:
    """The most that the tensors which it makes hold at once. On the meta device that takes no memory."""
    return _tallied(function).peak


def _trial_of(geometry: Geometry, demand: Demand) -> tuple[int, int]:
    vae = geometry.vae
    is_video = any(isinstance(layer, nn.Conv3d) for layer in vae.modules())
    frames = [geometry.latent_frames(demand.frames)] if is_video else []
    return _trial(vae, "decode", (1, geometry.latent_channels, *frames, _LATENT_SIDE, _LATENT_SIDE))


def _trial(vae: Any, method: str, shape: tuple[int, ...]) -> tuple[int, int]:
    """Its peak, and its operations."""
    dtype = torch.float32 if vae.dtype == torch.float16 and vae.config.get("force_upcast") else vae.dtype
    kind: Any = type(vae)
    return _on_the_meta_device(kind, json.dumps(vae.config, default=str), dtype, method, shape)


@functools.lru_cache(64)
def _on_the_meta_device(
    vae_class: Any, config: str, dtype: torch.dtype, method: str, shape: tuple[int, ...]
) -> tuple[int, int]:
    try:
        with torch.device("meta"), torch.random.fork_rng([]):
            vae, sample = (
                nn.Module.to(vae_class.from_config(json.loads(config)), dtype),
                torch.empty(shape, dtype=dtype),
            )
            tally = _tallied(lambda: getattr(vae, method)(sample))
    except Exception:  # It reads values or needs more than latents. A call that finds too little room steps down.
        return 0, 0
    return tally.peak, tally.flops


@torch.no_grad()
def _tallied(function: Callable[[], object]) -> "_Tally":
    with _AttentionWithoutScores(), _Tally() as tally:
        function()
    return tally


class _Tally(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.peak, self.flops, self._held = 0, 0, 0

    def __torch_dispatch__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        output = function(*args, **kwargs or {})
        given = [leaf.untyped_storage() for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        for storage in (leaf.untyped_storage() for leaf in tree_leaves(output) if isinstance(leaf, Tensor)):
            if not any(storage is other for other in given):
                self._held += storage.nbytes()
                weakref.finalize(storage, self._free, storage.nbytes())
        is_convolution = function is torch.ops.aten.convolution.default
        workspace = platform().convolution_workspace(args[0], args[1], output) if is_convolution else 0
        self.flops += 2 * output.numel() * args[1].shape[1:].numel() if is_convolution else 0
        self.peak = max(self.peak, self._held + workspace)
        return output

    def _free(self, size: int) -> None:
        self._held -= size


class _AttentionWithoutScores(TorchFunctionMode):
    """The meta device would take the kernel that holds them all."""

    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if getattr(function, "__name__", "") == "scaled_dot_product_attention":
            return torch.empty_like(args[0] if args else kwargs["query"])
        return function(*args, **kwargs or {})
