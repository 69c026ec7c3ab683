"""Following a placement: as each model begins to run, it gets the room and the weights that it was promised."""

import itertools
import threading
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ..devices.current import platform_of
from ..errors import UsageError
from ..plans.language import Arguments
from ..reports import note_fallback
from ..runtime.generation import current_generation
from ..runtime.hooks import Call, around, attached
from ..runtime.replacement import Replacement
from ..wrapping.parallel_model import ParallelModel
from .blocks import is_on_card, size_in, slots_of, to_card, to_host
from .choice import RESERVE, Placement, in_words
from .rows import Rows
from .streaming import Streamer, buffer_size
from .survey import Parts

_MOST_STREAMED_PASSES = 2  # of an encoder: for the prompt, and for the negative one


@dataclass(eq=False)
class _Tenant:
    """A model with its share of the card."""

    parts: Parts
    kept: list[nn.Module]
    spare: int  # bytes that other models may keep on the card while it runs
    rows: Rows
    on_card: dict[nn.Module, int] = field(default_factory=dict)  # its blocks that are there now, with their sizes
    is_settled: bool = False  # whether nobody can have changed the model since it was last given its weights

    def __post_init__(self) -> None:
        self.without = {*self.parts.staying, *self.rows.layers}  # what a block's weights do not include
        self.largest_block = max((buffer_size(slots_of(block, self.without)) for block in self.parts.blocks), default=0)


