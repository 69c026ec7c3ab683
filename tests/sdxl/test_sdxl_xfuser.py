from unittest.mock import patch

import diffusers
import pytest
import torch
from diffusers.models.attention_dispatch import dispatch_attention_fn
from peft import LoraConfig

import wrapper
from harness import ranks as rank_process
from harness.ranks import replica_size
from harness.tensors import distance, noise, randomise_zeros
from tests.layouts import LAYOUTS, some_of
from tests.parity import TOLERANCE, assert_exact, build, call, compare, error_of, outcome, parity, stock_call
from tests.tiny import unets
from tests.tiny.parts import WIDTH, picture
from wrapper.attention import kernels
from wrapper.sdxl.sdxl_xfuser import parallelize_unet

TALL = {"grid": (24, 2)}  # 48 latent rows, which every rank count here divides at every level
STALE = {"mode": "corrected_async_gn"}
STALE_TOLERANCE = 3e-3  # These models drift by up to 8e-4, and by 2e-3 in half precision.


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", ["sdxl", "sd"])
def test_the_work_is_divided_with_guidance_on_and_off(ranks, layout, name):
    calls = [TALL, {**TALL, "guidance_scale": 1.0}]
    assert_exact(ranks.run(layout, parity, name, calls, parallelize_unet), layout, slack=1.01)


@pytest.mark.parametrize("layout", some_of(["U2", "U3", "U2xR2", "C2xU2"], "U2", "U3", "C2xU2"))
def test_odd_sizes_and_batches(ranks, layout):
    sizes = [(18, 5), (13, 7), (3, 9), (1, 1), (17, 2), (101, 4)]  # of the latent
    calls = [{"height": 8 * rows, "width": 8 * columns} for rows, columns in sizes]
    calls.append({"prompt": ["a", "b", "c"], "negative_prompt": None, "guidance_scale": 1.0, "grid": (9, 3)})
    calls.append({"num_images_per_prompt": 2, "grid": (9, 3), "output_type": "pt"})
    assert_exact(ranks.run(layout, parity, "sdxl", calls))


@pytest.mark.parametrize("layout", some_of(LAYOUTS, "C2xU2"))
@pytest.mark.parametrize("name", sorted(unets.CASES.keys() - {"sdxl", "sd"}))
def test_the_other_pipelines(ranks, layout, name):
    results = ranks.run(layout, parity, name, [{"grid": (13, 3)}])
    assert_exact(results, layout, slack=1.4)  # The smallest map has 7 rows.


@pytest.mark.parametrize(
    ("layout", "name"),
    [
        ("U3", "sd-controlnet"),
        ("C2xU2", "sdxl"),
        pytest.param("U3", "sdxl", marks=pytest.mark.exhaustive),
        pytest.param("C2xU2", "sd-controlnet", marks=pytest.mark.exhaustive),
    ],
)
def test_stale_activations(ranks, layout, name):
    results = ranks.run(layout, _stale, name)
    for all_warm, stale, again, _ in results:
        assert all_warm < TOLERANCE < stale < STALE_TOLERANCE, stale
        assert again == stale  # Nothing is left of the calls in between.
    assert len({checksum for *_, checksum in results}) == 1


def _stale(name):
    pipe, arguments = build(name), {"grid": (9, 3), "num_inference_steps": 4}
    stock, _ = stock_call(name, **arguments)
    all_warm, _ = call(name, parallelize_unet(pipe, **STALE, warmup_steps=4), **arguments)
    stale, _ = call(name, parallelize_unet(pipe, **STALE, warmup_steps=2), **arguments)
    call(name, pipe, grid=(7, 2), num_inference_steps=3)
    error_of(call, name, pipe, **arguments, seed=5, callback_on_step_end=_fail_at_step_2)
    again, _ = call(name, pipe, **arguments)
    return distance(all_warm, stock), distance(stale, stock), distance(again, stock), float(again.sum())


@pytest.mark.parametrize("layout", ["U3", "C2xU2"])
def test_stale_activations_are_exact_when_nothing_changes(ranks, layout):
    """Every step then has the same inputs, so a mix-up of layers, neighbours or branches shows in full."""
    assert max(ranks.run(layout, _standing_still)) < TOLERANCE


def _standing_still():
    def predictions(pipe):
        seen = []
        pipe.unet.register_forward_pre_hook(wrapper.tokenwise(lambda _, args: (args[0], 500)))
        pipe.scheduler.scale_model_input = lambda latents, _: latents
        pipe.scheduler.step = lambda prediction, _, latents, **kwargs: (seen.append(prediction), latents)[1:]
        call("sd", pipe, grid=(9, 3), num_inference_steps=3)
        return seen

    return distance(predictions(parallelize_unet(build("sd"), **STALE, warmup_steps=1)), predictions(build("sd")))


