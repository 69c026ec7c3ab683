import re
from unittest.mock import patch

import pytest
import torch
from peft import LoraConfig
from torch.distributed.tensor import DTensor

import wrapper
from harness import ranks as rank_process
from harness.ranks import replica_size
from harness.tensors import distance, randomise_zeros
from tests.layouts import LAYOUTS, some_of
from tests.parity import TOLERANCE, assert_exact, build, call, compare, error_of, forward_arguments, outcome, stock_call
from tests.runtime.test_changes import _lora_weights
from tests.tiny import CASES, FAMILIES, unets
from wrapper.runtime import adapter

pytestmark = pytest.mark.cards

UNGUIDED = {"flux": {"true_cfg_scale": 1.0}, "qwen": {"true_cfg_scale": 1.0}, "wan": {"guidance_scale": 1.0}}
UNGUIDED["zimage"] = {"guidance_scale": 0.0}


def share_held(model):
    """The part of the weights of a model's attention layers that this rank has."""
    # Only those of numbered blocks: LTX-2 names some of its timestep embedders after attention.
    in_blocks = [(name, weight) for name, weight in model.named_parameters() if re.search(r"\.\d+\.", name)]
    weights = [weight for name, weight in in_blocks if "attn" in name or "ttention" in name]
    held = sum((weight.to_local() if isinstance(weight, DTensor) else weight).numel() for weight in weights)
    return held / sum(weight.numel() for weight in weights)


def sharded(pipe, **options):
    return wrapper.shard_weights(wrapper.parallelize(pipe), **options)


def _parity(name, calls):
    pipe = sharded(sharded(build(name)))
    outcomes = [outcome(call(name, pipe, **changes), stock_call(name, **changes)) for changes in calls]
    models = [getattr(pipe, name, None) for name in ("transformer", "transformer_2", "unet", "controlnet")]
    return outcomes, max(share_held(model) for model in models if model is not None)


def _assert_sharded_and_exact(results, layout):
    assert_exact([outcomes for outcomes, _ in results])
    assert all(held < 1.15 / replica_size(layout) for _, held in results)


@pytest.mark.parametrize("layout", some_of(LAYOUTS, "U3", "R2", "C2", "C2xU2", "D2xU2"))
@pytest.mark.parametrize("name", FAMILIES)
def test_guidance_on_and_off(ranks, layout, name):
    _assert_sharded_and_exact(ranks.run(layout, _parity, name, [{}, UNGUIDED[name], {}]), layout)


_USUAL = (
    "wan-two-experts",
    "wan-vace",
    "flux-controlnet-several",
    "qwen-controlnet",
    "zimage-controlnet",
    "mochi",
    "sd",
)


@pytest.mark.parametrize("layout", ["C2"])
@pytest.mark.parametrize("name", some_of(sorted(CASES.keys() - FAMILIES.keys() - unets.CASES.keys() | {"sd"}), *_USUAL))
def test_experts_controlnets_and_other_models(ranks, layout, name):
    _assert_sharded_and_exact(ranks.run(layout, _parity, name, [{}]), layout)


@pytest.mark.parametrize("layout", ["C2xU2"])
@pytest.mark.parametrize("predicted", [True, False])
def test_a_wrong_prediction_of_guidance_gathers_the_same_blocks(ranks, layout, predicted):
    _assert_sharded_and_exact(ranks.run(layout, _mispredict, predicted), layout)


def _mispredict(predicted):
    with patch.object(adapter, "is_guided", return_value=predicted):
        return _parity("flux-controlnet", [{"true_cfg_scale": 1.0 if predicted else 3.0}] * 2)


@pytest.mark.parametrize("layout", ["C2"])
def test_bf16_with_some_weights_kept_in_fp32(ranks, layout, tmp_path):
    CASES["wan"].build().save_pretrained(tmp_path)
    assert ranks.run(layout, _bf16, tmp_path) == [(0, {torch.float32, torch.bfloat16})] * 2


def _bf16(folder):
    pipe = CASES["wan"].pipeline_class.from_pretrained(folder, torch_dtype=torch.bfloat16).to(rank_process.world.device)
    stock = call("wan", pipe)
    error = outcome(call("wan", sharded(pipe)), stock).distance
    return error, {weight.dtype for weight in pipe.transformer.blocks.parameters()}


@pytest.mark.parametrize("layout", ["U2"])
@pytest.mark.parametrize("before", [True, False])
def test_lora_then_restore_fuse_and_save(ranks, layout, before, tmp_path):
    for outcomes, refusals, held in ranks.run(layout, _lora, before, tmp_path):
        assert_exact([outcomes])
        assert all("wrapper.restore(pipe)" in message for message in refusals) and held == 1


