"""Forwards that users put in place of a model's own, and torch function modes around attention."""

import functools
from contextlib import ExitStack
from types import MethodType
from unittest.mock import patch

import diffusers
import pytest
import torch
from diffusers.hooks import LayerSkipConfig, apply_layer_skip
from diffusers.models.modeling_outputs import Transformer2DModelOutput
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

import wrapper
from harness import ranks as rank_process
from harness.tensors import distance
from tests.parity import TOLERANCE, assert_exact, build, call, compare, error_of, outcome, result_of, stock_call
from tests.tiny.qwen import embeddings

MODEL = diffusers.FluxTransformer2DModel


def reusing_a_residual(self, hidden_states, encoder_hidden_states, timestep, pooled_projections, **kwargs):
    """Like TeaCache's script: it counts its calls, and skips all blocks in some."""
    self.count = getattr(self, "count", 0) + 1
    tokens, text = self.x_embedder(hidden_states), self.context_embedder(encoder_hidden_states)
    time = self.time_text_embed(1000 * timestep, 1000 * timestep, pooled_projections)
    if self.count > 1 and self.decides_to_skip():
        tokens = tokens + self.residual
    else:
        before = tokens
        for block in (*self.transformer_blocks, *self.single_transformer_blocks):
            text, tokens = block(tokens, text, time)
        self.residual = tokens - before
    return Transformer2DModelOutput(self.proj_out(tokens))


class Reusing(MODEL):
    def forward(self, *args, **kwargs):
        return reusing_a_residual(self, *args, **kwargs)


def _replace(model, where, forward, undo):
    if where == "class":
        disguised = functools.wraps(MODEL.forward)(lambda *args, **kwargs: forward(*args, **kwargs))
        undo.enter_context(patch.object(MODEL, "forward", disguised))
    elif where == "instance":
        model.forward = MethodType(forward, model)
    else:
        model.__class__ = Reusing


@pytest.mark.parametrize("layout", ["U2", "C2"])
def test_a_forward_that_skips_blocks_runs_whole_or_is_refused(ranks, layout):
    for distances, bypassing, uneven, recovered in ranks.run(layout, _skipping):
        assert max(distances) < TOLERANCE
        assert "wrapper.enable_cache" in bypassing and "The ranks disagree" in uneven
        assert_exact([[recovered]], layout)


def _skipping():
    def result(where, wrap_at=None, skips=True):
        pipe = build("flux")
        pipe.transformer.decides_to_skip = lambda: skips
        with ExitStack() as undo:
            steps = [functools.partial(_replace, pipe.transformer, where, reusing_a_residual, undo)]
            if wrap_at is not None:
                steps.insert(wrap_at, functools.partial(wrapper.parallelize, pipe))
            for step in steps:
                step()
            return result_of("flux", pipe)

    cases = [("class", 0), ("class", 1), ("instance", 1), ("subclass", 1)]
    return (
        [distance(result(where, wrap_at), result(where)) for where, wrap_at in cases],
        error_of(result, "instance", 0),
        error_of(result, "subclass", 1, skips=rank_process.world.rank == 0),
        compare("flux", build("flux"), wrapper.parallelize(build("flux"))),
    )


@pytest.mark.parametrize("layout", ["C2"])
@pytest.mark.parametrize("before", [True, False])
@pytest.mark.parametrize("name", ["flux", "wan"])
def test_a_forward_that_counts_and_calls_the_one_before_is_exact(ranks, layout, name, before):
    """One that was there before wrapping would get shards, so it runs whole."""
    assert_exact(ranks.run(layout, _counting, name, before), None if before else layout)


def _counting(name, before):
    def count(pipe):
        forward, calls = pipe.transformer.forward, []

        def counting(*args, **kwargs):
            calls.append(None)
            return (forward(*args, **kwargs)[0] * (1 + 0.1 * len(calls)),)

        pipe.transformer.forward = counting
        return pipe

    wrapped = wrapper.parallelize(count(build(name))) if before else count(wrapper.parallelize(build(name)))
    return [compare(name, count(build(name)), wrapped)]


SKIPPED = {
    "qwen": "transformer_blocks",
    "zimage": "layers",
    "sdxl": "mid_block.attentions.0.transformer_blocks",
}


@pytest.mark.parametrize("layout", ["R2", "U3"])
@pytest.mark.parametrize("name", SKIPPED)
def test_skipped_attention_scores(ranks, layout, name):
    for wrapped, effect in ranks.run(layout, _skip_scores, name):
        assert wrapped.distance < TOLERANCE < effect / 10 and wrapped.work < 0.75


def _skip_scores(name, is_compiled=False):
    def skipping():
        pipe = build(name)
        config = LayerSkipConfig([0], SKIPPED[name], skip_attention=False, skip_attention_scores=True, skip_ff=False)
        apply_layer_skip(pipe.unet if name == "sdxl" else pipe.transformer, config)
        return pipe

    stock, pipe = call(name, skipping(), grid=(7, 3)), wrapper.parallelize(skipping())
    if is_compiled:
        torch._dynamo.reset()
        pipe.transformer.compile_repeated_blocks(backend="eager")
    # Counting the tokens would have each block compiled anew.
    wrapped = (result_of(name, pipe, grid=(7, 3)), stock[1]) if is_compiled else call(name, pipe, grid=(7, 3))
    return outcome(wrapped, stock), distance(stock[0], stock_call(name, grid=(7, 3))[0])


@pytest.mark.parametrize("layout", ["R2"])
def test_skipped_attention_scores_in_compiled_blocks(ranks, layout):
    for wrapped, effect in ranks.run(layout, _skip_scores_compiled):
        assert wrapped.distance < TOLERANCE < effect / 10


@rank_process.untraced()
def _skip_scores_compiled():
    return _skip_scores("qwen", is_compiled=True)


class RollsTheValues(TorchFunctionMode):
    """Its result depends on all tokens and on their order, and it knows attention by a name that it has imported."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if function is scaled_dot_product_attention and "value" in kwargs:
            kwargs["value"] = kwargs["value"].roll(1, 2)
        elif function is scaled_dot_product_attention:
            args = (*args[:2], args[2].roll(1, 2), *args[3:])
        return function(*args, **kwargs)


@pytest.mark.parametrize("layout", ["U2"])
@pytest.mark.parametrize("name", ["qwen", "sd"])
def test_any_function_mode_sees_whole_attention_but_a_default_device_costs_nothing(ranks, layout, name):
    for wrapped, effect, description, on_a_device in ranks.run(layout, _within_modes, name):
        assert wrapped.distance < TOLERANCE < effect / 10
        assert "within RollsTheValues is computed whole" in description and "computed whole" not in on_a_device


def _within_modes(name):
    pipe, changes = wrapper.parallelize(build(name)), embeddings([8, 3], [2, 8]) if name == "qwen" else {}
    with RollsTheValues():
        stock = call(name, build(name), **changes)
        wrapped = outcome(call(name, pipe, **changes), stock)
    description = wrapper.describe(pipe)
    with torch.device("cpu"):
        result_of(name, pipe)
    return wrapped, distance(stock[0], stock_call(name, **changes)[0]), description, wrapper.describe(pipe)
