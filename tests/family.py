"""The tests that every family's wrapper must pass. Each wrapper's test module has a subclass."""

import importlib
import inspect

import diffusers
import pytest
import torch

import wrapper
from harness import ranks as rank_process
from harness.ranks import once, replica_size
from harness.tensors import distance
from tests.layouts import LAYOUTS, some_of
from tests.parity import (
    TOLERANCE,
    assert_exact,
    build,
    call,
    counting_tokens,
    error_of,
    forward_arguments,
    on_device,
    outcome,
    parity,
    result_of,
    stock_call,
)
from tests.tiny import CASES
from wrapper.costs import SCHEDULES


def parallelize_transformer(name):
    return importlib.import_module(f"wrapper.{name}.{name}_xfuser").parallelize_transformer


class FamilyTests:
    name: str
    unguided: dict  # the arguments that turn guidance off
    batch: dict  # those for several prompts of different lengths, with two results each
    slack = 1.25  # the most that a rank's work may be, over an equal share
    usual_layouts = ("U3", "U2xR2", "C2xU2")  # The others run only with --exhaustive.

    def pytest_generate_tests(self, metafunc):
        """For a test that names no layouts."""
        if "layout" in metafunc.fixturenames and not list(metafunc.definition.iter_markers("parametrize")):
            metafunc.parametrize("layout", some_of(LAYOUTS, *self.usual_layouts))

    def parity(self, ranks, layout, calls, **settings):
        return ranks.run(layout, parity, self.name, calls, parallelize_transformer(self.name), **settings)

    def test_guidance_on_and_off_with_a_new_size_each_call(self, ranks, layout):
        calls = [{}, {**self.unguided, "grid": (5, 5)}, {"grid": (4, 4), "output_type": "pt"}]
        other = next(exchange for exchange in SCHEDULES if exchange != ranks.exchange)
        assert_exact(self.parity(ranks, layout, calls), layout, self.slack)
        assert_exact(self.parity(ranks, layout, calls[1:2], exchanges=[other]), layout, self.slack)

    @pytest.mark.cards
    @pytest.mark.parametrize("layout", ["C2xU2", "R2"])
    def test_on_cards(self, ranks, layout):
        calls = [self.batch, {**self.unguided, "grid": (4, 4), "output_type": "pt"}]
        assert_exact(self.parity(ranks, layout, calls, exchanges=SCHEDULES), layout, self.slack)
        assert_exact(self.parity(ranks, layout, calls[1:], exchanges=["lanes"]))

    def test_batch_of_padded_prompts(self, ranks, layout):
        assert_exact(
            self.parity(ranks, layout, [self.batch, {**self.batch, **self.unguided}], heads=3), layout, self.slack
        )

    @pytest.mark.parametrize("layout", some_of(["U3", "R3", "U4", "U2xR2", "C2xR2"], "R3", "U4", "C2xR2"))
    def test_fewer_tokens_and_heads_than_ranks(self, ranks, layout):
        calls = [
            {"grid": (1, 1), "max_sequence_length": 1},
            {"grid": (1, 3), **self.unguided},
            {"max_sequence_length": 2},
        ]
        assert_exact(self.parity(ranks, layout, calls, heads=2))

    @pytest.mark.parametrize("layout", ["U4"])
    def test_heads_that_do_not_divide(self, ranks, layout):
        assert_exact(self.parity(ranks, layout, [self.batch], heads=6), layout, self.slack)

    @pytest.mark.parametrize("layout", ["U2", "R3", "U2xR2", "C2"])
    def test_bf16_is_as_close_to_fp32_as_the_stock_pipeline(self, ranks, layout):
        for wrapped, stock in ranks.run(layout, _bf16_distances, self.name):
            assert 0 < wrapped <= 1.5 * stock

    @pytest.mark.parametrize("layout", ["U2xR2", "C2"])
    def test_autocast(self, ranks, layout):
        for wrapped, stock in ranks.run(layout, _autocast_distances, self.name):
            assert 0 < wrapped <= 1.5 * stock

    @pytest.mark.parametrize("layout", ["U3", "C2xU2"])
    def test_the_transformer_can_be_called_directly(self, ranks, layout):
        for distances, same_types, work in ranks.run(layout, _direct_call, self.name):
            assert max(distances) < TOLERANCE and same_types
            assert work <= self.slack / replica_size(layout)

    @pytest.mark.parametrize("layout", ["U2", "C2", "D2xU2"])
    def test_without_a_generator_a_replica_shares_its_first_ranks_random_state(self, ranks, layout):
        results = ranks.run(layout, _unseeded, self.name)
        assert all(error < TOLERANCE for error, _ in results)
        assert len({checksum for _, checksum in results}) == len(results) // replica_size(layout)

    @pytest.mark.parametrize("layout", ["C2"])
    def test_wrapping_twice_restoring_and_wrapping_again(self, ranks, layout):
        for wrapped, restored, again in ranks.run(layout, _wrap_restore_wrap, self.name):
            assert_exact([[wrapped, again]], layout)
            assert (restored.distance, restored.work) == (0, 1)

    @pytest.mark.parametrize("layout", ["U2"])
    def test_it_stays_a_pipeline(self, ranks, layout, tmp_path):
        assert ranks.run(layout, _appearance, self.name, tmp_path) == [[], []]

    @pytest.mark.parametrize("layout", ["U2"])
    def test_another_family_is_refused(self, ranks, layout):
        other = "wan" if self.name != "wan" else "flux"
        for message in ranks.run(layout, _refusal, self.name, other):
            assert type(CASES[other].build().transformer).__name__ in message and "wrapper.parallelize" in message


