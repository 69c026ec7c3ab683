"""Memory is freed when its last user is done with it, and does not wait for the garbage collector."""

import gc
import weakref
from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch

import wrapper
from tests.parity import assert_exact, build, compare, result_of
from wrapper.attention import kernels
from wrapper.costs import EXCHANGES
from wrapper.distributed.collectives import Route
from wrapper.sdxl.sdxl_xfuser import parallelize_unet


@contextmanager
def collector_off():
    gc.collect()
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def count_tensors():
    return sum(type(item) is torch.Tensor for item in gc.get_objects())


@pytest.mark.parametrize("layout", ["U2", "R2"])
@pytest.mark.parametrize("exchange", EXCHANGES)
def test_an_attentions_values_are_gone_before_the_next(ranks, layout, exchange):
    ranks.exchange = exchange
    assert ranks.run(layout, _most_values_alive) == [2 if exchange == "lanes" else 1] * 2


@collector_off()
def _most_values_alive():
    pipe, values, alive = wrapper.parallelize(build("flux")), [], []

    @wrapper.tokenwise
    def note(layer, args, output):
        values.append(weakref.ref(output.untyped_storage()))
        alive.append(sum(value() is not None for value in values))

    for name, layer in pipe.transformer.named_modules():
        if name.endswith("to_v"):
            layer.register_forward_hook(note)
    result_of("flux", pipe)
    return max(alive)


def _with_a_cache_and_the_vae(pipe):
    wrapper.enable_cache(wrapper.parallelize_vae(wrapper.parallelize(pipe)), wrapper.TaylorSeer(warmup_steps=1))


def _stale(pipe):
    parallelize_unet(pipe, "corrected_async_gn", warmup_steps=1)


@pytest.mark.parametrize("layout", ["U2", "C2"])
@pytest.mark.parametrize(
    ("name", "wrap"), [("zimage", _with_a_cache_and_the_vae), ("sd", _stale), ("flux", wrapper.parallelize)]
)
def test_deleting_a_pipeline_frees_whatever_it_frees_unwrapped(ranks, layout, name, wrap):
    for stock, wrapped in ranks.run(layout, _survivors, name, wrap):
        assert wrapped == stock and "pipeline" not in wrapped
        assert name == "flux" or not wrapped  # diffusers' own `cache_context` ties FLUX's transformer to itself.


@collector_off()
def _survivors(name, wrap):
    def survivors(wrap):
        pipe = build(name)
        wrap(pipe)
        result_of(name, pipe, output_type="pt")
        models = {key: model for key, model in pipe.components.items() if isinstance(model, torch.nn.Module)}
        references = {key: [weakref.ref(weight) for weight in model.parameters()] for key, model in models.items()}
        references["pipeline"] = [weakref.ref(pipe)]
        del pipe, models
        return {key for key, items in references.items() if any(item() is not None for item in items)}

    return survivors(lambda pipe: None), survivors(wrap)


@pytest.mark.parametrize("layout", ["U2", "R2"])
@pytest.mark.parametrize("exchange", EXCHANGES)
def test_a_call_that_fails_inside_attention_leaves_no_transfer_behind(ranks, layout, exchange):
    ranks.exchange = exchange
    for started, alive, recovered in ranks.run(layout, _fail_inside_attention):
        assert started > 0 and alive == 0
        assert_exact([[recovered]], layout)


@collector_off()
def _fail_inside_attention():
    pipe, buffers, launch = wrapper.parallelize(build("flux")), [], Route._launch

    def noting_launch(route, tensor, options):
        transfer = launch(route, tensor, options)
        buffers.append(weakref.ref(transfer.tensor.untyped_storage()))
        return transfer

    def fail(*_):
        raise torch.OutOfMemoryError("No room.")

    with patch.object(Route, "_launch", noting_launch), patch.multiple(kernels, attend=fail, attend_partly=fail):
        try:
            result_of("flux", pipe)
        except torch.OutOfMemoryError:
            started = len(buffers)
    recovered = compare("flux", build("flux"), pipe)  # By its end the backend has finished the earlier transfers.
    return started, sum(buffer() is not None for buffer in buffers), recovered
