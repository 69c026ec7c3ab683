"""Comparing what the first step's forwards are given, and the latents that the last step leaves."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from ..compat import tree_map_only
from ..distributed.agreement import check_agreement
from ..distributed.mesh import Mesh
from ..plans.language import Arguments, Plan, Residuals
from ..runtime.events import Listener
from ..runtime.foreign.sites import ForeignSites

_INPUT_REMEDY = (
    "The call's arguments were alike, so a tokenizer, an encoder, the VAE or the scheduler is not. "
    "Make the same changes on every rank of a replica."
)
_LOOP_REMEDY = "Something changed them on some ranks only. Make the same changes on every rank of a replica."


class LoopCheck(Listener):
    def __init__(
        self, mesh: Mesh, plans: Mapping[nn.Module, Plan | None], arguments: Arguments, foreign: ForeignSites
    ) -> None:
        self._mesh, self._plans, self._foreign = mesh, plans, foreign
        self._compared = [value for value in arguments.values() if isinstance(value, Tensor)]
        self._first_inputs: dict[str, object] | None = {}  # None after the first step
        self._latents: object = None

    def inputs_ready(self, model: nn.Module, inputs: Arguments, may_wait: bool) -> None:
        if self._first_inputs is None:
            return
        name, plan = f"the input of {type(model).__name__}", self._plans[model]
        rules = {} if plan is None else plan.inputs.get("", {})
        # A ControlNet's residuals may be divided already.
        whole = {key: value for key, value in inputs.items() if not isinstance(rules.get(key), Residuals)}
        # Unequal shapes would end the forward's transfers in a crash. Values can wait, so that no card is waited for.
        if may_wait:
            shapes = {name: tree_map_only(Tensor, _shape_text, whole)}
            if any(check_agreement(shapes, self._mesh, _INPUT_REMEDY, self._foreign.has_new_hooks)):
                self._foreign.agree()  # A pipeline's own code may add them as its call begins.
        made = {key: value for key, value in whole.items() if not any(value is given for given in self._compared)}
        self._first_inputs[name + " in a further forward" * (name in self._first_inputs)] = made

    def after_step(self, scheduler: Any, output: Any) -> None:
        self._latents = output if isinstance(output, Tensor) else output[0]
        if self._first_inputs is not None:
            inputs, self._first_inputs = self._first_inputs, None
            schedule = {name: getattr(scheduler, name, None) for name in ("timesteps", "sigmas")}
            check_agreement({"the scheduler's steps": schedule, **inputs}, self._mesh, _INPUT_REMEDY)

    def end_call(self, mesh: Mesh) -> None:
        """It also makes sure that no rank has failed after its last transfer."""
        check_agreement({"the last latents": self._latents, **(self._first_inputs or {})}, mesh, _LOOP_REMEDY)


def _shape_text(tensor: Tensor) -> str:
    return f"a {tensor.dtype} tensor {tuple(tensor.shape)}"
