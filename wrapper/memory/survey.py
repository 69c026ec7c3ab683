"""What a pipeline's models weigh, and what they need for a call. They may be on the meta device."""

import functools
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from diffusers import DiffusionPipeline
from torch import nn

from ..compat import uncompiled
from ..degrees import Degrees
from ..plans.geometry import Demand, Geometry
from ..plans.language import Batched, Plan
from ..plans.registry import registered_plan
from ..runtime.adapter import DENOISERS, controlnets_of, models_of
from . import activations
from .blocks import Slot, blocks_of, role_of, size_in, slots_of
from .choice import VAE_TURNS, ModelSize, Role
from .modulation import modulation_layers
from .packed import PackedWeight
from .vae import can_be_divided
from .vae_turns import can_take_turns, decoder_share, encoder_share


@dataclass(eq=False)
class Parts:
    """A model, and those of its modules that can leave the card."""

    model: nn.Module
    role: Role
    plan: Plan | None  # if its tokens are divided
    blocks: list[nn.Module]

    @property
    def denoises(self) -> bool:
        return self.role in ("expert", "companion")

    @functools.cached_property
    def modulation(self) -> list[nn.Module]:
        """The layers in its blocks whose outputs can be computed ahead."""
        plan = self.plan or (registered_plan(self.model) if self.denoises else None)
        return modulation_layers(self.model, plan, self.blocks)

    @functools.cached_property
    def staying(self) -> list[nn.Module]:
        """The layer with the first weight, by which a model tells its device."""
        first = next(
            (module for module in self.model.modules() if next(module.parameters(False), None) is not None), None
        )
        is_small = first is not None and first not in self.blocks and not list(first.children())
        return [first] if first is not None and is_small and first not in self.modulation else []

    def fixed_slots(self) -> Iterator[Slot]:
        outside = () if self.model in self.blocks else slots_of(self.model, set(self.blocks))
        return itertools.chain(outside, *map(slots_of, self.staying))


def named_models(pipe: DiffusionPipeline) -> dict[str, nn.Module]:
    """Each once, with several ControlNets apart."""
    found = {name: uncompiled(model) for name, model in models_of(pipe).items() if name != "controlnet"}
    found |= {f"controlnet.{index}": net for index, net in enumerate(controlnets_of(pipe))}
    return {name: model for model, name in {model: name for name, model in reversed(found.items())}.items()}


def parts_of(models: Mapping[str, nn.Module], plans: Mapping[nn.Module, Plan | None]) -> dict[str, Parts]:
    roles = {name: role_of(name, model) for name, model in models.items()}
    return {
        name: Parts(model, roles[name], plans.get(model), blocks_of(model, roles[name]))
        for name, model in models.items()
    }


def unwrapped_parts(models: Mapping[str, nn.Module]) -> dict[str, Parts]:
    """Of models that may be empty, with the plans that they would get."""
    return parts_of(models, {model: registered_plan(model) for model in models.values()})


def geometry_of(models: Mapping[str, nn.Module]) -> Geometry:
    return Geometry(next(models[name] for name in DENOISERS if name in models), models.get("vae"))


def sizes_of(models: Mapping[str, Parts], demand: Demand, degrees: Degrees, load: float = 1) -> dict[str, ModelSize]:
    """On a rank of a replica with these degrees, which has `load` times an equal share of the tokens."""
    geometry = geometry_of({name: parts.model for name, parts in models.items()})
    ranks = degrees.replica_ranks
    tokens = demand.tokens(geometry)
    sizes = {}
    for name, parts in models.items():
        itemsize, divided = getattr(parts.model, "dtype", geometry.denoiser.dtype).itemsize, None
        in_turns: tuple[int, ...] = ()
        if parts.denoises:
            own = load * tokens / (ranks // degrees.cfg_degree) if parts.plan else tokens
            is_doubled = parts.plan is None or (isinstance(parts.plan.guidance, Batched) and degrees.cfg_degree == 1)
            working = activations.of_blocks(parts.blocks or [parts.model], own * (1 + is_doubled), max(2, itemsize))
        elif name == "vae":
            maps, pixels = activations.of_vae(geometry, demand)
            working = maps + pixels
            divided = maps // ranks + pixels if ranks > 1 and can_be_divided(parts.model) else None
            if maps and can_take_turns(parts.model):
                in_turns = tuple(pixels + _in_bands(geometry, demand, maps, turns * ranks) for turns in VAE_TURNS)
        else:
            working = activations.of_blocks(parts.blocks, demand.batch * demand.text, itemsize)
        blocks = tuple(size_in(slots_of(block, parts.staying)) for block in parts.blocks)
        left_out = {*parts.staying, *parts.modulation}
        rests = [size_in(slots_of(block, left_out)) for block in parts.blocks] if parts.modulation else []
        sizes[name] = ModelSize(
            parts.role,
            total=size_in(slots_of(parts.model)),
            blocks=blocks,
            fixed=size_in(parts.fixed_slots()),
            modulation=tuple(size - rest for size, rest in zip(blocks, rests, strict=False)),
            activations=working + _widened_bytes(parts),
            divided_activations=divided,
            activations_in_turns=in_turns,
        )
    return sizes


def _in_bands(geometry: Geometry, demand: Demand, decoding: int, bands: int) -> int:
    """The VAE's maps for one of so many bands, in whichever half has the larger."""
    vae, rows = geometry.vae, max(1, demand.height // geometry.latent_side)
    encoding = activations.of_encoding(geometry, demand)
    return int(max(decoding * decoder_share(vae, rows, bands), encoding * encoder_share(vae, rows, bands)))


def _widened_bytes(parts: Parts) -> int:
    """A packed weight is widened while its layer runs."""
    layers = (layer for block in parts.blocks for layer in block.modules() if isinstance(layer, nn.Linear))
    packed = [layer.weight for layer in layers if isinstance(layer.weight, PackedWeight)]
    return max((weight.widening_room for weight in packed), default=0)
