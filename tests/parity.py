"""Comparing a wrapped pipeline with the stock one, on a rank."""

from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch.utils._pytree import tree_map_only

import wrapper
from harness import ranks
from harness.tensors import distance
from tests.tiny import CASES
from wrapper.distributed.mesh import current_mesh

TOLERANCE = 1e-5


@dataclass
class Outcome:
    distance: float  # from the stock result, as relative L2
    work: float  # the tokens that this rank put through attention layers, over the stock pipeline's
    passes: float  # the same for the number of times that an attention layer ran


@contextmanager
def counting_tokens(pipe):
    """A list that gets the number of tokens in each call of an attention layer. It checks what really ran."""
    counts = []

    @wrapper.tokenwise
    def count(module, args, kwargs):
        if len(args) > 1 and args[0].ndim == 2:  # Cosmos 3 has text and media, with no batch axis.
            return counts.append(len(args[0]) + len(args[1]))
        streams = [args[0] if args else kwargs["hidden_states"], kwargs.get("encoder_hidden_states")]
        streams = streams[:1] if hasattr(pipe, "unet") else streams  # A UNet's text is only ever attended to.
        counts.append(sum(stream.shape[0] * stream.shape[1] for stream in streams if stream is not None))

    models = [getattr(pipe, name, None) for name in ("transformer", "transformer_2", "unet", "controlnet")]
    layers = {
        layer for model in models if model is not None for layer in model.modules() if hasattr(layer, "processor")
    }
    handles = [layer.register_forward_pre_hook(count, with_kwargs=True) for layer in layers]
    try:
        yield counts
    finally:
        for handle in handles:
            handle.remove()


def on_device(value):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(ranks.world.device), value)


def build(name, **settings):
    pipe = CASES[name].build(**settings)
    return pipe if ranks.world.device.type == "cpu" else pipe.to(ranks.world.device)


def result_of(name, pipe, **changes):
    """The result of the case's call. Each replica gets a seed of its own."""
    changes.setdefault("seed", 1 + ranks.world.replica)
    torch.manual_seed(ranks.world.replica)  # A few pipelines draw from the global state even with a generator.
    return pipe(**on_device(CASES[name].call_arguments(pipe, **changes)))[0]


def call(name, pipe, **changes):
    """That result, and the token counts."""
    with counting_tokens(pipe) as counts:
        return result_of(name, pipe, **changes), counts


@ranks.once
def stock_call(name, settings=None, **changes):
    """That call on a pipeline that was never wrapped."""
    return call(name, build(name, **settings or {}), **changes)


def outcome(wrapped_call, stock_call):
    (actual, counts), (expected, stock_counts) = wrapped_call, stock_call
    return Outcome(distance(actual, expected), sum(counts) / sum(stock_counts), len(counts) / len(stock_counts))


def compare(name, stock, wrapped, **changes):
    return outcome(call(name, wrapped, **changes), call(name, stock, **changes))


def parity(name, calls=({},), wrap=None, exchanges=(), **settings):
    """Compare a wrapped pipeline with the stock one over `calls`, each of which changes the case's arguments.

    Each call is made under each of `exchanges`, or else under the schedule of the test's layout.
    """
    pipe = build(name, **settings)
    stock_calls = [stock_call(name, settings or None, **changes) for changes in calls]
    assert (wrap or wrapper.parallelize)(pipe) is pipe
    outcomes = []
    for changes, stock in zip(calls, stock_calls, strict=True):
        for exchange in exchanges or [current_mesh().replica_grid.exchange]:
            with insisting_on(exchange):
                outcomes.append(outcome(call(name, pipe, **changes), stock))
    return outcomes


@contextmanager
def insisting_on(exchange):
    before = current_mesh().replica_grid.exchange
    current_mesh().choose_exchange(exchange)
    try:
        yield
    finally:
        current_mesh().choose_exchange(before)


def forward_arguments(name, pipe, model=None, **changes):
    """The arguments of the first forward that the stock pipeline makes."""
    seen = []
    model = model or pipe.transformer
    handle = model.register_forward_pre_hook(wrapper.tokenwise(lambda _, *given: seen.append(given)), with_kwargs=True)
    call(name, pipe, **changes)
    handle.remove()
    return seen[0]


def assert_exact(results, layout=None, slack=1.25):
    """Every rank has the stock result and, if `layout` is given, did only about its share of the work."""
    for rank, outcomes in enumerate(results):
        for index, outcome in enumerate(outcomes):
            assert outcome.distance < TOLERANCE, (rank, index, outcome)
            if layout is not None:
                assert 0 < outcome.work <= slack / ranks.replica_size(layout), (rank, index, outcome)
                # On few ranks, a wide slack would admit a wrapper that does nothing.
                assert outcome.work < 1 or ranks.replica_size(layout) == 1, (rank, index, outcome)


def error_of(function, *args, **kwargs):
    """The message that the call raises."""
    try:
        function(*args, **kwargs)
    except (ValueError, TypeError, RuntimeError) as error:
        return str(error)
    raise AssertionError(f"{function} did not raise")
