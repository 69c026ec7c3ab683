"""Following a placement: as each model begins to run, others are evicted, and its own blocks are brought."""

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
from ..runtime.hooks import Call, Hook, around, attached
from ..runtime.replacement import Replacement
from ..wrapping.parallel_model import ParallelModel
from .blocks import is_on_card, size_in, slots_of, to_card, to_host
from .choice import RESERVE, Placement, in_words
from .modulation import ModulationTable
from .streaming import Streamer, Uploader, buffer_size
from .survey import Parts

_MOST_STREAMED_PASSES = 2  # of an encoder: for the prompt, and for the negative one


@dataclass(eq=False)
class _Offloaded:
    """A model whose blocks can leave the card."""

    parts: Parts
    kept: list[nn.Module]  # the blocks that are on the card while it runs
    spare: int  # bytes that other models may keep there meanwhile
    modulation: ModulationTable | None
    on_card: dict[nn.Module, int] = field(default_factory=dict)  # its blocks that are there now, with their sizes
    following: "_Offloaded | None" = None  # the expert that takes over from it
    is_settled: bool = False  # whether nobody can have changed the model since it was last given its weights

    def __post_init__(self) -> None:
        # What a block's weights do not include.
        self.without = {*self.parts.staying, *(self.modulation.layers if self.modulation else ())}
        self.largest_block = max((buffer_size(slots_of(block, self.without)) for block in self.parts.blocks), default=0)

    @property
    def streamed(self) -> list[nn.Module]:
        kept = set(self.kept)
        return [block for block in self.parts.blocks if block not in kept]


