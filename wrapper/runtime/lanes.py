"""Choosing lanes for a forward where the link is the limit, and running the stock forward in them."""

import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from diffusers.utils import USE_PEFT_BACKEND, scale_lora_layers, unscale_lora_layers
from torch import Tensor, nn

from ..attention.present import present
from ..compat import (
    diffusers_hooks,
    function_modes,
    has_dispatch_modes,
    is_compiled_in_place,
    tree_leaves,
    tree_map,
)
from ..costs import pace
from ..degrees import Workload
from ..devices.current import replays_graphs
from ..distributed.lanes import Lanes
from ..distributed.layout import Layout
from ..distributed.mesh import Grid
from ..plans.language import Arguments, Residuals
from ..plans.paths import unbind
from ..reports import note_fallback
from .events import Listener
from .forward import Forward
from .hooks import Call, around, attached


class LaneChoice(Listener):
    """It listens last, when the others have said how the forward runs."""

    # A ControlNet's residuals stay divided only between forwards that have no lanes. Its first settles that.
    _gathers_residuals: bool | None = None

    def before_forward(self, forward: Forward) -> None:
        if forward.binding is None or forward.layout.grid.exchange in ("packed", "overlapped"):
            return
        has_lanes = forward.is_divided and _lanes_pay(forward) and _may_have_lanes(forward)
        if self._gathers_residuals is None and isinstance(forward.binding.plan.outputs.get(""), Residuals):
            self._gathers_residuals = has_lanes
        if self._gathers_residuals:
            forward.layout.local_residuals = False
        forward.has_lanes = has_lanes and not (self._gathers_residuals is False and forward.layout.local_residuals)


def run_in_lanes(forward: Forward, stock: Call) -> Any:
    """The whole output, from a forward that is attached."""
    binding, model, lanes = forward.binding, forward.model, Lanes()
    assert binding is not None
    layouts = [forward.layout.snapshot() for _ in forward.layout.grid.lanes]
    for layout, grid in zip(layouts, forward.layout.grid.lanes, strict=True):
        layout.grid, layout.lanes, layout.local_residuals = grid, lanes, False

    def run(layout: Layout, arguments: Arguments) -> Any:
        with attached([(vars(present), "layout", layout)]):
            binding.prepare(model, arguments, layout)
            binding.split_inputs(arguments, layout)
            args, kwargs = unbind(arguments, forward.positional)
            return binding.gather_output(stock(*args, **kwargs), layout)

    with _scaling_loras_once(model, forward.arguments) as given, ExitStack() as hooks:
        if not any(map(is_compiled_in_place, binding.blocks)):
            results: dict[nn.Module, list[Tensor]] = {}
            hooks.enter_context(attached(around(layer, _once, results, layer) for layer in binding.tokenless))
        # Each lane gets lists and dictionaries of its own.
        output = lanes.run([functools.partial(run, layout, tree_map(lambda leaf: leaf, given)) for layout in layouts])
    forward.layout.segments = layouts[0].segments
    return output


def _lanes_pay(forward: Forward) -> bool:
    binding, grid = forward.binding, forward.layout.grid
    assert binding is not None
    if grid.exchange == "lanes":
        return True
    if binding.plan.lanes is None or grid.link is None:
        return False
    latent = next(leaf for leaf in tree_leaves(forward.arguments) if isinstance(leaf, Tensor) and leaf.ndim > 2)
    return _is_link_the_limit(
        grid, binding.workload, *binding.plan.lanes(forward.model, forward.arguments), latent.itemsize
    )


@functools.lru_cache(256)
def _is_link_the_limit(grid: Grid, model: Workload, batch: int, tokens: int, itemsize: int) -> bool:
    assert grid.link is not None
    workload, shares = replace(model, tokens=tokens, itemsize=itemsize), grid.shares.weights
    cost = workload.forward_cost(grid.ulysses.size, grid.ring.size, shares, batch)
    return cost.exchange(grid.link, pace(grid.speeds, shares)) == "lanes"


def _may_have_lanes(forward: Forward) -> bool:
    binding = forward.binding
    assert binding is not None
    obstacles = {
        "its plan does not allow them": binding.plan.lanes is None,
        "a hook or a layer of yours must run once": forward.sites is not None,
        "gradients are on": torch.is_grad_enabled(),
        "its transfers are in fp8": forward.layout.fp8,
        "its weights are sharded": forward.weights is not None and forward.weights.is_sharded,
        "diffusers or accelerate has hooks in it": binding.has_library_hooks or diffusers_hooks(forward.model),
        "it is compiled as a whole": forward.is_traced,
        "its blocks are replayed graphs": any(map(replays_graphs, binding.blocks[:1])),
        "one of torch's modes is active": function_modes() or has_dispatch_modes(),
    }
    for reason, holds in obstacles.items():
        if holds:
            name = type(forward.model).__name__
            note_fallback(f"{name} does not run in lanes, which would hide more of its transfers, because {reason}.")
            return False
    return True


@contextmanager
def _scaling_loras_once(model: nn.Module, arguments: Arguments) -> Iterator[Arguments]:
    """A stock forward scales the LoRAs in place as it begins, so lanes would do so twice. Yields their arguments."""
    arguments, scale = dict(arguments), 1.0
    for name, options in arguments.items():
        if name.endswith("attention_kwargs") and options and "scale" in options:
            arguments[name] = dict(options)
            scale = arguments[name].pop("scale") if USE_PEFT_BACKEND else scale
    scale_lora_layers(model, scale)
    try:
        yield arguments
    finally:
        unscale_lora_layers(model, scale)


def _once(results: dict[nn.Module, list[Tensor]], layer: nn.Module, call: Call, /, *args: Any, **kwargs: Any) -> Tensor:
    """A layer that sees no token gives every lane the same, and reading its weights is all that it costs."""
    layout = present.layout
    assert layout is not None
    if layout.grid.lane:
        return results[layer].pop(0)
    results.setdefault(layer, []).append(output := call(*args, **kwargs))
    return output