def _fail_at_step_2(pipe, step, timestep, tensors):
    if step == 2:
        raise ValueError("Stop.")
    return tensors


@pytest.mark.parametrize("layout", ["U4"])
@pytest.mark.parametrize("settings", [{}, {**STALE, "warmup_steps": 1}])
def test_half_precision_with_large_activations(ranks, layout, settings):
    for wrapped, stock in ranks.run(layout, _large_activations, settings):
        assert wrapped < (STALE_TOLERANCE if settings else 1.5 * stock), (wrapped, stock)


def _large_activations(settings):
    pipe = build("sd")
    pipe.unet.conv_in.bias.data += 300  # Its square is beyond fp16.
    latents = noise(1, 4, 16, 16)
    arguments = {"grid": (8, 8), "num_inference_steps": 6}
    exact, _ = call("sd", pipe, **arguments, latents=latents)
    stock, _ = call("sd", pipe.to(torch.float16), **arguments, latents=latents.half())
    wrapped, _ = call("sd", parallelize_unet(pipe, **settings), **arguments, latents=latents.half())
    return distance(wrapped, exact), distance(stock, exact)


@pytest.mark.parametrize("layout", ["U2"])
@pytest.mark.parametrize("before", [True, False])
def test_lora_on_attention_and_convolutions_then_the_vae_and_restore(ranks, layout, before):
    for *wrapped, restored in ranks.run(layout, _lora, before):
        assert_exact([wrapped], layout)
        assert (restored.distance, restored.work) == (0, 1)


def _lora(before):
    def load(pipe):
        torch.manual_seed(0)
        pipe.unet.add_adapter(LoraConfig(r=2, target_modules=["to_q", "to_k", "to_v", "conv1", "conv"]))
        randomise_zeros(pipe.unet)

    stock, wrapped = build("sdxl"), build("sdxl")
    load(stock)
    for step in (load, parallelize_unet) if before else (parallelize_unet, load):
        step(wrapped)
    outcomes = [compare("sdxl", stock, wrapped, **TALL, cross_attention_kwargs={"scale": 0.5})]
    for change in (lambda pipe: pipe.fuse_lora(), lambda pipe: pipe.unload_lora_weights()):
        change(stock), change(wrapped)
        outcomes.append(compare("sdxl", stock, wrapped, **TALL))
    outcomes.append(compare("sdxl", stock, wrapper.parallelize_vae(wrapped), **TALL, output_type="pt"))
    return *outcomes, compare("sdxl", stock, wrapper.restore(wrapped), output_type="pt")


@pytest.mark.parametrize("layout", ["C2", "D2xU2"])
def test_a_stochastic_scheduler_with_no_generator(ranks, layout):
    assert max(ranks.run(layout, _ancestral, replica_size(layout))) < TOLERANCE


def _ancestral(ranks_per_replica):
    pipe = build("sdxl")
    pipe.scheduler = diffusers.EulerAncestralDiscreteScheduler()
    arguments = unets.CASES["sdxl"].call_arguments(pipe, seed=None, num_inference_steps=3)
    torch.manual_seed(rank_process.world.replica * ranks_per_replica)
    expected = pipe(**arguments)[0]
    torch.manual_seed(rank_process.world.rank)
    return distance(parallelize_unet(pipe)(**arguments)[0], expected)


@pytest.mark.parametrize("layout", ["U2"])
def test_an_ip_adapter_works_and_what_cannot_is_refused_by_name(ranks, layout):
    for messages, adapted in ranks.run(layout, _refusals):
        assert_exact([[adapted]], layout)
        for expected, message in messages.items():
            assert expected in message


def _load_ip_adapter(pipe):
    cross = [module for name, module in pipe.unet.named_modules() if name.endswith("attn2")]
    layers = {
        f"{2 * index + 1}.to_{kind}_ip.weight": noise(*module.to_k.weight.shape, seed=index)
        for index, module in enumerate(cross)
        for kind in "kv"
    }
    projection = {"proj.weight": noise(4 * WIDTH, 8), "proj.bias": noise(4 * WIDTH)}
    projection |= {"norm.weight": torch.ones(WIDTH), "norm.bias": noise(WIDTH)}
    pipe.unet._load_ip_adapter_weights([{"image_proj": projection, "ip_adapter": layers}])


