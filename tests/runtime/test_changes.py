"""What people do to a pipeline, before and after wrapping it."""

from functools import partial

import accelerate
import diffusers
import pytest
import torch
from diffusers.models.attention_dispatch import dispatch_attention_fn as renamed_dispatch
from diffusers.models.transformers import transformer_flux
from diffusers.models.transformers.transformer_flux import FluxAttnProcessor
from peft import LoraConfig, get_peft_model_state_dict

import wrapper
from harness import ranks as rank_process
from harness.ranks import once
from harness.tensors import distance, noise
from tests.parity import TOLERANCE, assert_exact, build, call, compare, error_of, forward_arguments, outcome, stock_call
from tests.tiny import CASES, FAMILIES

ORDERS = pytest.mark.parametrize("before", [True, False], ids=["before", "after"])


def changed(name, change, before=None):
    """A pipeline with `change` made before or after wrapping. It stays stock if `before` is None."""
    pipe = build(name)
    for step in {True: (change, wrapper.parallelize), False: (wrapper.parallelize, change), None: (change,)}[before]:
        step(pipe)
    return pipe


def _calls_after(name, change, calls, before=None):
    pipe = changed(name, change, before)
    return [call(name, pipe) for _ in range(calls)]


def parity_after(name, change, before, calls=1):
    stock = once(_calls_after)(name, change, calls)
    return [outcome(*pair) for pair in zip(_calls_after(name, change, calls, before), stock, strict=True)]


@pytest.mark.parametrize("layout", ["C2xU2"])
@pytest.mark.parametrize("name", FAMILIES)
@ORDERS
def test_lora_load_scale_switch_fuse_and_unload(ranks, layout, name, before):
    results = ranks.run(layout, _lora, name, before)
    assert_exact([outcomes for outcomes, _ in results], layout)
    for _, effects in results:
        assert min(effects[:-1]) > 100 * TOLERANCE and len(set(effects[:3])) == 3 and effects[-1] < TOLERANCE


def _lora_weights(name, seed):
    model = CASES[name].build().transformer
    # The last layer too, where a gather sits.
    model.add_adapter(LoraConfig(r=2, target_modules=r".*to_[qkv]|proj_out|all_final_layer\.2-1\.linear"))
    weights = get_peft_model_state_dict(model).items()
    return {f"transformer.{key}": 0.3 * noise(*weight.shape, seed=seed + i) for i, (key, weight) in enumerate(weights)}


def _lora_calls(name, before=None):
    def load(pipe):
        for seed, adapter in enumerate("ab"):
            pipe.transformer.load_lora_adapter(_lora_weights(name, 1000 * seed), adapter_name=adapter)
        pipe.set_adapters("a")

    keyword = "joint_attention_kwargs" if name in ("flux", "zimage") else "attention_kwargs"
    steps = [
        (lambda pipe: None, {}),
        (lambda pipe: None, {keyword: {"scale": 0.5}}),
        (lambda pipe: pipe.set_adapters("b"), {}),
        (lambda pipe: pipe.fuse_lora(adapter_names=["b"]), {}),
        (lambda pipe: (pipe.unfuse_lora(), pipe.unload_lora_weights()), {}),
    ]
    pipe, calls = changed(name, load, before), []
    for step, arguments in steps:
        step(pipe)
        calls.append(call(name, pipe, **arguments))
    return calls


def _lora(name, before):
    (plain, _), stock, wrapped = stock_call(name), once(_lora_calls)(name), _lora_calls(name, before)
    outcomes = [outcome(*pair) for pair in zip(wrapped, stock, strict=True)]
    return outcomes, [distance(result, plain) for result, _ in wrapped]


@wrapper.tokenwise
class DoubledValues(FluxAttnProcessor):
    """Calls its base, but with other values: those sent early would be wrong."""

    def __call__(self, attn, hidden_states, encoder_hidden_states=None, attention_mask=None, image_rotary_emb=None):
        return super().__call__(attn, 2 * hidden_states, encoder_hidden_states, attention_mask, image_rotary_emb)


@wrapper.tokenwise
class Delegating:
    def __init__(self):
        self.inner = FluxAttnProcessor()

    def __call__(self, attn, hidden_states, encoder_hidden_states=None, attention_mask=None, image_rotary_emb=None):
        return self.inner(attn, hidden_states, encoder_hidden_states, attention_mask, image_rotary_emb)


@wrapper.tokenwise
class OwnProcessor:
    """Shares no code with diffusers' processors."""

    def __call__(self, attn, hidden_states, encoder_hidden_states=None, attention_mask=None, image_rotary_emb=None):
        streams = [stream for stream in (encoder_hidden_states, hidden_states) if stream is not None]
        tensors = [
            layer(torch.cat(streams, 1)).unflatten(-1, (attn.heads, -1)) for layer in (attn.to_q, attn.to_k, attn.to_v)
        ]
        outputs = self.attend(*tensors).flatten(2).split([stream.shape[1] for stream in streams], 1)
        return outputs[0] if encoder_hidden_states is None else outputs[::-1]


