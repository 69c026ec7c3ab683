"""Encoding each distinct prompt once. The embeddings wait on the host, so a hit leaves the encoder where it is."""

import functools
import re
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from diffusers import DiffusionPipeline, ModularPipeline
from torch import Tensor

from ..compat import UNCOMPILED_CALL, tree_flatten, tree_unflatten
from ..distributed.agreement import random_state
from ..runtime.adapter import is_text_encoder, models_of

_MOST_BYTES = 256 << 20
_MOST_ENTRIES = 1024
# Many an `encode_prompt` takes the negative prompt as well, and calls one of the others for each text.
_METHODS = re.compile(r"_?encode_prompt|_get_\w+_embeds")
_PLAIN = (str, int, float, type(None), torch.dtype, torch.device)

_Function = Callable[..., Any]


class _OnHost(NamedTuple):
    tensor: Tensor
    device: torch.device  # where it was


class _Entry(NamedTuple):
    leaves: list[Any]
    structure: Any
    size: int


def _text_sites(pipe: DiffusionPipeline) -> Iterator[tuple[dict[str, Any], str, _Function]]:
    """Each function that encodes text, with the namespace and the name under which a hook can take its place."""
    if isinstance(pipe, ModularPipeline):  # Its blocks call the encoders directly.
        for name, model in models_of(pipe).items():
            if is_text_encoder(name):
                yield vars(model), UNCOMPILED_CALL, getattr(model, UNCOMPILED_CALL)
    else:
        yield from ((vars(pipe), name, getattr(pipe, name)) for name in filter(_METHODS.fullmatch, dir(type(pipe))))


class TextCache:
    """The least recently used go first. All ranks of a replica make the same calls, so they have the same hits."""

    def __init__(self) -> None:
        self._entries: OrderedDict[Hashable, _Entry] = OrderedDict()
        self._size, self._kept = 0, 0  # in bytes, and in entries so far

    def hooks(
        self, pipe: DiffusionPipeline, arguments: Mapping[str, Any], loras: Hashable, later: Sequence[Any] = ()
    ) -> Iterator[tuple[dict[str, Any], str, _Function]]:
        """For a call with these arguments. A LoRA may reach the text encoders, and the arguments may scale it.

        If its prompt has to be encoded, so are the `later` calls' ones, while the encoders are on the card.
        """
        scales = repr([value for name, value in arguments.items() if name.endswith("_kwargs")])
        for place, (namespace, name, function) in enumerate(_text_sites(pipe)):
            remembered = self.remembering(function, (type(pipe).__name__, place, loras, scales))
            is_outermost = name == "encode_prompt" and later
            yield (
                namespace,
                name,
                self._ahead(remembered, arguments.get("prompt"), later) if is_outermost else remembered,
            )

    def remembering(self, function: _Function, context: Hashable) -> _Function:
        """`context` must name the function, and all but its arguments that its result depends on."""

        @functools.wraps(function)
        def remembered(*args: Any, **kwargs: Any) -> Any:
            if (key := _key_of(context, args, kwargs)) is None:
                return function(*args, **kwargs)
            if key in self._entries:
                self._entries.move_to_end(key)
                leaves, structure, _ = self._entries[key]
                copies = [item.tensor.to(item.device, copy=True) if type(item) is _OnHost else item for item in leaves]
                return tree_unflatten(copies, structure)
            state_before = _random_state()
            result = function(*args, **kwargs)
            if _random_state() == state_before:  # Some pipelines have a language model write the prompt.
                self._keep(key, result)
            return result

        return remembered

    def _ahead(self, function: _Function, prompt: Any, later: Sequence[Any]) -> _Function:
        @functools.wraps(function)
        def with_later_ones(*args: Any, **kwargs: Any) -> Any:
            kept, state, result = self._kept, _random_state(), function(*args, **kwargs)
            if (
                self._kept > kept
                and state == _random_state()
                and kwargs.get("prompt", next(iter(args), None)) == prompt
            ):
                size = self._entries[next(reversed(self._entries))].size
                for other in later[: _MOST_BYTES // max(1, 4 * size)]:  # Inner functions keep their results too.
                    given = (args, kwargs | {"prompt": other}) if "prompt" in kwargs else ((other, *args[1:]), kwargs)
                    function(*given[0], **given[1])
            return result

        return with_later_ones

    def _keep(self, key: Hashable, result: object) -> None:
        leaves, structure = tree_flatten(result)
        size = sum(leaf.nbytes for leaf in leaves if isinstance(leaf, Tensor))
        if size > _MOST_BYTES or not all(type(leaf) is Tensor or isinstance(leaf, _PLAIN) for leaf in leaves):
            return
        kept = [
            _OnHost(leaf.to("cpu", copy=True), leaf.device) if isinstance(leaf, Tensor) else leaf for leaf in leaves
        ]
        self._entries[key] = _Entry(kept, structure, size)
        self._size, self._kept = self._size + size, self._kept + 1
        while self._size > _MOST_BYTES or len(self._entries) > _MOST_ENTRIES:
            self._size -= self._entries.popitem(last=False)[1].size


def _key_of(context: Hashable, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Hashable | None:
    """None if an argument is more than text, settings or tokens, such as a picture or a generator."""
    leaves, structure = tree_flatten((args, kwargs))
    values: list[Hashable] = []
    for leaf in leaves:
        if isinstance(leaf, _PLAIN):
            values.append(repr(leaf))
        elif type(leaf) is Tensor and not leaf.is_floating_point():
            values.append((leaf.shape, leaf.dtype, leaf.cpu().numpy().tobytes()))
        else:
            return None
    return context, str(structure), tuple(values)


def _random_state() -> list[bytes]:
    return [state.numpy().tobytes() for state in random_state()]