def _refusals():
    pipe = build("sd")
    messages = {
        "mode must be one of": error_of(parallelize_unet, pipe, "no_sync"),
        "warmup_steps must be at least 1": error_of(parallelize_unet, pipe, **STALE, warmup_steps=0),
        "FluxTransformer2DModel": error_of(parallelize_unet, build("flux")),
    }
    _load_ip_adapter(pipe)
    images = {"ip_adapter_image_embeds": [noise(2, 1, 8)], **TALL}
    stock = call("sd", pipe, **images)
    adapted = outcome(call("sd", parallelize_unet(pipe), **images), stock)
    masks = {"ip_adapter_masks": [torch.ones(1, 1, 384, 32)]}
    messages["masked IP-Adapter"] = error_of(call, "sd", pipe, **images, cross_attention_kwargs=masks)
    messages["for transformers"] = error_of(wrapper.enable_fp8_transfers, pipe)
    messages["names no `blocks`"] = error_of(wrapper.enable_cache, pipe, wrapper.FirstBlockCache())
    pipe.enable_freeu(0.9, 0.2, 1.2, 1.4)
    messages["FreeU"] = error_of(call, "sd", pipe, **images)
    perturbed = parallelize_unet(diffusers.StableDiffusionPAGPipeline.from_pipe(build("sd")))
    messages["PAG"] = error_of(perturbed, "a cat", height=64, width=64, num_inference_steps=1, pag_scale=2.0)
    return messages, adapted


def _with_unet(**changes):
    pipe = build("sd")
    torch.manual_seed(0)
    pipe.unet = diffusers.UNet2DConditionModel.from_config({**pipe.unet.config, "_use_default_values": [], **changes})
    return pipe.to(rank_process.world.device)


# The latent upscaler has the first kind.
UNKNOWN = {
    "KDownBlock2D": {
        "down_block_types": ("KDownBlock2D", "KCrossAttnDownBlock2D", "KCrossAttnDownBlock2D"),
        "up_block_types": ("KCrossAttnUpBlock2D", "KCrossAttnUpBlock2D", "KUpBlock2D"),
        "block_out_channels": (32, 32, 32),
        "mid_block_type": None,
    },
    "ResnetDownsampleBlock2D": {"down_block_types": ("ResnetDownsampleBlock2D", *["CrossAttnDownBlock2D"] * 2)},
    "fuser.attn": {"attention_type": "gated"},
}


@pytest.mark.parametrize("layout", ["U2"])
def test_only_known_layers_and_arguments_are_cut_into_bands(ranks, layout):
    for messages, exact in ranks.run(layout, _other_unets):
        assert_exact([exact], layout)
        for expected, message in messages.items():
            assert expected in message


def _other_unets():
    def refusal(pipe, **changes):
        return error_of(lambda: call("sd", parallelize_unet(pipe), **TALL, **changes))

    messages = {name: refusal(_with_unet(**changes)) for name, changes in UNKNOWN.items()}
    messages["cross_attention_kwargs"] = refusal(build("sd"), cross_attention_kwargs={"regions": noise(1, 96)})
    injected = build("sd")
    injected.unet.mid_block.resnets[0].nonlinearity = torch.nn.AvgPool2d(3, 1, 1)
    messages["AvgPool2d at mid_block.resnets.0.nonlinearity"] = refusal(injected)

    def with_adapter(kind, channels):
        torch.manual_seed(0)
        adapter = diffusers.T2IAdapter(channels=channels, num_res_blocks=1, adapter_type=kind)
        pipe = diffusers.StableDiffusionAdapterPipeline.from_pipe(
            _with_unet(down_block_types=("CrossAttnDownBlock2D",) * 3), adapter=adapter
        )
        pipe.set_progress_bar_config(disable=True)
        return pipe.to(rank_process.world.device)

    image = {"image": picture(384, 32)}
    messages["T2I adapter"] = refusal(with_adapter("light_adapter", [8, 16, 16]), **image)
    adapted = [with_adapter("full_adapter", [8, 16, 16]) for _ in range(2)]
    upscaler = [_with_unet(only_cross_attention=(False, True, False)) for _ in range(2)]  # as the x4 upscaler's is
    return messages, [
        compare("sd", adapted[0], parallelize_unet(adapted[1]), **TALL, **image),
        compare("sd", upscaler[0], parallelize_unet(upscaler[1]), **TALL),
    ]


@wrapper.tokenwise
class WithABackend:
    """A UNet's stock processors call torch, whatever backend is set."""

    def __call__(self, attn, hidden_states, encoder_hidden_states=None, attention_mask=None):
        context = hidden_states if encoder_hidden_states is None else encoder_hidden_states
        tensors = (attn.to_q(hidden_states), attn.to_k(context), attn.to_v(context))
        heads = (tensor.unflatten(-1, (attn.heads, -1)) for tensor in tensors)
        return attn.to_out[0](dispatch_attention_fn(*heads, backend="_native_math").flatten(2))


@pytest.mark.parametrize("layout", ["U2"])
def test_bands_keep_the_users_backend(ranks, layout):
    assert_exact(ranks.run(layout, _with_a_backend), layout)


def _with_a_backend():
    stock, pipe = build("sdxl"), build("sdxl")
    for each in (stock, pipe):
        each.unet.set_attn_processor(WithABackend())
    with patch.object(kernels, "attend_partly", side_effect=AssertionError("torch's kernels ran")):
        return [compare("sdxl", stock, wrapper.parallelize(pipe), **TALL)]
