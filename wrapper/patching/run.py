"""Applying a plan for the length of one forward.

Modules and processors are looked up anew each time, and left as they were found. So whatever users change between
forwards (LoRA layers, processors, compiled blocks) is picked up, and modules that two models share need no care.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from torch import nn

from wrapper.attention.processor import parallel_processor
from wrapper.distributed.layout import Layout
from wrapper.patching.modules import find, positional_names, processor_sites
from wrapper.patching.patches import Call, Patch, applied, around, replacing_methods
from wrapper.patching.plan import LOCAL, Arguments, Plan, Rule


def plan_patches(model: nn.Module, plan: Plan, layout: Layout) -> Iterator[Patch]:
    """Everything that makes the stock forward run on this rank's tokens, but for the rules on the model itself."""
    for path, rules in plan.inputs.items():
        for module in find(model, path) if path else ():
            yield around(module, partial(_with_inputs, path, rules, positional_names(module), layout))
    for path, rule in plan.outputs.items():
        for module in find(model, path) if path else ():
            yield around(module, partial(_with_output, path, rule, layout))
    for layer, (kind, layer_rule) in itertools.product(model.modules() if plan.layers else (), plan.layers.items()):
        if isinstance(layer, kind):
            yield from replacing_methods(layer, layer_rule(layer, layout))
    sites = {}
    for path, attention_rule in plan.attention.items():
        for module in find(model, path) if attention_rule is not LOCAL else ():
            sites.update({(id(site[0]), site[1]): site for site in processor_sites(module.processor, plan)})
            processor = parallel_processor(module.processor, attention_rule, f"attention[{path!r}]", layout)
            yield vars(module), "processor", processor
    yield from sites.values()
    if (checkpoint := getattr(model, "_gradient_checkpointing_func", None)) is not None:
        yield vars(model), "_gradient_checkpointing_func", partial(_checkpoint, checkpoint, model, plan, layout)


def apply_input_rules(
    path: str, rules: Mapping[Any, Rule], names: tuple[str, ...], arguments: Arguments, layout: Layout
) -> None:
    for key, rule in rules.items():
        name = names[key] if isinstance(key, int) else key
        if arguments.get(name) is not None:
            layout.entry = f"inputs[{path!r}][{name!r}]"
            arguments[name] = rule(arguments[name], layout)


def apply_output_rule(path: str, rule: Rule | tuple[Rule, ...], output: Any, layout: Layout) -> Any:
    layout.entry = f"outputs[{path!r}]"
    if isinstance(rule, tuple):
        return tuple([item_rule(item, layout) for item_rule, item in zip(rule, output, strict=True)])
    return rule(output, layout)


def bind(names: tuple[str, ...], args: tuple[Any, ...], kwargs: Arguments) -> Arguments:
    return {**dict(zip(names[: len(args)], args, strict=True)), **kwargs}


def unbind(arguments: Arguments, positional: int) -> tuple[list[Any], Arguments]:
    """Undo `bind`. Other people's hooks and decorators care how an argument was passed."""
    items = list(arguments.items())
    return [value for _, value in items[:positional]], dict(items[positional:])


def _with_inputs(
    path: str, rules: Any, names: tuple[str, ...], layout: Layout, call: Call, /, *args: Any, **kwargs: Any
) -> Any:
    arguments = bind(names, args, kwargs)
    apply_input_rules(path, rules, names, arguments, layout)
    positional, keywords = unbind(arguments, len(args))
    return call(*positional, **keywords)


def _with_output(path: str, rule: Any, layout: Layout, call: Call, /, *args: Any, **kwargs: Any) -> Any:
    return apply_output_rule(path, rule, call(*args, **kwargs), layout)


def _checkpoint(
    checkpoint: Callable[..., Any], model: nn.Module, plan: Plan, layout: Layout, block: nn.Module, *args: Any
) -> Any:
    """A checkpointed block runs again in backward, after the patches are gone. Bring them back for it."""
    before = layout.snapshot()
    runs: list[None] = []

    def run_block(*args: Any) -> Any:
        runs.append(None)
        with applied(plan_patches(model, plan, before.snapshot()) if len(runs) > 1 else ()):
            return block(*args)

    return checkpoint(run_block, *args)