class Card:
    def __init__(self, device: torch.device, limit: float) -> None:
        self.device, self._limit = device, limit
        self._tenants: list[_Tenant] = []  # The one that ran last comes last.
        self._running: _Tenant | None = None
        self._passes: Counter[nn.Module] = Counter()  # of its blocks
        self._streamer, self._lock = Streamer(device), threading.RLock()
        self._handles: list[RemovableHandle] = []

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_lock"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.RLock())

    @property
    def buffer_bytes(self) -> int:
        """What it holds on the card beside the models' own weights."""
        return self._streamer.size + sum(tenant.rows.size for tenant in self._tenants)

    def unsettle(self) -> None:
        """The user's code has run, and may have changed any model."""
        for tenant in self._tenants:
            tenant.is_settled = False

    def follow(self, placement: Placement, models: Mapping[str, Parts]) -> None:
        """Blocks come to the card only as their model begins to run."""
        self.leave()
        if placement.kind == "resident":
            for parts in models.values():
                to_card(slots_of(parts.model), self.device)
            return
        for name, parts in models.items():
            rows = Rows(parts.tokenless if placement.divides_rows else [], self.device)
            kept = [parts.blocks[index] for index in sorted(placement.kept[name])]
            tenant = _Tenant(parts, kept, placement.spare[name], rows)
            to_host(itertools.chain.from_iterable(map(slots_of, rows.layers)), self.device)
            for block in parts.blocks:
                if size := size_in(
                    slot for slot in slots_of(block, tenant.without) if is_on_card(slot.weight, self.device)
                ):
                    tenant.on_card[block] = size
            for block in tenant.on_card.keys() - set(kept if parts.denoises else ()):
                self._evict(tenant, block)
            self._tenants.append(tenant)
            self._watch(tenant)
        for parts in models.values():
            to_card(parts.fixed_slots(), self.device)

    def leave(self) -> None:
        """Take every hook off."""
        self._streamer.free()
        for handle in self._handles:
            handle.remove()
        for parts in (tenant.parts for tenant in self._tenants):
            if (parallel := ParallelModel.of(parts.model)) and isinstance(parallel.weights, _Fetched):
                parallel.weights = None
            for forward in filter(None, map(_LentForward.of, parts.blocks)):
                forward.remove()
        self._tenants, self._handles, self._running = [], [], None

    def release(self, models: Collection[nn.Module]) -> None:
        """For models that get no more help: put them whole on the card if they all fit, and otherwise on the host."""
        slots = list(itertools.chain.from_iterable(map(slots_of, models)))
        if (size := size_in(iter(slots))) <= self._limit * (1 - RESERVE):
            return to_card(iter(slots), self.device)
        to_host(iter(slots), self.device)
        note_fallback(f"The restored weights are on the CPU, since their {in_words(size)} do not fit the card.")

    @contextmanager
    def denoising(self, tenant: _Tenant) -> Iterator[None]:
        """Around a denoiser's forward. The hooks go outside a block's compiled code."""
        with self._lock:
            self._admit(tenant, tenant.kept, tenant.spare)
            streamed = [block for block in tenant.parts.blocks if block not in tenant.on_card]
            if (streamed or tenant.rows.layers) and torch.is_grad_enabled():
                name = type(tenant.parts.model).__name__
                raise UsageError(f"Weights that wait on the host are for inference. Call {name} under torch.no_grad().")
            pairs = itertools.pairwise([*streamed, None])
            hooks = (
                around(block, self._run_lent, tenant, block, following)
                for block, following in pairs
                if block is not None
            )
            try:
                if streamed:
                    self._streamer.prefetch(streamed[0], tenant.without)
                with attached(itertools.chain(tenant.rows.hooks(), hooks)):
                    yield
            finally:
                self._streamer.cancel()

    def run_encoder_block(self, tenant: _Tenant, block: nn.Module, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        with self._lock:
            if tenant is not self._running:
                self._admit(tenant, [], tenant.spare)
            self._passes[block] += 1
            if self._passes[block] > _MOST_STREAMED_PASSES and tenant.kept and not tenant.on_card:
                self._admit(tenant, tenant.kept, 0)
            args, kwargs = self._moved(args, kwargs)
            if block in tenant.on_card:
                return call(*args, **kwargs)
            later = tenant.parts.blocks[tenant.parts.blocks.index(block) + 1 :]
            following = next((each for each in later if each not in tenant.on_card), None)
            return self._run_lent(tenant, block, following, call, *args, **kwargs)

    def before_call(self, tenant: _Tenant | None, args: tuple[Any, ...], kwargs: Arguments) -> Any:
        if tenant is not None:
            with self._lock:
                self._admit(tenant, tenant.kept, tenant.spare)
        return self._moved(args, kwargs)

    def _run_lent(
        self, tenant: _Tenant, block: nn.Module, following: nn.Module | None, call: Call, /, *args: Any, **kwargs: Any
    ) -> Any:
        with self._streamer.lending(block, following, tenant.without):
            return call(*args, **kwargs)

    def _watch(self, tenant: _Tenant) -> None:
        model, blocks = tenant.parts.model, tenant.parts.blocks
        if tenant.parts.role in ("expert", "companion"):
            parallel = ParallelModel.on(model)
            parallel.weights = parallel.weights or _Fetched(self, tenant)
            return
        # Pipelines also call their parts, such as a VAE's decoder or an encoder's language model.
        is_encoder = tenant.parts.role == "encoder"
        for module in [model] if is_encoder else blocks:
            hook = _BeforeCall(self, None if is_encoder else tenant)
            self._handles.append(module.register_forward_pre_hook(hook, prepend=True, with_kwargs=True))
        for block in blocks if is_encoder else ():
            forward = _LentForward.on(block)
            forward.card, forward.tenant = self, tenant

    def _admit(self, tenant: _Tenant, kept: list[nn.Module], spare: int) -> None:
        """Leave the other models `spare` bytes, and bring these blocks of the tenant's."""
        generation = current_generation.get()
        tenant.is_settled &= (is_in_call := generation is not None and generation.pipe is not None)
        if tenant is self._running and tenant.is_settled and tenant.on_card.keys() == set(kept):
            return
        if is_new_stage := tenant is not self._running:
            if not (self._running and self._running.parts.denoises and tenant.parts.denoises):
                self._streamer.free()
            self._tenants.append(self._tenants.pop(self._tenants.index(tenant)))
            self._passes.clear()
            self._streamer.usual_size = tenant.largest_block
        self._running = None  # until all is in place
        others = sorted(self._tenants[:-1], key=lambda other: other.parts.denoises)
        excess = sum(sum(other.on_card.values()) + other.rows.size for other in others) - spare
        for other in others:
            if excess > 0:
                excess -= other.rows.size
                other.rows.free()
            while other.on_card and (excess > 0 or not other.parts.denoises):
                excess -= self._evict(other, next(reversed(other.on_card)))
        for block in tenant.on_card.keys() - set(kept):
            self._evict(tenant, block)
        if is_new_stage:  # torch's cache would keep the room that the next model's libraries need for themselves.
            platform_of(self.device).empty_cache()
        for block in kept:
            if block not in tenant.on_card or not tenant.is_settled:  # A LoRA may have added weights on the host.
                to_card(slots_of(block, tenant.without), self.device)
                tenant.on_card[block] = size_in(slots_of(block, tenant.without))
        if tenant.rows.layers:
            tenant.rows.refresh()
        self._running, tenant.is_settled = tenant, is_in_call

    def _evict(self, tenant: _Tenant, block: nn.Module) -> int:
        to_host(slots_of(block, tenant.without), self.device)
        return tenant.on_card.pop(block)

    def _moved(self, args: tuple[Any, ...], kwargs: Arguments) -> tuple[tuple[Any, ...], Arguments]:
        """A pipeline may put inputs where it finds a model's first weight. Lists stay the same: VAEs write to them."""

        def moved(value: object) -> object:
            return value.to(self.device) if isinstance(value, Tensor) else value

        return tuple(map(moved, args)), {name: moved(value) for name, value in kwargs.items()}


@dataclass
class _Fetched:
    """The `Weights` of a denoiser that shares the card."""

    card: Card
    tenant: _Tenant
    is_sharded = False

    def evidence(self) -> None:
        """Every rank can read all of them."""

    def note_agreement(self) -> None:
        pass

    def fetching(self, model: nn.Module) -> Any:
        return self.card.denoising(self.tenant)

    def skip_block(self, block: nn.Module) -> None:
        pass

    def make_whole(self) -> None:
        self.card.release([self.tenant.parts.model])


@dataclass(eq=False)
class _BeforeCall:
    card: Card
    tenant: _Tenant | None  # that gets all of its weights

    @torch.compiler.disable
    def __call__(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        return self.card.before_call(self.tenant, args, kwargs)


class _LentForward(Replacement):
    """That of an encoder's block."""

    __slots__ = ("card", "tenant")
    card: Card
    tenant: _Tenant

    @torch.compiler.disable
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.card.run_encoder_block(self.tenant, self.model, self.__wrapped__, *args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "card": self.card, "tenant": self.tenant}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.card, self.tenant = state["card"], state["tenant"]
