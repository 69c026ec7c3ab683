"""Each file in `wrapper/models`: by the checker, and on real ranks."""

import importlib
import os
import pickle
import subprocess
import sys
from pathlib import Path

import diffusers
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import wrapper
from benchmarks import shares
from harness import forks
from harness import ranks as rank_process
from harness.tensors import distance, noise
from harness.traffic import Traffic
from tests.layouts import LAYOUTS, some_of
from tests.parity import TOLERANCE, assert_exact, build, error_of, forward_arguments, on_device, parity, result_of
from tests.tiny import CASES, more, others
from tests.tiny.forwards import FORWARDS
from wrapper.plans.registry import _plans
from wrapper.refused import REASONS

FILES = {path.stem for path in (Path(wrapper.__file__).parent / "models").glob("*.py")} - {"__init__", "refused"}


def test_every_file_has_a_case():
    assert more.CASES.keys() | others.CASES.keys() | FORWARDS.keys() | more.H3_VAES.keys() == FILES


def test_every_plan_can_be_pickled_with_its_pipeline():
    for name in FILES:
        importlib.import_module(f"wrapper.models.{name}")
    for plan in _plans.values():
        assert pickle.loads(pickle.dumps(plan)).inputs.keys() == plan.inputs.keys()


@pytest.mark.parametrize("name", some_of([*more.CASES, *more.VARIANTS], "krea2", "cosmos3", "hunyuan_video15"))
def test_the_checker_passes_the_pipeline(name):
    pipe = CASES[name].build()
    assert "of stock on 2, 3, 4 and 5 ranks" in wrapper.check_plan(pipe, **CASES[name].call_arguments(pipe))


@pytest.mark.parametrize("name", some_of(list(FORWARDS), "hunyuan_video", "ltx2"))
def test_the_checker_passes_the_model(name):
    forward = FORWARDS[name]
    assert "of stock on 2, 3, 4 and 5 ranks" in wrapper.check_plan(forward.build(), **forward.arguments)


@pytest.mark.parametrize("layout", ["U2"])
@pytest.mark.parametrize("name", ["controlnet_sd3", "controlnet_sd3-large"])
def test_sd3s_controlnets_divide_their_tokens_with_text_and_without(ranks, layout, name):
    assert_exact(ranks.run(layout, parity, name), layout, slack=1.7)
    # That bound is on both models together, so a ControlNet that ran whole could stay under it.
    held, whole = zip(*ranks.run(layout, _image_tokens_in_the_controlnet, name), strict=True)
    assert sum(held) == whole[0] and min(held) > 0


def _image_tokens_in_the_controlnet(name):
    def count(pipe):
        tokens = []
        feed_forward = pipe.controlnet.transformer_blocks[0].ff
        feed_forward.register_forward_pre_hook(wrapper.tokenwise(lambda _, args: tokens.append(args[0].shape[1])))
        result_of(name, pipe)
        return tokens[0]

    return count(wrapper.parallelize(build(name))), count(build(name))


@pytest.mark.parametrize("layout", some_of(LAYOUTS, "C2xU2"))
@pytest.mark.parametrize("name", [*more.CASES, *more.VARIANTS])
def test_pipelines(ranks, layout, name):
    results = ranks.run(layout, parity, name)
    assert_exact(results, layout, slack=SLACK.get(name.partition("-")[0], 1.7))
    assert results[0][0].passes == 0.5 or "C2" not in layout or name.partition("-")[0] in BATCHED


# Text refiners stay whole, and here they are a large part. So are LTX-2's audio and Cosmos 3's text.
SLACK = {"ltx2": 3, "cosmos3": 2.1}
BATCHED = {"sd3", "controlnet_sd3", "bria", "cogview3plus", "auraflow", "pixart", "ernie_image", "ltx2"}


@pytest.mark.parametrize("layout", ["C2"])
@pytest.mark.parametrize("name", ["ltx", "chronoedit", "ltx2", "controlnet_sd3", "cosmos3"])
def test_each_half_takes_its_own_branch(ranks, layout, name):
    for error, description in ranks.run(layout, _described, name):
        assert error < TOLERANCE and "Guidance: each half of the ranks takes" in description


def _described(name):
    pipe = wrapper.parallelize(build(name))
    return distance(result_of(name, pipe), result_of(name, build(name))), wrapper.describe(pipe)


@pytest.mark.parametrize("layout", some_of(LAYOUTS, "U3"))
def test_models_alone(ranks, layout):
    for outcomes in ranks.run(layout, _alone):
        for name, (error, work) in outcomes.items():
            assert error < TOLERANCE and work < 0.85, name  # What stays whole is large in models this small.


@torch.no_grad()
def _alone():
    def run(model, arguments):
        with FlopCounterMode(display=False) as flops:
            return model(**arguments), flops.get_total_flops()

    outcomes = {}
    for name, forward in FORWARDS.items():
        model, arguments = (
            forward.build().to(rank_process.world.device).requires_grad_(False),
            on_device(forward.arguments),
        )
        expected, stock_flops = run(model, arguments)
        actual, flops = run(wrapper.parallelize_model(model), arguments)
        outcomes[name] = distance(actual, expected), flops / stock_flops
    return outcomes


_CACHED = sorted(more.CASES.keys() - {"controlnet_sd3"})


@pytest.mark.parametrize("layout", ["U2"])
@pytest.mark.parametrize("name", some_of(_CACHED, "sd3", "hunyuan_video", "ltx2", "cosmos3", "cosmos", "ernie_image"))
def test_caches_skip_as_on_one_rank(ranks, layout, name):
    """SD3's last block returns no text, HunyuanVideo's blocks take `*args`, and Cosmos 3's have no batch axis."""
    for error, skipped in ranks.run(layout, _cached, name):
        assert error < TOLERANCE and skipped > 0