def _call_with_noise(name, pipe, dtype, noise):
    """Noise is drawn in the pipeline's dtype, so the first call leaves its own in the list `noise` for later ones."""
    prepare = pipe.prepare_latents

    def same_noise(*args, **kwargs):
        result = prepare(*args, **kwargs)
        latents = result[0] if isinstance(result, tuple) else result
        noise.append(latents.clone())
        latents.copy_(noise[0])
        return result

    pipe.prepare_latents = same_noise
    embeddings = {key: value.to(dtype) for key, value in CASES[name].arguments.items() if key.endswith("embeds")}
    return result_of(name, pipe, grid=(7, 7), num_inference_steps=3, **embeddings)


@once
def _stock_in_fp32_and_bf16(name):
    noise = []
    exact = _call_with_noise(name, build(name), torch.float32, noise)
    return exact, _call_with_noise(name, build(name).to(torch.bfloat16), torch.bfloat16, noise), noise


def _bf16_distances(name):
    exact, stock, noise = _stock_in_fp32_and_bf16(name)
    wrapped = _call_with_noise(name, wrapper.parallelize(build(name).to(torch.bfloat16)), torch.bfloat16, noise)
    return distance(wrapped, exact), distance(stock, exact)


def _autocast_distances(name):
    pipe = build(name)
    arguments = CASES[name].call_arguments(pipe, grid=(7, 7))
    prepare = pipe.prepare_latents
    # Keep the noise in fp32, whatever dtype autocast gives the text embeddings.
    pipe.prepare_latents = lambda *args: prepare(*(torch.float32 if arg is torch.bfloat16 else arg for arg in args))
    exact, _ = stock_call(name, grid=(7, 7))
    with torch.autocast(rank_process.world.device.type, torch.bfloat16):
        stock = pipe(**on_device(arguments))[0]
        wrapped, _ = call(name, wrapper.parallelize(pipe), grid=(7, 7))
    return distance(wrapped, exact), distance(stock, exact)


@torch.no_grad()
def _direct_call(name):
    pipe = build(name)
    args, kwargs = forward_arguments(name, pipe)

    def forwards():
        with counting_tokens(pipe) as counts:
            return [pipe.transformer(*args, **kwargs | {"return_dict": flag}) for flag in (True, False)], sum(counts)

    expected, stock_work = forwards()
    wrapper.parallelize(pipe)
    actual, work = forwards()
    pairs = list(zip(actual, expected, strict=True))
    return (
        [distance(ours[0], theirs[0]) for ours, theirs in pairs],
        all(type(a) is type(b) for a, b in pairs),
        work / stock_work,
    )


def _unseeded(name):
    pipe = build(name)
    pipe.scheduler = diffusers.FlowMatchEulerDiscreteScheduler(stochastic_sampling=True)
    if name == "cogvideox":
        pipe.scheduler = diffusers.CogVideoXDPMScheduler(prediction_type="v_prediction")
    arguments = on_device(CASES[name].call_arguments(pipe, seed=None, num_inference_steps=3))
    ranks_per_replica = torch.distributed.get_world_size() // rank_process.world.replicas
    torch.manual_seed(rank_process.world.replica * ranks_per_replica)
    expected = pipe(**arguments)[0]
    torch.manual_seed(rank_process.world.rank)
    actual = wrapper.parallelize(pipe)(**arguments)[0]
    return distance(actual, expected), float(actual.sum())


def _state(pipe):
    modules = {name: (type(module), set(vars(module))) for name, module in pipe.transformer.named_modules()}
    return type(pipe), modules, set(vars(pipe.scheduler))


def _wrap_restore_wrap(name):
    pipe = build(name)
    stock = call(name, pipe)
    before = _state(pipe)
    wrapper.parallelize(pipe)
    once = type(pipe), pipe.transformer.forward
    parallelize_transformer(name)(pipe)
    assert (type(pipe), pipe.transformer.forward) == once
    wrapped = outcome(call(name, pipe), stock)
    wrapper.restore(wrapper.restore(pipe))
    assert _state(pipe) == before
    return wrapped, outcome(call(name, pipe), stock), outcome(call(name, wrapper.parallelize(pipe)), stock)


def _appearance(name, folder):
    """The ways in which the wrapped pipeline differs from the stock one."""

    def describe(pipe, path):
        steps = []

        def callback(caller, step, timestep, tensors):
            steps.append((caller is pipe, step, sorted(tensors), tuple(tensors["latents"].shape)))
            return tensors

        results = [
            pipe(**on_device(CASES[name].call_arguments(pipe, return_dict=flag, callback_on_step_end=callback)))
            for flag in (True, False)
        ]
        pipe.save_pretrained(path)
        return {
            "class": (type(pipe).__name__, type(pipe).__module__, isinstance(pipe, CASES[name].pipeline_class)),
            "signatures": (inspect.signature(pipe.__call__), inspect.signature(pipe.transformer.forward)),
            "results": [type(result) for result in results],
            "callbacks": steps,
            "weights": [(key, weight.data_ptr()) for key, weight in pipe.transformer.state_dict().items()],
            "files": {file.relative_to(path): file.read_bytes() for file in path.rglob("*") if file.is_file()},
        }

    pipe = build(name)
    stock = describe(pipe, folder / f"stock{rank_process.world.rank}")
    wrapped = describe(wrapper.parallelize(pipe), folder / f"wrapped{rank_process.world.rank}")
    return [aspect for aspect in stock if stock[aspect] != wrapped[aspect]]


def _refusal(name, other):
    pipe = build(other)
    before = _state(pipe)
    message = error_of(parallelize_transformer(name), pipe)
    assert _state(pipe) == before
    return message