class TorchAttention(OwnProcessor):
    def attend(self, *tensors):
        tensors = (tensor.transpose(1, 2) for tensor in tensors)
        return torch.nn.functional.scaled_dot_product_attention(*tensors, scale=0.9).transpose(1, 2)


class RenamedDispatch(OwnProcessor):
    def attend(self, *tensors):
        return renamed_dispatch(*tensors)


class HandWrittenSoftmax(OwnProcessor):
    def attend(self, query, key, value):
        return torch.einsum("bhqk,bkhd->bqhd", torch.einsum("bqhd,bkhd->bhqk", query, key).softmax(-1), value)


@wrapper.tokenwise
class SometimesHandWritten(HandWrittenSoftmax):
    def attend(self, *tensors):
        return renamed_dispatch(*tensors) if tensors[0].shape[0] > 100 else super().attend(*tensors)


class Causal(OwnProcessor):
    def attend(self, *tensors):
        return renamed_dispatch(*tensors, is_causal=True)


class DropsAKey(OwnProcessor):
    def attend(self, query, key, value):
        return renamed_dispatch(query, key[:, 1:], value[:, 1:])


class NunchakuFluxFP16AttnProcessor(OwnProcessor):
    """Only the name is Nunchaku's."""


@pytest.mark.parametrize("layout", ["U2xR2"])
@pytest.mark.parametrize("processor", [FluxAttnProcessor, DoubledValues, Delegating, TorchAttention, RenamedDispatch])
@ORDERS
def test_other_processors_that_are_declared(ranks, layout, processor, before):
    assert_exact(ranks.run(layout, _with_processor, processor, before), layout)


def _with_processor(processor, before):
    return parity_after("flux", partial(_set_processor, processor), before)


def _set_processor(processor, pipe):
    pipe.transformer.set_attn_processor(processor())


@pytest.mark.parametrize("layout", ["U2"])
@pytest.mark.parametrize(
    ("processor", "before", "expected"),
    [
        (HandWrittenSoftmax, True, "would attend only within one rank's tokens"),
        (HandWrittenSoftmax, False, "would attend only within one rank's tokens"),
        (SometimesHandWritten, False, "would attend only within one rank's tokens"),
        (Causal, False, "causal attention"),
        (DropsAKey, False, "keys on this rank"),
        (NunchakuFluxFP16AttnProcessor, True, "Use NunchakuFluxFA2Processor"),
    ],
)
def test_a_declared_processor_that_cannot_be_made_parallel_is_refused(ranks, layout, processor, before, expected):
    for message, recovered in ranks.run(layout, _refused_processor, processor, before):
        assert processor.__name__ in message and expected in message
        assert_exact([[recovered]], layout)


def _refused_processor(processor, before):
    pipe = build("flux")
    stock = call("flux", pipe)
    if before:
        pipe.transformer.set_attn_processor(processor())
        message = error_of(wrapper.parallelize, pipe)
        assert type(pipe) is diffusers.FluxPipeline and "forward" not in vars(pipe.transformer)
    else:
        wrapper.parallelize(pipe).transformer.set_attn_processor(processor())
        message = error_of(call, "flux", pipe)
    pipe.transformer.set_attn_processor(FluxAttnProcessor())
    return message, outcome(call("flux", wrapper.parallelize(pipe)), stock)


def _fuse(pipe):
    pipe.transformer.fuse_qkv_projections()


def _change_scheduler(pipe):
    pipe.scheduler = diffusers.FlowMatchHeunDiscreteScheduler()


def _offload_model(pipe):
    pipe.enable_model_cpu_offload(device=rank_process.world.device)


def _offload_layers(pipe):
    # What enable_sequential_cpu_offload does. That asks for the device "cpu:0", on which accelerate fails.
    accelerate.cpu_offload(pipe.transformer, rank_process.world.device)


def _offload_groups(pipe):
    pipe.transformer.enable_group_offload(rank_process.world.device, num_blocks_per_group=1)


def _replace_transformer(pipe):
    pipe.transformer = build("flux", heads=3).transformer


@pytest.mark.parametrize("layout", ["C2xU2"])
@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("flux", _fuse),
        ("flux2-klein", _fuse),
        ("wan", _fuse),
        ("wan", _change_scheduler),
        ("qwen", _offload_model),
        ("qwen", _offload_layers),
        ("qwen", _offload_groups),
        ("flux", _replace_transformer),
    ],
)
@ORDERS
def test_other_changes_over_repeated_calls(ranks, layout, name, change, before):
    assert_exact(ranks.run(layout, parity_after, name, change, before, calls=3), layout)


