"""Finding the code in a model that no plan has been checked against: users' hooks, layers and processors."""

import functools
import inspect
import itertools
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

from diffusers import ModelMixin
from torch import nn

from ..compat import children_of, diffusers_hooks, forward_slots, global_torch_hooks, torch_hooks, uncompiled
from ..errors import ArgumentTypeError
from .language import Plan
from .paths import find
from .registry import is_inherited

_Code = TypeVar("_Code")
_DECLARED = "_is_tokenwise"
_LIBRARIES = frozenset({
    "accelerate", "bitsandbytes", "diffusers", "modelopt", "nunchaku", "optimum", "peft", "sdnq", "torch", "torchao",
    "transformers", __name__.partition(".")[0],
})  # fmt: skip
_USED_BY_DIFFUSERS = sys.stdlib_module_names | {"einops", "flash_attn", "numpy", "torchvision", "xformers"}
_TOKENWISE_TORCH_LAYERS = (
    nn.Linear, nn.LayerNorm, nn.RMSNorm, nn.Embedding, nn.Dropout, nn.Identity, nn.Sequential, nn.ModuleList,
    nn.ModuleDict, nn.ParameterList, nn.ParameterDict, nn.SiLU, nn.GELU, nn.ReLU, nn.LeakyReLU, nn.Mish, nn.Tanh,
    nn.Sigmoid,
)  # fmt: skip


def tokenwise(code: _Code) -> _Code:
    """Declare that code of yours treats each token alone, so that it may be given only this rank's tokens.

    Any other code of yours gets the whole tensors, which costs their transfer. A hook that is declared is also called
    only for this rank's guidance branch.

    Args:
        code: A hook or another function, or the class of a layer or a model. A subclass needs its own declaration.
            For an attention processor's class, it says that tokens meet only in its calls of diffusers'
            `dispatch_attention_fn` or torch's `scaled_dot_product_attention`.

    Returns:
        `code`, so that this can be a decorator.

    Raises:
        ArgumentTypeError: It is neither a function nor a class.

    Example:
        >>> layer.register_forward_hook(wrapper.tokenwise(lambda module, args, output: output + direction))
    """
    if isinstance(code, nn.Module) or not callable(code):
        raise ArgumentTypeError(f"tokenwise takes a function or a class, not a {type(code).__name__}.")
    setattr(getattr(code, "__func__", code), _DECLARED, True)
    return code


class ForeignCode(NamedTuple):
    """The paths of the modules that have any. "" is the model itself."""

    hooked: frozenset[str] = frozenset()  # These have hooks, around a forward that may be stock.
    replaced: frozenset[str] = frozenset()  # Their forward or their processor is foreign.

    def __bool__(self) -> bool:
        return bool(self.hooked or self.replaced)

    def __str__(self) -> str:
        paths = sorted(path or "the model itself" for path in self.hooked | self.replaced)
        return ", ".join(paths[:3]) + (f" and {len(paths) - 3} more" if len(paths) > 3 else "")

    def joined(self, *others: "ForeignCode") -> "ForeignCode":
        return ForeignCode(*(frozenset().union(*paths) for paths in zip(self, *others, strict=True)))


def foreign_code_of_model(model: nn.Module, plan: Plan, own_forward: Callable[..., Any]) -> ForeignCode:
    """`own_forward` is the one that would get the divided inputs. What stands outside it sees them whole."""
    is_hooked = _has_foreign_torch_hook(model) or any(map(foreign_name, diffusers_hooks(model).values()))
    is_replaced = any(map(foreign_name, global_torch_hooks())) or _Trust(model, plan).doubts_forward(model, own_forward)
    return ForeignCode(frozenset([""] * is_hooked), frozenset([""] * is_replaced))


def foreign_code_in_layers(model: nn.Module, plan: Plan) -> ForeignCode:
    trust, hooked, replaced = _Trust(model, plan), set[str](), set[str]()
    for path, module in itertools.islice(walk(model), 1, None):
        if _has_foreign_torch_hook(module):
            hooked.add(path)
        if any(map(foreign_name, diffusers_hooks(module).values())) or trust.doubts(module):
            replaced.add(path)
    return ForeignCode(frozenset(hooked), frozenset(replaced))


def is_foreign_processor(processor: object, model: nn.Module, plan: Plan) -> bool:
    return _Trust(model, plan).doubts_class(type(processor))


def replaced_forward(module: nn.Module) -> str:
    """The name of a foreign function that stands in for the module's forward on its instance, if any."""
    stages = [getattr(holder, name) for holder, name in forward_slots(module)] if "forward" in vars(module) else []
    return next(filter(None, (foreign_name(stage) for stage in stages if not _is_the_classes(stage, module))), "")


