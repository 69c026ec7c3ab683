"""A plan bound to one model's modules.

Paths are followed, the plan is checked and the processors are made once, and again only when the model has changed.
Each forward attaches the hooks and takes them off, which takes a few dictionary entries a block. Between forwards the
modules are stock, so that users and diffusers can change them freely, and two models may share some.
"""

import sys
from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from torch import nn

from ..attention.present import present
from ..attention.processor import ParallelProcessor, parallel_class_for
from ..attention.redirect import Site, redirected
from ..compat import CHECKPOINT_FUNCTION, children_of, has_library_hooks
from ..distributed.layout import Layout
from ..plans.foreign_code import walk
from ..plans.language import LOCAL, Arguments, LayerRule, OutputRule, Plan, Rule
from ..plans.local_attention import doubtful_local_attention, refuse_divided_keys
from ..plans.paths import find, name_at, positional_names
from ..plans.sizes import workload_of
from ..plans.validation import processor_sites, token_mixing_hook, validate_plan
from .hooks import Call, Hook, around, attached, replacing_methods


class _InputRule(NamedTuple):
    name: str
    position: int  # among the positional arguments; beyond them all if the argument can only be named
    entry: str
    rule: Rule


class Binding:
    """It refers to the model's children, but not to the model, which owns it."""

    def __init__(self, model: nn.Module, plan: Plan) -> None:
        validate_plan(model, plan)
        self.plan = plan
        self._structure = _Structure(model)
        self._own_inputs = _input_rules(model, "", plan.inputs.get("", {}))
        self._inputs = [
            (module, _input_rules(module, path, rules))
            for path, rules in plan.inputs.items()
            if path
            for module in find(model, path)
        ]
        self._outputs = [
            (module, f"outputs[{path!r}]", rule)
            for path, rule in plan.outputs.items()
            if path
            for module in find(model, path)
        ]
        ruled = {module for module, *_ in (*self._inputs, *self._outputs)}
        self.paths_with_rules = [path for path, module in walk(model) if module in ruled]
        self.mixing_hook = token_mixing_hook(model)
        self.workload = None if plan.lanes is None else workload_of(model, plan)
        self.tokenless = [layer for path in plan.tokenless for layer in find(model, path)]
        self.has_library_hooks = any(has_library_hooks(module) for path, module in walk(model) if path)
        # Whatever may be compiled in place.
        self.blocks = [block for child in model.children() if isinstance(child, nn.ModuleList) for block in child]
        self._doubtful = list(doubtful_local_attention(model, plan))
        self._is_checked = False
        self._joint_runs = frozenset(
            getattr(rule, "segments", ()) for rule in (*plan.attention.values(), *plan.blocks.values())
        )
        self._layers: list[tuple[nn.Module, LayerRule]] = [
            (layer, rule) for kind, rule in plan.layers.items() for layer in model.modules() if isinstance(layer, kind)
        ]
        self._processors: list[tuple[nn.Module, ParallelProcessor]] = []
        self._sites: dict[tuple[int, str], Site] = {}
        for path, rule in plan.attention.items():
            if rule is LOCAL:
                continue
            for module in find(model, path):
                stock: Any = module.processor
                if not (sites := processor_sites(stock, model, plan)):  # It is foreign, and gets the whole tensors.
                    continue
                self._processors.append(
                    (module, parallel_class_for(stock.__class__)(stock, rule, f"attention[{path!r}]"))
                )
                self._sites.update({(id(site[0]), site[1]): site for site in sites})

    def fits(self, plan: Plan) -> bool:
        """Whether this is `plan`, and the model still has the modules, processors and hooks that it was bound to."""
        return plan is self.plan and self._structure.is_unchanged()

    def prepare(self, model: nn.Module, arguments: Arguments, layout: Layout) -> None:
        layout.joint_runs = self._joint_runs
        if self.plan.check is not None and not self._is_checked:
            self.plan.check(model)
            self._is_checked = True
        if self.plan.prepare is not None:
            self.plan.prepare(model, arguments, layout)

    def split_inputs(self, arguments: Arguments, layout: Layout) -> None:
        """Apply the rules for the model's own arguments, in place."""
        for name, _, entry, rule in self._own_inputs:
            if arguments.get(name) is not None:
                layout.entry = entry
                arguments[name] = rule(arguments[name], layout)

    def gather_output(self, output: Any, layout: Layout) -> Any:
        """Apply the rule for the model's own output."""
        rule = self.plan.outputs.get("")
        return output if rule is None else _apply_output_rule("outputs['']", rule, layout, output)

    @contextmanager
    def attached(self, model: nn.Module, layout: Layout, whole: Container[nn.Module] = ()) -> Iterator[None]:
        """While this lasts, the stock forward runs on this rank's tokens, but for the attention layers in `whole`."""
        with redirected(self._sites), attached(self._hooks(model, layout, whole)):
            yield

    def _hooks(self, model: nn.Module, layout: Layout, whole: Container[nn.Module]) -> Iterator[Hook]:
        yield vars(present), "layout", layout
        for module, rules in self._inputs:
            yield around(module, _with_inputs, rules)
        for module, entry, rule in self._outputs:
            yield around(module, _with_output, entry, rule)
        for attention in self._doubtful:
            yield around(attention.module, refuse_divided_keys, attention)
        for layer, layer_rule in self._layers:
            yield from replacing_methods(layer, layer_rule(layer, layout))
        for module, processor in self._processors:
            if module not in whole:
                yield vars(module), "processor", processor
        if (checkpoint := vars(model).get(CHECKPOINT_FUNCTION)) is not None:
            yield vars(model), CHECKPOINT_FUNCTION, partial(self._checkpoint, checkpoint, model, layout)

    def _checkpoint(self, checkpoint: Call, model: nn.Module, layout: Layout, block: nn.Module, *args: Any) -> Any:
        """A checkpointed block runs again in backward, after the hooks are gone. Bring them back for it."""
        before = layout.snapshot()
        has_run = False

        def run_block(*args: Any) -> Any:
            nonlocal has_run
            if not has_run:
                has_run = True
                return block(*args)
            with self.attached(model, before.snapshot()):
                return block(*args)

        return checkpoint(run_block, *args)


