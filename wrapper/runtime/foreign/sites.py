"""Where a call's models have foreign code on any rank."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from ...compat import hooks_registered
from ...distributed.agreement import check_agreement
from ...distributed.mesh import Mesh
from ...errors import UnsupportedError
from ...plans.foreign_code import ForeignCode
from ...plans.language import Plan
from ..events import Listener
from ..forward import Forward
from ..guidance.base import FOREIGN_CODE_SEES_BOTH, Guidance
from ..planned_forward import planned_forward_of
from .routing import holds_state, remember, route
from .whole_layers import Recording


class ForeignSites(Listener):
    """A hook may be on one rank only, and all ranks have to gather for it."""

    def __init__(
        self,
        mesh: Mesh,
        plans: Mapping[nn.Module, Plan | None],
        guidance: Guidance,
        note: Callable[[str, Any], None],  # gets the whole tensors that foreign code has left, with their place
        has_cache: bool = False,  # whether this rank's tokens are kept from one step to the next
    ) -> None:
        self._mesh, self._guidance, self._note, self._has_cache = mesh, guidance, note, has_cache
        self._divided = {model: plan for model, plan in plans.items() if plan is not None}
        self._agreed = dict.fromkeys(self._divided, ForeignCode())
        self._scanned: dict[nn.Module, object] = {}  # what each model was like when it was last searched
        self.agree()
        self._at_start = dict(self._agreed)

    @property
    def has_new_hooks(self) -> bool:
        """On this rank, and on any module."""
        return hooks_registered() != self._hooks_then

    def agree(self) -> None:
        """All ranks search their models, and each takes over what any has found. No branch may be under way."""
        self._hooks_then = hooks_registered()
        own = [(self._search(model), len(planned_forward_of(model).recorded)) for model in self._divided]
        each_ranks = check_agreement({"the divided models": len(own)}, self._mesh, "", own)
        for model, found in zip(self._divided, zip(*each_ranks, strict=True), strict=True):
            self._agreed[model] = self._agreed[model].joined(*(code for code, _ in found))
            if len({recorded for _, recorded in found}) > 1:  # A fault has ended a forward on some ranks only.
                planned_forward_of(model).recorded.clear()
        if any(self._agreed.values()) and self._guidance.follows_a_loop:
            self._guidance.fallback_reason = FOREIGN_CODE_SEES_BOTH

    def before_forward(self, forward: Forward) -> None:
        if not (foreign := self._of(forward.model)):
            return
        name = type(forward.model).__name__
        if "" in foreign.hooked:
            self._note(f"{name} at its inputs", forward.arguments)
        if foreign.hooked == {""} and not foreign.replaced:
            return  # The model's own hooks stand outside this forward.
        has_cache = self._has_cache and forward.history is not None
        if foreign != self._at_start[forward.model] and (has_cache or holds_state(forward.arguments)):
            raise UnsupportedError(
                f"Your code at {foreign} was added during the call, and needs whole tensors, but a cache holds shards "
                "from earlier steps. Add it before the call."
            )
        route(forward, foreign, has_cache, lambda path, value: self._note(f"{name} at {path}", value))

    def after_forward(self, forward: Forward, output: Any) -> None:
        if (foreign := self._agreed.get(forward.model)) and not forward.is_divided:
            self._note(f"{type(forward.model).__name__} at {foreign}", output)
        if isinstance(forward.sites, Recording):
            remember(forward.model, forward.sites, output)

    def _of(self, model: nn.Module) -> ForeignCode:
        if model not in self._agreed:
            return ForeignCode()
        agreed = self._agreed[model]
        if self._scanned.get(model) != self._state_of(model) and agreed.joined(own := self._search(model)) != agreed:
            raise UnsupportedError(
                f"{type(model).__name__} has got a hook or a layer of yours ({own}) in the middle of a step, where the "
                "ranks cannot agree to gather for it. Add it before the call or in a step callback, or declare it with "
                "wrapper.tokenwise."
            )
        return agreed

    def _search(self, model: nn.Module) -> ForeignCode:
        self._scanned[model] = self._state_of(model)
        return planned_forward_of(model).foreign_code(self._divided[model])

    def _state_of(self, model: nn.Module) -> object:
        return hooks_registered(), planned_forward_of(model).bindings_made