def _lora(before, folder):
    def load(pipe):
        torch.manual_seed(0)
        pipe.transformer.add_adapter(LoraConfig(r=2, target_modules=["to_q", "to_v"]))
        for name, module in pipe.transformer.named_modules():
            if name.endswith("lora_B"):
                randomise_zeros(module)

    stock, pipe = build("flux"), build("flux")
    load(stock)
    for step in (load, sharded) if before else (sharded, load):
        step(pipe)
    outcomes = [compare("flux", stock, pipe, joint_attention_kwargs={"scale": scale}) for scale in (1.0, 0.5)]
    refusals = [error_of(pipe.fuse_lora), error_of(pipe.save_pretrained, folder)]
    for each in (stock, wrapper.restore(pipe)):
        each.fuse_lora()
        each.unload_lora_weights()
    folder /= str(rank_process.world.rank)
    pipe.save_pretrained(folder)
    reloaded, held = build("flux"), share_held(pipe.transformer)
    reloaded.transformer = type(pipe.transformer).from_pretrained(folder / "transformer").to(pipe.device)
    return [*outcomes, compare("flux", stock, reloaded), compare("flux", stock, sharded(pipe))], refusals, held


@pytest.mark.parametrize("layout", ["U2"])
def test_a_lora_can_be_hot_swapped(ranks, layout):
    for first, swapped, effect in ranks.run(layout, _hot_swap):
        assert max(first, swapped) < TOLERANCE < effect / 100


def _hot_swap():
    def results(wrap):
        pipe = build("flux")
        pipe.enable_lora_hotswap(target_rank=4)
        pipe.load_lora_weights(_lora_weights("flux", 0), adapter_name="a")
        first = call("flux", wrap(pipe))[0]
        pipe.load_lora_weights(_lora_weights("flux", 1000), adapter_name="a", hotswap=True)
        return first, call("flux", pipe)[0]

    stock = results(lambda pipe: pipe)
    return *map(distance, results(sharded), stock), distance(*stock)


@pytest.mark.parametrize("layout", ["U2"])
def test_shards_that_one_rank_has_changed_are_noticed(ranks, layout):
    for before, after, recovered in ranks.run(layout, _changed_on_one_rank):
        assert "to_q.weight" in before and "rank 0 has changed its shards" in after
        assert_exact([[recovered]])


def _changed_on_one_rank():
    def scale(pipe, rank=None):
        if rank in (None, rank_process.world.rank):
            pipe.transformer.blocks[1].attn1.to_q.weight.data *= 1.1
        return pipe

    before = error_of(call, "wan", sharded(scale(build("wan"), 0)))
    pipe = scale(sharded(build("wan")), 0)
    return before, error_of(call, "wan", pipe), compare("wan", scale(build("wan")), scale(pipe, 1))


@pytest.mark.parametrize("layout", ["U2"])
@pytest.mark.parametrize("name", FAMILIES)
def test_text_encoders_with_no_division_of_tokens(ranks, layout, name):
    for result, held in ranks.run(layout, _text_encoders, name):
        assert result.distance == 0 and held == 0.5


def _text_encoders(name):
    pipe = wrapper.shard_weights(build(name), text_encoders=True)
    text = {"prompt": "a cat", "negative_prompt": "dull"}
    if name == "qwen":
        text |= dict.fromkeys(key for key in CASES[name].arguments if "embeds" in key)
    return compare(name, build(name), pipe, **text), round(share_held(pipe.text_encoder), 1)


@pytest.mark.parametrize("layout", ["U2"])
def test_compiled_blocks_and_a_direct_call(ranks, layout):
    assert max(ranks.run(layout, _compiled)) < TOLERANCE


def _compiled():
    torch._dynamo.reset()
    pipe = build("wan")
    args, kwargs = forward_arguments("wan", pipe)
    with torch.inference_mode():
        expected = pipe.transformer(*args, **kwargs)
        sharded(pipe).transformer.compile_repeated_blocks(fullgraph=True, backend="eager")
        return max(distance(pipe.transformer(*args, **kwargs), expected) for _ in range(2))


@pytest.mark.parametrize("layout", ["U2"])
def test_what_cannot_work_is_refused_with_what_does(ranks, layout):
    for messages in ranks.run(layout, _refusals):
        for expected, message in messages:
            assert expected in message


def _refusals():
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    offloaded, quantised, compiled, pipe = (build("wan") for _ in range(4))
    offloaded.enable_model_cpu_offload(device=rank_process.world.device)
    quantize_(quantised.transformer, Int8WeightOnlyConfig())
    compiled.transformer = torch.compile(compiled.transformer)
    args, kwargs = forward_arguments("wan", pipe)
    return [
        ("Use one of them", error_of(wrapper.shard_weights, offloaded)),
        ("quantised weights", error_of(wrapper.shard_weights, quantised)),
        ("compile_repeated_blocks", error_of(wrapper.shard_weights, compiled)),
        ("Use one of them", error_of(sharded(pipe).enable_sequential_cpu_offload)),
        ("torch.no_grad()", error_of(pipe.transformer, *args, **kwargs)),
        ("cast after", error_of(lambda: call("wan", pipe.to(torch.float64)))),
    ]
