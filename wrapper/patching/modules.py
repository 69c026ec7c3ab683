"""Finding the modules and arguments that a plan names, and checking a model against its plan."""

import functools
import inspect
import itertools
from typing import Any

import diffusers
from torch import nn

from wrapper.attention.processor import unusable_processor
from wrapper.attention.redirect import Site, call_sites
from wrapper.patching.patches import uncompiled
from wrapper.patching.plan import LOCAL, Batched, Plan, Split

# These decide from one rank's tokens whether to skip blocks, so ranks would disagree and hang.
_UNSYNCHRONISED_CACHE_HOOKS = {"fbc_leader_block_hook": "first-block cache", "sea_cache_leader_block": "SeaCache"}
_VERSION_HINT = (
    f"If the plan is dit-wrapper's own, it does not fit diffusers {diffusers.__version__}: "
    "upgrade dit-wrapper, or install a diffusers that its README lists."
)


def find(model: nn.Module, path: str) -> list[nn.Module]:
    """The modules at `path`. An empty list or an attribute that is None gives none, and a missing attribute raises."""
    modules: list[Any] = [model]
    for step, following in itertools.pairwise([*path.split("."), ""] if path else []):
        if step == "*":
            modules = [child for module in modules for child in module.children()]
        elif step == "**":
            modules = [child for module in modules for child in module.modules() if following in child._modules]
        elif step == "-1":
            modules = [child for module in modules for child in list(module.children())[-1:]]
        else:
            modules = [child for module in modules if (child := getattr(module, step)) is not None]
    return modules


def forward_parameters(module: nn.Module) -> tuple[tuple[str, ...], ...]:
    """The parameter names of each `forward` that the module's class has or inherits, its own first."""
    return _forward_parameters(uncompiled(module).__class__)


@functools.cache
def _forward_parameters(module_class: type) -> tuple[tuple[str, ...], ...]:
    forwards = [vars(base)["forward"] for base in module_class.__mro__ if "forward" in vars(base)]
    signatures = [list(inspect.signature(forward).parameters.values())[1:] for forward in forwards]
    return tuple(
        tuple(parameter.name for parameter in parameters)
        for parameters in signatures
        if not any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters)
    )


def positional_names(module: nn.Module) -> tuple[str, ...]:
    return next(iter(forward_parameters(module)), ())


def processor_sites(processor: Any, plan: Plan) -> tuple[Site, ...]:
    """The names to redirect for this processor. Raises if it cannot be made parallel."""
    for base in type(processor).__mro__:
        if base.__name__ in plan.refused_processors:
            remedy = plan.refused_processors[base.__name__]
            raise ValueError(f"The attention processor {base.__name__} cannot be made parallel. {remedy}")
    if getattr(processor, "_parallel_config", None) is not None:
        raise ValueError("This model already uses diffusers' own context parallelism. Leave out enable_parallelism().")
    # A processor may hand the work to another that it keeps.
    inner = [value for value in getattr(processor, "__dict__", {}).values() if hasattr(value, "_attention_backend")]
    sites = tuple(site for candidate in (processor, *inner) for site in call_sites(candidate.__class__))
    if not sites:
        raise unusable_processor(processor)
    return sites


def check_plan(model: nn.Module, plan: Plan) -> None:
    """Raise unless the plan fits the model as it is now."""
    for path, rules in plan.inputs.items():
        for module in _find_entry(model, "inputs", path):
            _check_arguments(module, list(rules), f"inputs[{path!r}]")
    if isinstance(plan.guidance, Batched):
        _check_arguments(model, list(plan.guidance.arguments), "guidance")
    _check_arguments(model, list(plan.reads), "reads")
    check_blocks(model, plan)
    for path in plan.outputs:
        _find_entry(model, "outputs", path)
    items = [rules if isinstance(rules, tuple) else (rules,) for rules in plan.outputs.values()]
    if all(isinstance(rule, Split) for rules in items for rule in rules):
        raise ValueError("The plan's outputs gather nothing, so each rank would return only its part. Add a Gather.")

    covered = set()
    for path, rule in plan.attention.items():
        for module in _find_entry(model, "attention", path):
            covered.add(module)
            if rule is LOCAL:
                continue
            if not hasattr(module, "processor"):
                kind = type(module).__name__
                raise ValueError(f"The plan's attention[{path!r}] names a {kind}, which has no processor.")
            processor_sites(module.processor, plan)
    for path, module in model.named_modules():
        if hasattr(module, "processor") and module not in covered:
            raise ValueError(
                f"The plan's attention has no entry for {path!r}, which would attend only within one rank's tokens. "
                "Add Attend(...) for it, or LOCAL if its keys are never divided."
            )
        for hook in _UNSYNCHRONISED_CACHE_HOOKS.keys() & getattr(vars(module).get("_diffusers_hook"), "hooks", ()):
            raise ValueError(
                f"diffusers' {_UNSYNCHRONISED_CACHE_HOOKS[hook]} decides from one rank's tokens, so the ranks would "
                "skip different blocks and hang. Call disable_cache() on the transformer, and use "
                "wrapper.enable_cache(pipe, wrapper.FirstBlockCache())."
            )


def check_blocks(model: nn.Module, plan: Plan) -> None:
    for path, blocks in plan.blocks.items():
        for block in _find_entry(model, "blocks", path):
            _check_arguments(block, [name for name in (*blocks.returns, blocks.mask) if name], f"blocks[{path!r}]")


def _find_entry(model: nn.Module, section: str, path: str) -> list[nn.Module]:
    try:
        return find(model, path)
    except AttributeError as error:
        raise ValueError(
            f"The plan's {section}[{path!r}] names no module of {type(model).__name__}: {error}. {_VERSION_HINT}"
        ) from None


def _check_arguments(module: nn.Module, names: list[str | int], entry: str) -> None:
    # A subclass may leave out arguments of the class that the plan was written for.
    known = {name for parameters in forward_parameters(module) for name in parameters}
    for name in names:
        if name not in known and name not in range(len(positional_names(module))):
            raise ValueError(
                f"The plan's {entry} names the argument {name!r}, but {type(module).__name__}.forward takes "
                f"{', '.join(positional_names(module))}. {_VERSION_HINT}"
            )