@pytest.mark.parametrize("layout", ["U2"])
@pytest.mark.parametrize("change", [_offload_model, _offload_groups])
@ORDERS
def test_restore_beneath_offloading(ranks, layout, change, before):
    for restored in ranks.run(layout, _restore_offloaded, change, before):
        assert (restored.distance, restored.work) == (0, 1)


def _restore_offloaded(change, before):
    stock, wrapped = changed("qwen", change), changed("qwen", change, before)
    call("qwen", wrapped)
    return compare("qwen", stock, wrapper.restore(wrapped))


@pytest.mark.parametrize("layout", ["U3", "R2"])
@pytest.mark.parametrize("name", ["flux", "qwen", "wan", "zimage"])
def test_quantised_models(ranks, layout, name, tmp_path):
    CASES[name].build().transformer.save_pretrained(tmp_path)
    for weights_only, wrapped, stock in ranks.run(layout, _quantised, name, tmp_path):
        assert_exact([[weights_only]], layout)
        assert 0 < wrapped <= 1.5 * stock


def _quantised(name, folder):
    from torchao.quantization import Int8DynamicActivationInt8WeightConfig, Int8WeightOnlyConfig

    pipe = build(name)
    exact, _ = call(name, pipe)
    calls = []
    for config in (Int8WeightOnlyConfig(), Int8DynamicActivationInt8WeightConfig()):
        quantisation = diffusers.TorchAoConfig(config)
        model = type(pipe.transformer).from_pretrained(folder, quantization_config=quantisation, dtype=torch.float32)
        assert any(type(weight).__module__.startswith("torchao") for weight in model.parameters())
        pipe.transformer = model.to(rank_process.world.device)
        calls += [call(name, pipe), call(name, wrapper.parallelize(pipe))]
        wrapper.restore(pipe)
    return outcome(calls[1], calls[0]), distance(calls[3][0], exact), distance(calls[2][0], exact)


@pytest.mark.parametrize("layout", ["U2", "C2"])
def test_from_pipe_is_parallel_with_or_without_a_wrap_of_its_own(ranks, layout):
    assert_exact(ranks.run(layout, _from_pipe), layout)


def _from_pipe():
    stock, derived = build("flux-img2img"), diffusers.FluxImg2ImgPipeline.from_pipe(wrapper.parallelize(build("flux")))
    derived.set_progress_bar_config(disable=True)
    return [compare("flux-img2img", stock, derived), compare("flux-img2img", stock, wrapper.parallelize(derived))]


@pytest.mark.parametrize("layout", ["U2"])
def test_an_unwrapped_pipeline_in_the_same_process_is_untouched(ranks, layout):
    for other, is_stock in ranks.run(layout, _bystander):
        assert (other.distance, other.work, is_stock) == (0, 1, True)


def _bystander():
    wrapped, other = build("flux"), build("flux")
    stock = call("flux", other)
    calls = []
    wrapper.parallelize(wrapped)
    # In the middle of a wrapped forward, when all patches are in place.
    wrapped.transformer.norm_out.register_forward_pre_hook(lambda *_: calls.append(call("flux", other)))
    call("flux", wrapped, num_inference_steps=1, true_cfg_scale=1.0)
    return outcome(calls[0], stock), transformer_flux.dispatch_attention_fn is renamed_dispatch


@pytest.mark.parametrize("layout", ["U3", "C2"])
@pytest.mark.parametrize("name", ["flux-controlnet-union", "qwen-controlnet", "zimage-controlnet-layers"])
def test_a_controlnet_called_directly_returns_whole_residuals_that_its_transformer_takes(ranks, layout, name):
    assert all(max(distances) < TOLERANCE for distances in ranks.run(layout, _direct_controlnet, name))


@torch.no_grad()
def _direct_controlnet(name):
    pipe = build(name)
    calls = [(model, *forward_arguments(name, pipe, model)) for model in (pipe.controlnet, pipe.transformer)]
    expected = [model(*args, **kwargs) for model, args, kwargs in calls]
    wrapper.parallelize(pipe)
    return [
        distance(model(*args, **kwargs), stock) for (model, args, kwargs), stock in zip(calls, expected, strict=True)
    ]


@pytest.mark.parametrize("layout", ["U2"])
def test_what_would_hang_or_divide_twice_is_refused(ranks, layout):
    for cache, context_parallel in ranks.run(layout, _conflicts):
        assert "first-block cache" in cache and "enable_parallelism" in context_parallel


def _conflicts():
    cached, divided = build("flux"), build("flux")
    cached.transformer.enable_cache(diffusers.FirstBlockCacheConfig())
    config = diffusers.ParallelConfig(diffusers.ContextParallelConfig(ulysses_degree=2))
    divided.transformer.transformer_blocks[0].attn.processor._parallel_config = config
    return error_of(wrapper.parallelize, cached), error_of(wrapper.parallelize, divided)