def foreign_name(function: Any) -> str:
    """Its name, unless it is a library's or declared. Goes by where the code is, since decorators copy names."""
    while function is not None and not _is_declared(function):
        inner = function.func if isinstance(function, functools.partial) else getattr(function, "__func__", function)
        if inner is not function:
            function = inner
        elif _home_of(inner).partition(".")[0] not in _LIBRARIES:
            return inner.__code__.co_name if inspect.isfunction(inner) else type(inner).__name__
        else:
            function = vars(inner).get("__wrapped__") if inspect.isfunction(inner) else None
    return ""


def walk(model: nn.Module, name: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Like `named_modules`, without a generator for each level."""
    waiting = [(name, model)]
    for path, module in waiting:  # The list grows.
        yield path, module
        if children := children_of(module):
            start = f"{path}." if path else ""
            waiting += [(start + key, child) for key, child in children.items() if child is not None]


class _Trust:
    """Whoever writes a plan for a model of their own has vouched for the classes of that model's package."""

    def __init__(self, model: nn.Module, plan: Plan) -> None:
        self._model, self._plan = model, plan
        self._home = "" if is_inherited(plan, model) else type(model).__module__.partition(".")[0]
        self._classes: dict[type, bool] = {}

    def doubts(self, module: nn.Module) -> bool:
        own = vars(module)
        kind: type = type(module)
        if "forward" in own and uncompiled(module) is module and replaced_forward(module):
            return True
        processor = own.get("processor") or children_of(module).get("processor")
        if self.doubts_class(kind) or (processor is not None and self.doubts_class(type(processor))):
            return True
        return (
            _may_mix_tokens(kind) and not isinstance(module, tuple(self._plan.layers)) and self._is_in_a_block(module)
        )

    def doubts_forward(self, module: nn.Module, forward: Callable[..., Any]) -> bool:
        return self.doubts_class(type(module)) or (not _is_the_classes(forward, module) and bool(foreign_name(forward)))

    def doubts_class(self, kind: type) -> bool:
        if kind not in self._classes:
            methods = [(base, method) for base in kind.__mro__[:-1] for method in _computing_methods(base)]
            self._classes[kind] = any(
                foreign_name(method) and not self._vouches_for(base, method) for base, method in methods
            )
        return self._classes[kind]

    def _vouches_for(self, owner: type, method: Any) -> bool:
        is_own = (
            _home_of(inspect.unwrap(method)) == owner.__module__ and owner.__module__.partition(".")[0] == self._home
        )
        return _is_declared(owner) or (is_own and self._home not in _LIBRARIES)

    def _is_in_a_block(self, module: nn.Module) -> bool:
        return module in self._within_blocks

    @functools.cached_property
    def _within_blocks(self) -> set[nn.Module]:
        """Elsewhere, stock models convolve and pool what is not divided."""
        blocks = [block for path in self._plan.blocks for block in find(self._model, path)]
        return {module for block in blocks for _, module in walk(block)}


def _has_foreign_torch_hook(module: nn.Module) -> bool:
    return any(foreign_name(hook) for hooks in torch_hooks(module) for hook in hooks.values())


def _computing_methods(kind: type) -> list[Any]:
    """A class's own `forward` and `__call__`, and the functions that someone may have put where those call them."""
    own = vars(kind)
    methods = [own[name] for name in ("forward", "__call__") if name in own]
    library = kind.__module__.partition(".")[0]
    if library not in _LIBRARIES:
        inherited = {name for base in kind.__mro__[1:] for name in vars(base) if not hasattr(ModelMixin, name)}
        return methods + [own[name] for name in own.keys() & inherited if inspect.isfunction(own[name])]
    if library != "diffusers":
        return methods
    for method in methods:  # The list grows.
        if inspect.isfunction(function := inspect.unwrap(method)) and _home_of(function).startswith("diffusers."):
            named = [own.get(name) or function.__globals__.get(name) for name in function.__code__.co_names]
            functions = [getattr(item, "__func__", item) for item in named]
            methods += [item for item in dict.fromkeys(filter(_may_be_a_patch, functions)) if item not in methods]
    return methods


def _may_be_a_patch(value: object) -> bool:
    """diffusers also names functions of Python's own, and of the libraries that it computes with."""
    return inspect.isfunction(value) and _home_of(value).partition(".")[0] not in _USED_BY_DIFFUSERS


@functools.cache
def _may_mix_tokens(kind: type) -> bool:
    return kind.__module__.startswith("torch.nn.") and not issubclass(kind, _TOKENWISE_TORCH_LAYERS)


def _is_declared(code: Any) -> bool:
    own = getattr(code, "__dict__", {})
    return _DECLARED in own or (not isinstance(code, type) and _DECLARED in vars(type(code)))


def _is_the_classes(stage: Any, module: nn.Module) -> bool:
    return getattr(stage, "__func__", None) is type(module).forward


def _home_of(code: Any) -> str:
    return code.__globals__.get("__name__", "") if inspect.isfunction(code) else type(code).__module__
