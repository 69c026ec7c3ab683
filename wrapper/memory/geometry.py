"""How a pipeline's pixels become tokens, from the configurations of its denoiser and its VAE."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import isqrt
from typing import Any

import torch
from torch import nn

USUAL_SIDE = 1024
USUAL_FRAMES = 49


@dataclass(frozen=True)
class Geometry:
    denoiser: Any
    vae: Any  # None if the pipeline has none

    @property
    def latent_channels(self) -> int:
        return first_setting(self.vae, "latent_channels", "z_dim") or 1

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


def first_setting(module: nn.Module | None, *names: str) -> Any:
    """Models have several names for the same thing, in their attributes or their configuration."""
    known = {} if module is None else {**getattr(module, "config", {}), **vars(module)}
    return next(filter(None, map(known.get, names)), None)
