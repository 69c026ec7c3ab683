"""Choosing the degrees for a model's calls, with the placement that each layout would get."""

import functools
from collections.abc import Callable, Mapping
from math import inf
from typing import Any

from ..costs import Hardware
from ..degrees import Degrees, Streaming, Workload
from ..errors import UsageError
from ..memory.activations import Demand
from ..memory.choice import Machine, Placement, choose, read_limit
from ..memory.fitting import models_to_be, unwrapped_parts
from ..memory.survey import Parts, sizes_of
from ..runtime.adapter import DENOISERS
from .checks import FOR_SEVERAL_RANKS
from .pipeline_spec import PipelineSpec
from .preparing import form_of

_Placed = Callable[[Degrees, float], Placement | None]  # with this much room on a card


class Layouts:
    """For `prompts` calls with these arguments. `given` are the components that replace the checkpoint's."""

    def __init__(
        self, spec: PipelineSpec, arguments: Mapping[str, Any], prompts: int, given: Mapping[str, Any] | None = None
    ) -> None:
        self._spec, self._arguments, self._given = spec, arguments, given or {}
        self.workload = spec.workload(arguments, prompts)

    def best(self, hardware: Hardware, must_divide: bool = False) -> Degrees:
        """The user's, if there are any."""
        config = self._spec.config
        if config.degrees is not None:
            return config.degrees
        must_divide |= bool(
            config.is_sharded or config.shares or any(getattr(config, name) for name in FOR_SEVERAL_RANKS)
        )
        return best_fitting(self.workload, hardware, functools.partial(self.placement, hardware), must_divide)

    def seconds(self, degrees: Degrees, hardware: Hardware) -> float:
        """For one step of every call, with the weights' transfers."""
        return self.workload.seconds(degrees, hardware, _streaming(functools.partial(self.placement, hardware)))

    def limit(self, room: float) -> float:
        return read_limit(self._spec.config.memory_limit or "auto") or room

    def placement(self, hardware: Hardware, degrees: Degrees, room: float) -> Placement | None:
        """None if there is no limit, or the sizes are not known. Raises UsageError if nothing fits."""
        if not self._spec.config.places_itself or self.limit(room) == inf or not self.parts.keys() & DENOISERS:
            return None
        demand, can_shard = Demand.of(self._arguments, self._spec.geometry), not self._spec.config.quantize
        return placement_on(self.parts, demand, hardware, degrees, self.limit(room), can_shard)

    @functools.cached_property
    def parts(self) -> dict[str, Parts]:
        spec = self._spec
        form = form_of(spec.config, spec.pipeline_class(()), spec.revision)
        return unwrapped_parts(models_to_be(spec.config.source, form, self._given))


def best_fitting(workload: Workload, hardware: Hardware, placed: _Placed, must_divide: bool = False) -> Degrees:
    """If none fits, the best of those that need the least of a card. The loader then says how much."""
    layouts, streaming = workload.layouts(len(hardware.speeds)), _streaming(placed)
    one_replica = [degrees for degrees in layouts if degrees.data_parallel_degree == 1]
    allowed = one_replica if must_divide else layouts
    if fitting := [degrees for degrees in allowed if workload.seconds(degrees, hardware, streaming) < inf]:
        return workload.best_layout(hardware, streaming, fitting)
    return workload.best_layout(hardware, among=one_replica)


def placement_on(
    parts: Mapping[str, Parts], demand: Demand, hardware: Hardware, degrees: Degrees, limit: float, can_shard: bool
) -> Placement:
    ranks = degrees.replica_ranks // degrees.cfg_degree, degrees.replica_ranks if can_shard else 1
    machine = Machine(limit, *ranks, hardware.link.bandwidth, hardware.host_bandwidth)
    return choose(sizes_of(parts, demand, degrees), machine)


def _streaming(placed: _Placed) -> Streaming:
    @functools.cache
    def seconds(degrees: Degrees, room: float) -> float:
        try:
            placement = placed(degrees, room)
        except UsageError:
            return inf
        return 0 if placement is None else placement.step_seconds

    return seconds
