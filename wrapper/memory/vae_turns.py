"""A VAE that works on one band of rows at a time, so that a large result fits a small card. It is exact.

It is for VAEs that mix distant rows only in their `mid_block`, at the latents' size. That block gets the whole map.
The others get a band, with as many rows beside it as their convolutions can carry into it.
"""

import itertools
from collections.abc import Iterator, Sequence
from functools import partial
from math import ceil, prod
from typing import Any

import numpy as np
import torch
from diffusers.models.autoencoders.vae import DecoderOutput
from torch import Tensor, nn

from ..compat import VAE_DECODE, VAE_ENCODE, uncompiled
from ..distributed.mesh import Mesh
from ..distributed.segments import share
from ..plans.foreign_code import foreign_code_in_layers, foreign_code_of_model
from ..runtime.generation import IN_CALLBACK, as_current, current_generation
from ..runtime.hooks import Call, Hook, around, attached
from ..runtime.replacement import innermost_forward
from .vae import gather_bands, has_foreign_code_on_any_rank, plans_of_halves


def can_take_turns(vae: Any) -> bool:
    halves = plans_of_halves(vae)
    if len(halves) < 2 or uncompiled(vae).use_tiling:
        return False
    for half, plan in halves.items():
        # Beside convolutions, a plan has a rule for each kind of layer that mixes rows.
        mixing = tuple(plan.layers.keys() - {nn.Conv2d, nn.Conv3d})
        in_the_middle = set(half.mid_block.modules()) if hasattr(half, "mid_block") else set()  # type: ignore[union-attr]
        if plan.attention or any(isinstance(layer, mixing) for layer in set(half.modules()) - in_the_middle):
            return False
    return True


def taking_turns(vae: Any, turns: int) -> Iterator[Hook]:
    """Each rank of the present call gets so many bands."""
    vae = uncompiled(vae)
    for name, function in ((VAE_DECODE, _decode), (VAE_ENCODE, _encode)):
        yield vars(vae), name, partial(function, vae, partial(getattr(type(vae), name), vae), turns)


def decoder_share(vae: Any, rows: int, bands: int) -> float:
    """The part of its memory that it needs for one band of latents with so many rows."""
    decoder = uncompiled(vae.decoder)
    sizes, shares = [_width_of(decoder.mid_block)], [1.0]
    for block, scale, margin in _stages_of(decoder):
        sizes.append(_width_of(block) * scale**2)
        shares.append(min(1, (ceil(rows / bands) + min(2, bands - 1) * margin / scale) / rows))
    return sum(size * part for size, part in zip(sizes, shares, strict=True)) / sum(sizes)


def encoder_share(vae: Any, rows: int, bands: int) -> float:
    return min(1, (ceil(rows / bands) + min(2, bands - 1) * _encoders_margin(vae)[0]) / rows)


def _decode(vae: Any, stock: Call, turns: int, latents: Tensor) -> DecoderOutput:
    decoder, rows, mesh = uncompiled(vae.decoder), latents.shape[-2], _present_mesh()
    if _must_run_whole(vae, decoder, latents, mesh) or rows < mesh.size:
        return stock(latents)
    parts = []
    for band in _bands(rows, turns, mesh):
        hooks, have = [], (0.0, float(rows))  # the rows that reach a block, in units of the latents'
        for block, scale, margin in _stages_of(decoder):
            wanted = max(have[0], band.start - margin / scale), min(have[1], band.stop + margin / scale)
            hooks.append(around(block, _on_rows, *(round(scale * (edge - have[0])) for edge in wanted)))
            have = wanted
        with attached(hooks), as_current(IN_CALLBACK):
            pixels = stock(latents).sample
        scale = round(pixels.shape[-2] / (have[1] - have[0]))
        parts.append(pixels.narrow(-2, round(scale * (band.start - have[0])), scale * len(band)).clone())
    return DecoderOutput(_of_all_ranks(parts, rows, mesh))


