"""The size of a call, and how its pixels become tokens, from the configurations of the denoiser and the VAE."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import isqrt
from typing import Any, NamedTuple

import torch
from PIL.Image import Image
from torch import Tensor, nn

USUAL_SIDE = 1024
USUAL_FRAMES = 49
_TEXT_TOKENS = 512


@dataclass(frozen=True)
class Geometry:
    denoiser: Any
    vae: Any  # None if the pipeline has none

    @property
    def latent_channels(self) -> int:
        return first_setting(self.vae, "latent_channels", "z_dim") or 1

    @property
    def has_alpha(self) -> bool:
        """Whether its pictures, given and made, have a channel for transparency."""
        return first_setting(self.vae, "input_channels", "in_channels") == 4

    @property
    def latent_side(self) -> int:
        """In pixels, like `token_side`."""
        stages = first_setting(self.vae, "block_out_channels", "dim_mult") or range(4)
        return first_setting(self.vae, "scale_factor_spatial", "spatial_compression_ratio") or 2 ** (len(stages) - 1)

    @property
    def token_side(self) -> int:
        """Some pipelines fold patches into the channels themselves."""
        config = self.denoiser.config
        folded = isqrt((config.get("out_channels") or config.get("in_channels") or 0) // self.latent_channels)
        patch = int(torch.tensor(config.get("all_patch_size") or config.get("patch_size") or 1).max())
        return self.latent_side * max(patch, folded, 1)

    @property
    def frames_per_token(self) -> int:
        names = ("scale_factor_temporal", "temporal_compression_ratio", "temporal_expansions")
        return int(torch.tensor(first_setting(self.vae, *names) or 4).prod())

    def usual_size(self, defaults: Mapping[str, Any]) -> tuple[int, int]:
        """The height and width that the pipeline makes if it is given none."""

        def side(name: str) -> int:
            latent = first_setting(self.denoiser, f"sample_{name}", "sample_size")
            return defaults.get(name) or (latent * self.latent_side if isinstance(latent, int) else USUAL_SIDE)

        return side("height"), side("width")

    def latent_frames(self, frames: int) -> int:
        return (frames - 1) // self.frames_per_token + 1

    def tokens(self, height: int, width: int, frames: int) -> int:
        side = self.token_side
        return self.latent_frames(frames) * max(1, height // side) * max(1, width // side)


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

    def result_tokens(self, geometry: Geometry) -> int:
        """Of one picture or video that is made."""
        return geometry.tokens(self.height, self.width, self.frames) if self.height else 0

    def tokens(self, geometry: Geometry) -> int:
        """In one forward."""
        return self.batch * (self.result_tokens(geometry) * (1 + self.references) + self.text)


def first_setting(module: nn.Module | None, *names: str) -> Any:
    """Models have several names for the same thing, in their attributes or their configuration."""
    known = {} if module is None else {**getattr(module, "config", {}), **vars(module)}
    return next(filter(None, map(known.get, names)), None)


def _listed(value: Any) -> Sequence[Any]:
    return () if value is None else value if isinstance(value, list | tuple) else [value]