def _cached(name):
    pipes, errors = (build(name), wrapper.parallelize(build(name))), []
    for cache in (wrapper.FirstBlockCache(threshold=10), wrapper.BlockPrune(threshold=10, warmup_steps=1)):
        errors.append(distance(*(result_of(name, wrapper.enable_cache(pipe, cache)) for pipe in pipes)))
    return max(errors), wrapper.cache_summary(pipes[1])[0].skipped_blocks


@pytest.mark.parametrize("layout", ["U2"])
def test_grouped_keys_travel_once(ranks, layout):
    for sent in ranks.run(layout, _bytes_sent_by_krea2):
        # In each of 3 blocks, for keys and for values, a rank's 11 tokens send one head less, of 8 numbers in fp32.
        assert sent[4] - sent[2] == 3 * 2 * 11 * 8 * 4


@torch.no_grad()
def _bytes_sent_by_krea2():
    sent = {}
    for key_heads in (2, 4):
        pipe = build("krea2", num_key_value_heads=key_heads)
        args, kwargs = forward_arguments("krea2", pipe)
        wrapper.parallelize(pipe)
        with Traffic() as traffic:
            pipe.transformer(*args, **kwargs)
        sent[key_heads] = sum(traffic.sent)
    return sent


@pytest.mark.parametrize("layout", ["U3"])
def test_grouped_queries_compiled_as_fp8_with_gradients_and_with_a_mask_for_each_head(ranks, layout):
    for compiled, as_fp8, gradient, masked in ranks.run(layout, _grouped):
        assert max(compiled, gradient, masked) < TOLERANCE < as_fp8 < 0.05


@rank_process.untraced()
def _grouped():
    stock, pipe = build("krea2"), wrapper.parallelize(build("krea2"))
    (args, kwargs), expected = forward_arguments("krea2", stock), result_of("krea2", stock)
    as_fp8 = distance(result_of("krea2", wrapper.enable_fp8_transfers(pipe)), expected)

    def gradient(model):
        latents = kwargs["hidden_states"].clone().requires_grad_()
        return torch.autograd.grad(model(*args, **kwargs | {"hidden_states": latents})[0].square().sum(), latents)[0]

    gradients = wrapper.distributed.all_reduce(gradient(pipe.transformer), average=True), gradient(stock.transformer)
    torch._dynamo.reset()
    wrapper.disable_fp8_transfers(pipe).transformer.compile_repeated_blocks(backend="aot_eager", fullgraph=True)
    compiled = distance(result_of("krea2", pipe), expected)

    mask, pipes = on_device(noise(1, 4, 1, 22)), (wrapper.parallelize(build("krea2")), stock)
    for block in (block for each in pipes for block in each.transformer.transformer_blocks):
        block.attn.register_forward_pre_hook(
            wrapper.tokenwise(lambda _, a, named: (a, named | {"attention_mask": mask})), with_kwargs=True
        )
    return compiled, as_fp8, distance(*gradients), distance(*(result_of("krea2", each) for each in pipes))


@pytest.mark.parametrize("layout", ["U2"])
def test_kandinsky_refuses_sparse_attention(ranks, layout):
    assert all("sparse attention makes its mask" in message for message in ranks.run(layout, _sparse))


def _sparse():
    forward = FORWARDS["kandinsky"]
    return error_of(wrapper.parallelize_model(forward.build()), **forward.arguments, sparse_params={"P": 0.9})


@pytest.mark.parametrize("name", REASONS)
def test_a_model_that_cannot_be_exact_is_refused_with_the_reason(name):
    model = object.__new__(getattr(diffusers, name, None) or type(name, (torch.nn.Module,), {}))
    assert f"{name} is not divided: {REASONS[name]}" in error_of(wrapper.parallelize_model, model)


def test_cogview4_refuses_a_mask():
    pipe = more.CASES["cogview4"].build()
    mask = {"attention_mask": torch.ones(1, 7)}
    pipe.transformer.register_forward_pre_hook(lambda _, args, kwargs: (args, kwargs | mask), with_kwargs=True)
    arguments = more.CASES["cogview4"].call_arguments(pipe)
    assert "Leave out attention_mask" in error_of(wrapper.check_plan, pipe, **arguments)


@pytest.mark.parametrize("name", some_of(list(shares.MODELS), "Krea 2"))
def test_the_busiest_of_eight_ranks_does_little_more_than_its_share(name):
    assert 1 <= shares.share(name) <= 1.05


@pytest.mark.exhaustive
def test_a_file_is_imported_only_when_its_model_is_met():
    code = "import sys, wrapper; wrapper.parallelize; print([m for m in sys.modules if 'wrapper.models.' in m])"
    assert (
        subprocess.check_output([sys.executable, "-c", code], env=os.environ | forks.COLD, text=True).strip()
        == "['wrapper.refused']"
    )


@pytest.mark.parametrize("layout", ["U2"])
def test_allegro_on_ranks_with_one_token_each(ranks, layout):
    assert max(ranks.run(layout, _allegro_with_two_tokens)) < TOLERANCE


@torch.no_grad()
def _allegro_with_two_tokens():
    forward, (tables, places) = FORWARDS["allegro"], FORWARDS["allegro"].arguments["image_rotary_emb"]
    own = {"hidden_states": noise(2, 4, 1, 2, 4), "image_rotary_emb": (tables, [axis[:, :2] for axis in places])}
    own |= {"encoder_hidden_states": noise(2, 7, 16), "timestep": noise(2)}
    models = wrapper.parallelize_model(forward.build()), forward.build()
    return distance(*(model.to(rank_process.world.device)(**on_device(own))[0] for model in models))
