"""Redirecting the attention functions that a processor calls, so that no processor has to be copied.

While a wrapped forward runs, the names under which its processors reach diffusers' `dispatch_attention_fn` and torch's
`scaled_dot_product_attention` point at the stand-ins here. These act only inside one of our processors, on its thread.
"""

import functools
import inspect
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import CodeType
from typing import Any

import torch
from diffusers.models.attention_dispatch import dispatch_attention_fn
from torch import Tensor
from torch.nn import functional
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import handle_torch_function

from ..compat import function_modes
from .present import present

Site = tuple[dict[str, Any], str, Callable[..., Tensor]]  # a namespace, a name in it, and its stand-in

_users: Counter[tuple[int, str]] = Counter()  # of each name that points at a stand-in
_stock: dict[tuple[int, str], object] = {}  # and what it pointed at before
_lock = threading.Lock()


@contextmanager
def redirected(sites: Mapping[tuple[int, str], Site]) -> Iterator[None]:
    """Forwards may overlap, so the first puts a stand-in in its place and the last takes it away."""
    with _lock:
        for key, (namespace, name, stand_in) in sites.items():
            if not _users[key]:
                _stock[key], namespace[name] = namespace[name], stand_in
            _users[key] += 1
    try:
        yield
    finally:
        with _lock:
            for key, (namespace, name, _) in sites.items():
                _users[key] -= 1
                if not _users[key]:
                    namespace[name] = _stock.pop(key)


def _dispatch_stand_in(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    attention_kwargs: dict[str, Any] | None = None,
    **options: Any,
) -> Tensor:
    def locally() -> Tensor:
        arguments = (attn_mask, dropout_p, is_causal, scale, enable_gqa, attention_kwargs)
        return dispatch_attention_fn(query, key, value, *arguments, **options)

    if present.answer is None:
        return locally()
    mask = attn_mask
    if isinstance(mask, Tensor) and mask.shape[:-1] == query.shape[:1]:  # diffusers reads this as (batch, keys).
        mask = mask[:, None, None]
    backend: Any = options.get("backend") or ""
    name = backend if type(backend) is str else backend.value
    refused = _unsupported(dropout_p, is_causal, attention_kwargs)
    return present.answer(query, key, value, mask, scale, name, locally, refused)


def _torch_stand_in(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    def stock() -> Tensor:
        arguments = (attn_mask, dropout_p, is_causal)
        function = _seen_by_modes if function_modes() else scaled_dot_product_attention
        return function(query, key, value, *arguments, scale=scale, enable_gqa=enable_gqa)

    if present.answer is None:
        return stock()
    refused = _unsupported(dropout_p, is_causal, None)
    tensors = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)  # torch puts heads before tokens.
    output = present.answer(*tensors, attn_mask, scale, "native", lambda: stock().transpose(1, 2), refused)
    return output.transpose(1, 2)


def _seen_by_modes(*args: Any, **kwargs: Any) -> Tensor:
    """torch's attention, for function modes, which know it by what torch's own name for it points at."""
    named = functional.scaled_dot_product_attention
    if named is scaled_dot_product_attention:
        return named(*args, **kwargs)
    if torch.compiler.is_dynamo_compiling() or present.layout is None:
        return handle_torch_function(named, args[:3], *args, **kwargs)
    functional.scaled_dot_product_attention = scaled_dot_product_attention
    try:
        return scaled_dot_product_attention(*args, **kwargs)
    finally:
        functional.scaled_dot_product_attention = named


def _unsupported(dropout_p: float, is_causal: bool, kernel_options: dict[str, Any] | None) -> str:
    if not (dropout_p or is_causal or kernel_options):
        return ""
    asked = {
        "attention dropout": dropout_p,
        "causal attention": is_causal,
        "kernel options": kernel_options,
    }
    return " and ".join([option for option, value in asked.items() if value])


@functools.cache
def call_sites(processor_class: type) -> tuple[Site, ...]:
    """Every name through which this class's `__call__`, or a function or method that it names, reaches attention."""
    classes = [vars(base) for base in processor_class.__mro__ if not base.__module__.startswith("torch.")]
    entries = [namespace[name] for name in ("__call__", "forward") for namespace in classes if name in namespace]
    functions, sites = entries[:1], []
    for function in functions:  # Both lists grow as the walk finds more.
        function = inspect.unwrap(getattr(function, "__func__", function))
        if not inspect.isfunction(function):
            continue
        namespaces: list[Any] = [function.__globals__, *classes]
        names = set(_names(function.__code__))
        for namespace in namespaces:
            for name in sorted(names.intersection(namespace)):
                found = namespace[name]
                if found is dispatch_attention_fn or found is scaled_dot_product_attention:
                    stand_in = _dispatch_stand_in if found is dispatch_attention_fn else _torch_stand_in
                    sites.append((namespace, name, stand_in))
                elif inspect.ismodule(found) and not any(vars(found) is known for known in namespaces):
                    namespaces.append(vars(found))
                elif inspect.isfunction(found) or isinstance(found, staticmethod | classmethod):
                    is_new = found not in functions and not found.__module__.startswith("torch")
                    if is_new:
                        functions.append(found)
    return tuple(site for site in sites if isinstance(site[0], dict))


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
