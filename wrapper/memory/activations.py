"""Estimating what a model needs beside its weights while it runs, in bytes."""

import functools
import json
import statistics
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from PIL.Image import Image
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..compat import TorchDispatchMode, tree_leaves
from ..devices.current import platform
from .geometry import Geometry, first_setting

_TEXT_TOKENS = 512
_MOST_WORKSPACE = 32 << 20  # in which the kernels for products lay out their operands
_LATENT_SIDE = 16  # at which a VAE is tried. All that it needs grows with the pixels.
_PIXEL_COPIES = 3  # in fp32, as a pipeline scales and stacks its result


class Demand(NamedTuple):
    """What a call asks for."""

    height: int = 0
    width: int = 0
    frames: int = 1
    batch: int = 1
    references: int = 0  # pictures whose tokens join the result's
    text: int = 0  # tokens

    @staticmethod
    def of(arguments: Mapping[str, Any], geometry: Geometry) -> "Demand":
        """From a pipeline's arguments, with its defaults."""
        pictures, video = _listed(arguments.get("image")), arguments.get("video")
        is_redrawn = "strength" in arguments or "num_frames" in arguments
        size = dict(arguments)
        if is_redrawn and pictures and isinstance(pictures[0], Image) and "height" not in arguments:
            size["width"], size["height"] = pictures[0].size
        embeddings = arguments.get("prompt_embeds")
        prompts = len(embeddings if isinstance(embeddings, Tensor | list) else _listed(arguments.get("prompt"))) or 1
        each = arguments.get("num_images_per_prompt") or arguments.get("num_videos_per_prompt") or 1
        text = embeddings.shape[1] if isinstance(embeddings, Tensor) else arguments.get("max_sequence_length")
        return Demand(
            *geometry.usual_size(size),
            frames=arguments.get("num_frames") or (len(video) if isinstance(video, list) else 0) or 1,
            batch=prompts * each,
            references=0 if is_redrawn else len(pictures),
            text=text or _TEXT_TOKENS,
        )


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
    is_video = any(isinstance(layer, nn.Conv3d) for layer in vae.modules())
    frames = [geometry.latent_frames(demand.frames)] * is_video
    shape = (1, geometry.latent_channels, *frames, _LATENT_SIDE, _LATENT_SIDE)
    is_upcast = vae.dtype == torch.float16 and vae.config.get("force_upcast")
    kind: Any = type(vae)
    peak = _decoding_peak(kind, json.dumps(vae.config, default=str), torch.float32 if is_upcast else vae.dtype, shape)
    batch = 1 if getattr(vae, "use_slicing", False) else demand.batch
    maps = peak * batch * worked // (_LATENT_SIDE * geometry.latent_side) ** 2
    return maps, _PIXEL_COPIES * 3 * 4 * pixels * demand.frames * demand.batch


@torch.no_grad()
def peak_of(function: Callable[[], object]) -> int:
    """The most that the tensors which it makes hold at once. On the meta device that takes no memory."""
    with _AttentionWithoutScores(), _Tally() as tally:
        function()
    return tally.peak


@functools.lru_cache(64)
def _decoding_peak(vae_class: Any, config: str, dtype: torch.dtype, shape: tuple[int, ...]) -> int:
    try:
        with torch.device("meta"), torch.random.fork_rng([]):
            vae, latents = (
                nn.Module.to(vae_class.from_config(json.loads(config)), dtype),
                torch.empty(shape, dtype=dtype),
            )
            return peak_of(lambda: vae.decode(latents))
    except Exception:  # It reads values or needs more than latents. A call that finds too little room steps down.
        return 0


class _Tally(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.peak, self._held = 0, 0

    def __torch_dispatch__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        output = function(*args, **kwargs or {})
        given = [leaf.untyped_storage() for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        for storage in (leaf.untyped_storage() for leaf in tree_leaves(output) if isinstance(leaf, Tensor)):
            if not any(storage is other for other in given):
                self._held += storage.nbytes()
                weakref.finalize(storage, self._free, storage.nbytes())
        is_convolution = function is torch.ops.aten.convolution.default
        workspace = platform().convolution_workspace(args[0], args[1], output) if is_convolution else 0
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


def _listed(value: Any) -> Sequence[Any]:
    return () if value is None else value if isinstance(value, list | tuple) else [value]