class Card:
    def __init__(self, device: torch.device, limit: float) -> None:
        self.device, self.limit = device, limit
        self._models: list[_Offloaded] = []  # The one that ran last comes last.
        self._running: _Offloaded | None = None
        self._passes: Counter[nn.Module] = Counter()  # of its blocks
        self._streamer, self._uploader, self._lock = Streamer(device), Uploader(device), threading.RLock()
        self._tables: dict[nn.Module, ModulationTable] = {}  # They outlast a placement.
        self._handles: list[RemovableHandle] = []

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_lock"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.RLock())

    @property
    def buffer_bytes(self) -> int:
        """What it holds on the card beside the models' own weights."""
        return self._streamer.size

    def unsettle(self) -> None:
        """The user's code has run, and may have changed any model."""
        for model in self._models:
            model.is_settled = False

    def follow(self, placement: Placement, models: Mapping[str, Parts]) -> None:
        """Blocks come to the card only as their model begins to run."""
        self.leave()
        is_resident = placement.kind == "resident"
        self._tables = {
            parts.model: self._table_for(parts)
            for parts in models.values()
            if placement.modulates_ahead and parts.modulation
        }
        for name, indices in placement.kept.items():
            if (parts := models.get(name)) is None:  # It is sharded.
                continue
            kept = [parts.blocks[index] for index in sorted(indices)]
            self._take_in(_Offloaded(parts, kept, placement.spare[name], self._tables.get(parts.model)))
        experts = {model.parts.model: model for model in self._models if model.parts.role == "expert"}
        in_order = [experts[models[name].model] for name in sorted(models) if models[name].model in experts]
        for expert, following in itertools.pairwise(in_order):
            expert.following = following
        self._streamer.locked.keep_only([block for model in self._models for block in model.streamed])
        for parts in models.values():
            to_card(slots_of(parts.model) if is_resident else parts.fixed_slots(), self.device)

    def leave(self) -> None:
        """Take every hook off."""
        self._streamer.free()
        for handle in self._handles:
            handle.remove()
        for parts in (model.parts for model in self._models):
            if (parallel := ParallelModel.of(parts.model)) and isinstance(parallel.weights, _OffloadedWeights):
                parallel.weights = None
            for forward in filter(None, map(_StreamedForward.of, parts.blocks)):
                forward.remove()
        self._models, self._handles, self._running = [], [], None

    def release(self, models: Collection[nn.Module]) -> None:
        """For models that get no more help: put them whole on the card if they all fit, and otherwise on the host."""
        self._streamer.locked.unlock([module for model in models for module in model.modules()])
        slots = list(itertools.chain.from_iterable(map(slots_of, models)))
        if (size := size_in(iter(slots))) <= self.limit * (1 - RESERVE):
            return to_card(iter(slots), self.device)
        to_host(iter(slots), self.device)
        note_fallback(f"The restored weights are on the CPU, since their {in_words(size)} do not fit the card.")

    @contextmanager
    def denoising(self, model: _Offloaded, arguments: Arguments) -> Iterator[None]:
        """Around a denoiser's forward. The hooks go outside a block's compiled code."""
        if (model.streamed or model.modulation) and torch.is_grad_enabled():
            name = type(model.parts.model).__name__
            raise UsageError(f"Weights that wait on the host are for inference. Call {name} under torch.no_grad().")
        with self._lock:
            try:
                self._bring(model, model.kept, model.spare)
                self._prefetch_next_expert(model)
                with attached(self._hooks(model, arguments)):
                    yield
            finally:
                self._streamer.cancel()
                self._finish_uploads()

    def run_encoder_block(self, model: _Offloaded, block: nn.Module, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        with self._lock:
            if model is not self._running:
                self._bring(model, [], model.spare)
            self._passes[block] += 1
            if self._passes[block] > _MOST_STREAMED_PASSES and model.kept and not model.on_card:
                self._bring(model, model.kept, 0)
            args, kwargs = self._moved(args, kwargs)
            if block in model.on_card:
                return call(*args, **kwargs)
            later = model.parts.blocks[model.parts.blocks.index(block) + 1 :]
            following = next((each for each in later if each not in model.on_card), None)
            return self._run_streamed(model, block, following, call, *args, **kwargs)

    def before_call(self, model: _Offloaded | None, args: tuple[Any, ...], kwargs: Arguments) -> Any:
        if model is not None:
            with self._lock:
                self._bring(model, model.kept, model.spare)
        return self._moved(args, kwargs)

    def _table_for(self, parts: Parts) -> ModulationTable:
        table = self._tables.get(parts.model)
        is_fitting = table is not None and table.layers == parts.modulation
        return table if table and is_fitting else ModulationTable(parts.model, parts.modulation, parts.blocks)

    def _take_in(self, model: _Offloaded) -> None:
        """Evict what must not stay, and watch for its calls."""
        parts = model.parts
        to_host(itertools.chain.from_iterable(map(slots_of, model.without - set(parts.staying))), self.device)
        for block in parts.blocks:
            if size := size_in(slot for slot in slots_of(block, model.without) if is_on_card(slot.weight, self.device)):
                model.on_card[block] = size
        for block in model.on_card.keys() - set(model.kept if parts.denoises else ()):
            self._evict(model, block)
        self._models.append(model)
        if parts.denoises:
            parallel = ParallelModel.on(parts.model)
            parallel.weights = parallel.weights or _OffloadedWeights(self, model)
        elif parts.role == "encoder":  # Pipelines also call its parts, such as a language model.
            self._before_calls_of(parts.model, None)
            for forward in map(_StreamedForward.on, parts.blocks):
                forward.card, forward.owner = self, model
        else:
            for block in parts.blocks:
                self._before_calls_of(block, model)

    def _before_calls_of(self, module: nn.Module, model: _Offloaded | None) -> None:
        self._handles.append(module.register_forward_pre_hook(_BeforeCall(self, model), prepend=True, with_kwargs=True))

    def _hooks(self, model: _Offloaded, arguments: Arguments) -> Iterator[Hook]:
        if streamed := model.streamed:
            self._streamer.prefetch(streamed[0], model.without)
        if model.modulation is not None:
            pipe = getattr(current_generation.get(), "pipe", None)
            scheduler = None if pipe is None else vars(pipe).get("scheduler")
            yield from model.modulation.hooks(arguments, getattr(scheduler, "timesteps", None))
        for block in self._uploader.arriving:
            yield around(block, self._run_uploaded, block)
        for block, following in zip(streamed, [*streamed[1:], None], strict=False):
            yield around(block, self._run_streamed, model, block, following)

    def _run_uploaded(self, block: nn.Module, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        self._uploader.finish(block)
        return call(*args, **kwargs)

    def _run_streamed(
        self, model: _Offloaded, block: nn.Module, following: nn.Module | None, call: Call, /, *args: Any, **kwargs: Any
    ) -> Any:
        with self._streamer.streaming(block, following, model.without):
            return call(*args, **kwargs)

    def _finish_uploads(self) -> None:
        for block in self._uploader.arriving:
            self._uploader.finish(block)

    def _bring(self, model: _Offloaded, kept: list[nn.Module], spare: int) -> None:
        """Leave the other models `spare` bytes, and bring these blocks. A denoiser's are then still on their way."""
        generation = current_generation.get()
        is_in_call = generation is not None and generation.pipe is not None
        model.is_settled &= is_in_call
        if model is self._running and model.is_settled and model.on_card.keys() == set(kept):
            return
        if is_new_stage := model is not self._running:
            if not (self._running and self._running.parts.denoises and model.parts.denoises):
                self._streamer.free()
            self._models.append(self._models.pop(self._models.index(model)))
            self._passes.clear()
            self._streamer.usual_size = model.largest_block
        is_changing = self._running is None or not (self._running.parts.denoises and model.parts.denoises)
        self._running = None  # until all is in place
        has_evicted = self._evict_others(spare)
        for block in model.on_card.keys() - set(kept):
            self._evict(model, block)
        if is_new_stage and (is_changing or has_evicted):
            platform_of(self.device).empty_cache()  # It would keep the room that the next model's libraries need.
        if model.parts.denoises and not model.is_settled:
            self._refresh(model)
        for block in kept:
            if block not in model.on_card or not model.is_settled:  # A LoRA may have added weights on the host.
                self._uploader.start(block, slots_of(block, model.without))
                model.on_card[block] = size_in(slots_of(block, model.without))
        if not model.parts.denoises:
            self._finish_uploads()
        self._running, model.is_settled = model, is_in_call

    def _prefetch_next_expert(self, model: _Offloaded) -> None:
        """As many of its first blocks as there is room for."""
        if (following := model.following) is None:
            return
        others = [other for other in self._models if other is not model and other.parts.denoises]
        room = model.spare - sum(sum(other.on_card.values()) for other in others)
        for block in following.kept:
            if block not in following.on_card:
                if (size := size_in(slots_of(block, following.without))) > room:
                    return
                self._uploader.start(block, slots_of(block, following.without))
                following.on_card[block], room = size, room - size

    def _refresh(self, model: _Offloaded) -> None:
        """What follows from a denoiser's weights, which may have changed."""
        to_card(model.parts.fixed_slots(), self.device)
        on_host = {
            block: [slot for slot in slots_of(block, model.without) if not is_on_card(slot.weight, self.device)]
            for block in model.streamed
        }
        self._streamer.locked.lock(on_host)
        if model.modulation is not None:
            model.modulation.refresh()

    def _evict_others(self, spare: int) -> bool:
        """Denoisers give way last, and only as far as they must. Returns whether any block has left."""
        others, has_evicted = sorted(self._models[:-1], key=lambda other: other.parts.denoises), False
        excess = sum(sum(other.on_card.values()) for other in others) - spare
        for other in others:
            while other.on_card and (excess > 0 or not other.parts.denoises):
                excess, has_evicted = excess - self._evict(other, next(reversed(other.on_card))), True
        return has_evicted

    def _evict(self, model: _Offloaded, block: nn.Module) -> int:
        to_host(slots_of(block, model.without), self.device)
        return model.on_card.pop(block)

    def _moved(self, args: tuple[Any, ...], kwargs: Arguments) -> tuple[tuple[Any, ...], Arguments]:
        """A pipeline may put inputs where it finds a model's first weight. Lists stay the same: VAEs write to them."""

        def moved(value: object) -> object:
            return value.to(self.device) if isinstance(value, Tensor) else value

        return tuple(map(moved, args)), {name: moved(value) for name, value in kwargs.items()}


@dataclass
class _OffloadedWeights:
    """The `Weights` of a denoiser that shares the card."""

    card: Card
    model: _Offloaded
    is_sharded = False

    def evidence(self) -> None:
        """Every rank can read all of them."""

    def note_agreement(self) -> None:
        pass

    def fetching(self, model: nn.Module, arguments: Arguments) -> Any:
        return self.card.denoising(self.model, arguments)

    def skip_block(self, block: nn.Module) -> None:
        pass

    def make_whole(self) -> None:
        self.card.release([self.model.parts.model])


@dataclass(eq=False)
class _BeforeCall:
    card: Card
    model: _Offloaded | None  # that gets all of its weights

    @torch.compiler.disable
    def __call__(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        return self.card.before_call(self.model, args, kwargs)


class _StreamedForward(Replacement):
    """That of an encoder's block."""

    __slots__ = ("card", "owner")
    card: Card
    owner: _Offloaded

    @torch.compiler.disable
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.card.run_encoder_block(self.owner, self.model, self.__wrapped__, *args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "card": self.card, "owner": self.owner}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.card, self.owner = state["card"], state["owner"]
