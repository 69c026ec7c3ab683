"""Comparing what users' hooks and layers make of the whole tensors."""

from typing import Any

import torch
from torch import Tensor

from ..compat import tree_leaves
from ..distributed.agreement import Projection, check_agreement, projection_of
from ..distributed.mesh import Mesh
from ..runtime.events import Listener

_REMEDY = "A hook may look on one rank, but it must make the same changes on every rank of a replica."


class ForeignResultsCheck(Listener):
    def __init__(self) -> None:
        self._projections: dict[str, Tensor] = {}
        self._dtype = torch.float32  # the coarsest, which sets the tolerance

    def note(self, place: str, value: Any) -> None:
        """It does not wait for the card."""
        for tensor in tree_leaves(value):
            if isinstance(tensor, Tensor) and tensor.is_floating_point():
                self._projections[place] = projection_of(tensor.detach()) + self._projections.get(place, 0)
                self._dtype = torch.bfloat16 if tensor.itemsize < 4 else self._dtype

    def end_call(self, mesh: Mesh) -> None:
        if self._projections:  # All ranks gather at the same places.
            values = {
                f"what your code makes of {place}": Projection.of("values", projection, self._dtype)
                for place, projection in self._projections.items()
            }
            check_agreement(values, mesh, _REMEDY)