def _encode(vae: Any, stock: Call, turns: int, pixels: Tensor) -> Tensor:
    """Each band runs as far as the middle block. One more pass, of a single row, then hands that the whole map."""
    encoder, (margin, unit), mesh = uncompiled(vae.encoder), _encoders_margin(vae), _present_mesh()
    rows, left_over = divmod(pixels.shape[-2], unit)
    if _must_run_whole(vae, encoder, pixels, mesh) or rows < mesh.size or left_over:
        return stock(pixels)
    parts: list[list[Tensor]] = []  # for each band, a map for each run of frames

    def keep(first: int, count: int, call: Call, maps: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
        parts[-1].append(maps.narrow(-2, first, count).clone())
        return _on_rows(0, 1, call, maps, *args, **kwargs)

    def hand_over(call: Call, _: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
        return call(next(whole), *args, **kwargs)

    for band in _bands(rows, turns, mesh):
        first = max(0, band.start - margin)
        parts.append([])
        with attached([around(encoder.mid_block, keep, band.start - first, len(band))]), as_current(IN_CALLBACK):
            stock(pixels[..., unit * first : unit * (band.stop + margin), :])
    whole = (_of_all_ranks(maps, rows, mesh) for maps in zip(*parts, strict=True))
    with attached([around(encoder.mid_block, hand_over)]), as_current(IN_CALLBACK):
        return stock(pixels[..., :unit, :])


def _on_rows(start: int, stop: int, call: Call, maps: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
    return call(maps[..., start:stop, :], *args, **kwargs)


def _present_mesh() -> Mesh:
    return (current_generation.get() or IN_CALLBACK).mesh


def _must_run_whole(vae: Any, half: nn.Module, sample: Tensor, mesh: Mesh) -> bool:
    plan = plans_of_halves(vae)[half]
    own = foreign_code_in_layers(half, plan).joined(foreign_code_of_model(half, plan, innermost_forward(half)))
    return has_foreign_code_on_any_rank(half, sample, mesh, bool(own)) or torch.is_grad_enabled()


def _bands(rows: int, turns: int, mesh: Mesh) -> list[range]:
    """This rank's."""
    first, count = share(rows, mesh.size, mesh.replica_grid.ranks.rank)
    runs = (share(count, turns, turn) for turn in range(turns))
    return [range(first + start, first + start + length) for start, length in runs if length]


def _of_all_ranks(parts: Sequence[Tensor], rows: int, mesh: Mesh) -> Tensor:
    """From this rank's bands of a map that has any multiple of `rows`."""
    own = torch.cat(list(parts), -2)
    if mesh.size == 1:
        return own
    counts = [share(rows, mesh.size, rank)[1] for rank in range(mesh.size)]
    return gather_bands(own, counts, mesh.replica_grid.ranks).contiguous()


def _stages_of(decoder: Any) -> Iterator[tuple[nn.Module, int, int]]:
    """Each block after the middle, with its rows for each of the latents', and those that it needs beside a band."""
    blocks, scale = list(decoder.up_blocks), 1
    for index, block in enumerate(blocks):
        yield block, scale, _reach([*blocks[index:], decoder.conv_out])
        scale *= prod(map(_growth_of, block.modules()))


def _encoders_margin(vae: Any) -> tuple[int, int]:
    """The latents' rows that it needs beside a band, and the pixels' rows for each."""
    encoder = uncompiled(vae.encoder)
    stride = prod(
        layer.stride[-2] for layer in encoder.down_blocks.modules() if isinstance(layer, nn.Conv2d | nn.Conv3d)
    )
    return ceil(_reach([encoder.conv_in, encoder.down_blocks]) / stride), stride * (vae.config.get("patch_size") or 1)


def _reach(modules: Sequence[nn.Module]) -> int:
    """How many rows of their input, beyond those beneath it, a run of their output's rows depends on."""
    rows = 0
    for layer in reversed(list(itertools.chain.from_iterable(module.modules() for module in modules))):
        if isinstance(layer, nn.Conv2d | nn.Conv3d):
            rows = rows * layer.stride[-2] + layer.kernel_size[-2] // 2
        rows = ceil(rows / _growth_of(layer))
    return rows


def _growth_of(layer: nn.Module) -> int:
    return int(np.max(layer.scale_factor or 1)) if isinstance(layer, nn.Upsample) else 1


def _width_of(block: Any) -> int:
    return max(layer.in_channels for layer in block.modules() if isinstance(layer, nn.Conv2d | nn.Conv3d))
