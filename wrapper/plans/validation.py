"""Checking that a plan fits a model, without running it."""

from collections.abc import Sequence

import diffusers
from torch import nn

from ..attention.processor import Processor, unusable_processor
from ..attention.redirect import Site, call_sites
from ..compat import diffusers_hooks, has_context_parallelism, is_attention_processor
from ..errors import PlanError, UnsupportedError
from .foreign_code import is_foreign_processor
from .language import LOCAL, Batched, OutputRule, Plan, Split
from .paths import find, forward_parameters, positional_names, takes_position

# These decide from one rank's tokens whether to skip blocks, so ranks would disagree and hang.
_UNSYNCHRONISED_CACHE_HOOKS = {"fbc_leader_block_hook": "first-block cache", "sea_cache_leader_block": "SeaCache"}
_VERSION_HINT = (
    f"If the plan is dit-wrapper's own, it does not fit diffusers {diffusers.__version__}: "
    "upgrade dit-wrapper, or install a diffusers that its README lists."
)


def validate_plan(model: nn.Module, plan: Plan) -> None:
    """Raise unless the plan fits the model as it is now."""
    for path, rules in plan.inputs.items():
        for module in _find_entry(model, "inputs", path):
            _validate_arguments(module, list(rules), f"inputs[{path!r}]")
    if isinstance(plan.guidance, Batched):
        _validate_arguments(model, plan.guidance.arguments, "guidance")
    _validate_arguments(model, plan.reads, "reads")
    validate_blocks(model, plan)
    for path in plan.outputs:
        _find_entry(model, "outputs", path)
    if all(only_splits(rule) for rule in plan.outputs.values()):
        raise PlanError("The plan's outputs gather nothing, so each rank would return only its part. Add a Gather.")
    _validate_attention(model, plan)
    _refuse_unsynchronised_caches(model)


def validate_blocks(model: nn.Module, plan: Plan) -> None:
    for path, blocks in plan.blocks.items():
        for block in _find_entry(model, "blocks", path):
            names = [name for name in (*blocks.returns, blocks.mask, blocks.main) if name]
            _validate_arguments(block, names, f"blocks[{path!r}]")


def token_mixing_hook(model: nn.Module) -> str:
    """The name of a hook of diffusers' on the model that needs all tokens, if there is one."""
    for module in model.modules():
        for hook in diffusers_hooks(module).values():
            # The first blurs queries over the image. Layer skipping's dropout draws a number for each token.
            if type(hook).__name__ == "SmoothedEnergyGuidanceHook" or 0 < getattr(hook, "dropout", 0) < 1:
                return type(hook).__name__
    return ""


def only_splits(rule: OutputRule) -> bool:
    items = rule if isinstance(rule, tuple) else (rule,)
    return all(isinstance(item, Split) for item in items)


def processor_sites(processor: Processor, model: nn.Module, plan: Plan) -> tuple[Site, ...]:
    """The names to redirect for this processor. Raises if it cannot be made parallel, and will not run whole."""
    for base in type(processor).__mro__:
        if base.__name__ in plan.refused_processors:
            remedy = plan.refused_processors[base.__name__]
            raise UnsupportedError(f"The attention processor {base.__name__} cannot be made parallel. {remedy}")
    if has_context_parallelism(processor):
        raise UnsupportedError(
            "This model already uses diffusers' own context parallelism. Leave out enable_parallelism()."
        )
    # A processor may hand the work to another that it keeps.
    inner = filter(is_attention_processor, getattr(processor, "__dict__", {}).values())
    sites = tuple(site for candidate in (processor, *inner) for site in call_sites(candidate.__class__))  # type: ignore[arg-type]
    if not sites and not is_foreign_processor(processor, model, plan):
        raise unusable_processor(processor)
    return sites


def _validate_attention(model: nn.Module, plan: Plan) -> None:
    covered = set()
    for path, rule in plan.attention.items():
        for module in _find_entry(model, "attention", path):
            covered.add(module)
            if rule is LOCAL:
                continue
            if not hasattr(module, "processor"):
                raise PlanError(
                    f"The plan's attention[{path!r}] names a {type(module).__name__}, which has no processor."
                )
            processor_sites(module.processor, model, plan)  # type: ignore[arg-type]
    for path, module in model.named_modules():
        if hasattr(module, "processor") and module not in covered:
            raise PlanError(
                f"The plan's attention has no entry for {path!r}, which would attend only within one rank's tokens. "
                "Add Attend(...) for it, or LOCAL if its keys are never divided."
            )


def _refuse_unsynchronised_caches(model: nn.Module) -> None:
    for module in model.modules():
        for hook in _UNSYNCHRONISED_CACHE_HOOKS.keys() & diffusers_hooks(module).keys():
            raise UnsupportedError(
                f"diffusers' {_UNSYNCHRONISED_CACHE_HOOKS[hook]} decides from one rank's tokens, so the ranks would "
                "skip different blocks and hang. Call disable_cache() on the transformer, and use "
                "wrapper.enable_cache(pipe, wrapper.FirstBlockCache())."
            )


def _find_entry(model: nn.Module, section: str, path: str) -> list[nn.Module]:
    try:
        return find(model, path)
    except AttributeError as error:
        raise PlanError(
            f"The plan's {section}[{path!r}] names no module of {type(model).__name__}: {error}. {_VERSION_HINT}"
        ) from None


def _validate_arguments(module: nn.Module, names: Sequence[str | int], entry: str) -> None:
    # A subclass may leave out arguments of the class that the plan was written for.
    known = {name for parameters in forward_parameters(module) for name in parameters}
    for name in names:
        if not (takes_position(module, name) if isinstance(name, int) else name in known):
            raise PlanError(
                f"The plan's {entry} names the argument {name!r}, but {type(module).__name__}.forward takes "
                f"{', '.join(positional_names(module)) or 'no argument by name. Give its position'}. {_VERSION_HINT}"
            )
