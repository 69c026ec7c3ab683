"""Dividing a VAE's encoder and decoder: into bands of rows or, for a transformer, by tokens.

distvae would replace the modules for good. Its gathers wait for the card, and make NCCL connect a ring.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import torch
from diffusers import DiffusionPipeline, ModelMixin
from torch import Tensor, nn

from ..attention import kernels
from ..attention.call import AttentionCall
from ..compat import uncompiled
from ..consistency.models import ModelState
from ..costs import dividing_a_vae_pays
from ..distributed.agreement import check_agreement
from ..distributed.collectives import Group, all_gather
from ..distributed.layout import Layout
from ..distributed.mesh import Mesh, current_mesh
from ..distributed.segments import share
from ..errors import UnsupportedError, WrapperError
from ..plans.language import Methods, Plan
from ..plans.registry import import_file_for
from ..plans.validation import validate_plan
from ..reports import note_fallback
from ..runtime.adapter import check_is_pipeline
from ..runtime.features import Feature, Stage, feature_of
from ..runtime.generation import IN_CALLBACK, current_generation
from ..runtime.planned_forward import PlannedForward
from ..runtime.replacement import innermost_forward
from ..spatial.exchange import BandExchange
from ..spatial.layers import LAYERS
from ..wrapping.pipeline import Pipeline, add_feature

_REMEDY = "Give the VAE the same weights and input on every rank of a replica."

_plans: dict[type, dict[str, Plan]] = {}  # for a VAE's encoder and its decoder


def register_vae(vae_class: type, *attention_blocks: type) -> None:
    """State that a VAE mixes rows only in convolutions, group norms, attention processors and `attention_blocks`."""
    plan = Plan(
        inputs={},
        outputs={"": _gather_map},
        attention={} if attention_blocks else {"**.attentions.*": _attend},
        layers={**LAYERS, **dict.fromkeys(attention_blocks, _on_the_whole_map)},
    )
    _plans[vae_class] = {"encoder": plan, "decoder": plan}


def register_token_decoder(vae_class: type, plan: Plan) -> None:
    """For a VAE whose decoder is a transformer."""
    _plans[vae_class] = {"decoder": plan}


def parallelize_vae(pipe: Pipeline) -> Pipeline:
    """Divide the VAE's work and activations over all ranks of this replica, in place.

    The ranks must then all make each call of it, except in a step callback, where it runs whole.

    Args:
        pipe: The pipeline, wrapped or not.

    Returns:
        `pipe`.

    Raises:
        UnsupportedError: Its VAE is of a class that cannot be divided.
        StateError: `initialize` has not been called.

    Example:
        >>> wrapper.parallelize_vae(wrapper.parallelize(pipe))
    """
    check_is_pipeline(pipe)
    _checked_halves(getattr(pipe, "vae", None))
    return add_feature(pipe, _ParallelVae()) if current_mesh().size > 1 else pipe


def can_be_divided(vae: nn.Module | None) -> bool:
    return bool(plans_of_halves(vae))


def plans_of_halves(vae: nn.Module | None) -> dict[nn.Module, Plan]:
    """For its encoder and its decoder. There are none if it cannot be divided."""
    try:
        return _checked_halves(vae)
    except WrapperError:
        return {}


def has_foreign_code_on_any_rank(half: nn.Module, sample: Tensor, mesh: Mesh, has_own: bool) -> bool:
    """All ranks come here before they divide a half's work. It raises if they differ in its input or its weights."""
    if (generation := current_generation.get()) is not None:
        generation.before_transfers()  # The last step's callback may be the cause of a difference.
    name = type(half).__name__
    if found := any(check_agreement({f"the input of {name}": sample, name: ModelState(half)}, mesh, _REMEDY, has_own)):
        note_fallback(f"The VAE's {name} ran whole, so that your hook or layer in it gets whole tensors.")
    return found


def divide_vae_in_calls(pipe: DiffusionPipeline, where_it_pays: bool = False) -> None:
    """For a user who has not asked for it, and may still call the VAE on one rank alone."""
    present = feature_of(pipe, _ParallelVae)
    if (present is None or present.where_it_pays) and can_be_divided(getattr(pipe, "vae", None)):
        add_feature(pipe, _ParallelVae(only_in_calls=True, where_it_pays=where_it_pays))


@dataclass(frozen=True)
class _ParallelVae(Feature):
    stage = Stage.VAE
    only_in_calls: bool = False
    where_it_pays: bool = False  # or else always, as to save memory

    def __str__(self) -> str:
        return "the parallel VAE, where it is faster" if self.where_it_pays else "the parallel VAE"

    def apply(self, pipe: DiffusionPipeline) -> None:
        if self.only_in_calls and not can_be_divided(pipe.vae):  # It has been replaced.
            return
        for half, plan in _checked_halves(pipe.vae).items():
            forward = _DividedForward.on(half)
            forward.plan, forward.unit = plan, _rows_in_a_unit(uncompiled(pipe.vae), half)
            forward.feature = self