class _Structure:
    """What a binding depends on. Looking at it again must cost next to nothing, since every forward does."""

    def __init__(self, model: nn.Module) -> None:
        self._parents = [module for module in model.modules() if module is not model and children_of(module)]
        self._children = [children_of(module) for module in (model, *self._parents)]
        self._leaves = [vars(module) for module in model.modules() if not children_of(module)]
        self._children_then = [dict(children) for children in self._children]
        self._traits_then = self._traits()

    def is_unchanged(self) -> bool:
        return self._children == self._children_then and self._traits() == self._traits_then

    def _traits(self) -> tuple[list[tuple[type, object, object]], list[object]]:
        parents = [
            (type(module), module.__dict__.get("processor"), module.__dict__.get("forward")) for module in self._parents
        ]
        return parents, [leaf.get("forward") for leaf in self._leaves]


def _input_rules(module: nn.Module, path: str, rules: Mapping[Any, Rule]) -> tuple[_InputRule, ...]:
    names, bound = positional_names(module), []
    for key, rule in rules.items():
        if isinstance(key, int):
            name, position = name_at(module, key), key
        else:
            name, position = key, names.index(key) if key in names else sys.maxsize
        bound.append(_InputRule(name, position, f"inputs[{path!r}][{name!r}]", rule))
    return tuple(bound)


def _with_inputs(rules: tuple[_InputRule, ...], call: Call, /, *args: Any, **kwargs: Any) -> Any:
    if (layout := present.layout) is None:
        return call(*args, **kwargs)
    # Each argument is passed on as it came: other people's hooks and decorators care how.
    positional = list(args)
    for name, position, entry, rule in rules:
        layout.entry = entry
        if position < len(positional):
            if positional[position] is not None:
                positional[position] = rule(positional[position], layout)
        elif kwargs.get(name) is not None:
            kwargs[name] = rule(kwargs[name], layout)
    return call(*positional, **kwargs)


def _with_output(entry: str, rule: OutputRule, call: Call, /, *args: Any, **kwargs: Any) -> Any:
    output, layout = call(*args, **kwargs), present.layout
    return output if layout is None else _apply_output_rule(entry, rule, layout, output)


def _apply_output_rule(entry: str, rule: OutputRule, layout: Layout, output: Any) -> Any:
    layout.entry = entry
    if isinstance(rule, tuple):
        return tuple([item_rule(item, layout) for item_rule, item in zip(rule, output, strict=True)])
    return rule(output, layout)