def _checked_halves(vae: Any) -> dict[nn.Module, Plan]:
    vae = uncompiled(vae)
    for base in type(vae).__mro__:
        import_file_for(base.__module__)
    plans = next((_plans[base] for base in type(vae).__mro__ if base in _plans), None)
    if plans is None:
        raise UnsupportedError(
            f"This pipeline's VAE is {type(vae).__name__}, which cannot be divided. "
            "To decode with less memory, use its enable_tiling()."
        )
    halves = {uncompiled(half): plan for name, plan in plans.items() if (half := getattr(vae, name)) is not None}
    for half, plan in halves.items():
        validate_plan(half, plan)
        if any(getattr(layer, "per_channel_scale1", None) is not None for layer in half.modules()):
            raise UnsupportedError(
                f"{type(half).__name__} draws noise for the rows that it sees, so bands would change the result. "
                "To decode with less memory, use the VAE's enable_tiling()."
            )
    return halves


def _rows_in_a_unit(vae: ModelMixin, half: nn.Module) -> int:
    """An encoder's cuts must fall between the same pixels after each stride, and after any folding of patches."""
    if half is uncompiled(vae.encoder) and hasattr(half, "patch_size"):
        return vae.spatial_compression_ratio
    return prod(layer.stride[-2] for layer in half.modules() if isinstance(layer, nn.Conv2d | nn.Conv3d))


class _DividedForward(PlannedForward):
    __slots__ = ("feature", "unit")
    feature: _ParallelVae
    unit: int

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "unit": self.unit, "feature": self.feature}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.unit, self.feature = state["unit"], state["feature"]

    @torch.compiler.disable
    def __call__(self, sample: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        generation = current_generation.get()
        is_alone = generation is IN_CALLBACK or (
            self.feature.only_in_calls and (generation is None or generation.mesh.size == 1)
        )
        if self.is_removed or is_alone or torch.is_grad_enabled() or not self._is_worth_dividing(sample):
            with self.lock:
                return self.__wrapped__(sample, *args, **kwargs)
        mesh, model = current_mesh(), self.model
        name = type(model).__name__
        with mesh.collective_call(), self.lock:
            assert self.plan is not None
            mesh.check_device(sample.device, "The VAE's input")
            own = self.foreign_code(self.plan)  # Its own hooks stand outside this forward.
            if has_foreign_code_on_any_rank(model, sample, mesh, bool(own.replaced or own.hooked - {""})):
                return self.__wrapped__(sample, *args, **kwargs)
            binding, layout = self.binding(self.plan), Layout(mesh.replica_grid)
            if self.plan.layers:
                if sample.shape[-2] % self.unit or sample.shape[-2] // self.unit < mesh.size:
                    note_fallback(f"The VAE's {name} ran whole, because its input cannot be cut into bands.")
                    return self.__wrapped__(sample, *args, **kwargs)
                ranks = mesh.replica_grid.ranks
                bands = [share(sample.shape[-2] // self.unit, ranks.size, rank) for rank in range(ranks.size)]
                layout.notes.update(exchange=BandExchange(ranks), units=[count for _, count in bands])
                sample = sample.narrow(-2, *(self.unit * units for units in bands[ranks.rank])).clone()
            with binding.attached(model, layout):
                return binding.gather_output(self.__wrapped__(sample, *args, **kwargs), layout)

    def _is_worth_dividing(self, sample: Tensor) -> bool:
        grid = current_mesh().replica_grid
        if not self.feature.where_it_pays or grid.link is None:
            return True
        weights = sum(weight.numel() for weight in self.model.parameters())
        return dividing_a_vae_pays(weights, sample.numel() / sample.shape[1] / self.unit**2, grid.link, grid.speeds)


def gather_bands(band: Tensor, units: Sequence[int], ranks: Group, dim: int = -2) -> Tensor:
    """At every scale, the bands' lengths are in the proportions in which they were cut: each rank's `units`."""
    return all_gather(band.movedim(dim, 0), _lengths(band.shape[dim], units, ranks), ranks).movedim(0, dim)


def _gather_map(band: Tensor, layout: Layout) -> Tensor:
    return gather_bands(band, layout.notes["units"], layout.grid.ranks).contiguous()


def _lengths(own: int, units: Sequence[int], ranks: Group) -> list[int]:
    return [own * count // units[ranks.rank] for count in units]


def _attend(call: AttentionCall) -> Tensor:
    """Only keys and values are gathered, so that the attention is divided too."""
    units, ranks = call.layout.notes["units"], call.layout.grid.ranks
    key, value = gather_bands(torch.cat([call.key, call.value]), units, ranks, dim=1).chunk(2)
    return kernels.attend(call.query, key, value, None, call.scale, call.backend)


def _on_the_whole_map(block: nn.Module, layout: Layout) -> Methods:
    forward = innermost_forward(block)

    def on_all_bands(band: Tensor) -> Tensor:
        lengths = _lengths(band.shape[-2], layout.notes["units"], layout.grid.ranks)
        bands = forward(_gather_map(band, layout)).split(lengths, -2)
        return bands[layout.grid.ranks.rank].contiguous()

    return {"forward": on_all_bands}
