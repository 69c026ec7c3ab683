from unittest.mock import patch

import diffusers
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import wrapper
from harness import ranks as rank_process
from harness.ranks import once, replica_size
from harness.tensors import distance, noise, randomise_zeros
from tests.parity import TOLERANCE, assert_exact, build, call, compare, error_of, on_device
from tests.tiny import CASES, more, parts

pytestmark = pytest.mark.cards

VAES = ["flux", "flux2", "qwen", "qwen21", "wan", "wan-2.2"]


def _pipeline(name):
    pipe = build(name.partition("-")[0])
    if name == "wan-2.2":
        torch.manual_seed(0)
        shape = {"is_residual": True, "patch_size": 2, "in_channels": 12, "out_channels": 12, "decoder_base_dim": 8}
        pipe.vae = diffusers.AutoencoderKLWan(**parts.VIDEO_VAE | shape).eval().to(pipe.device)
    return pipe


@torch.no_grad()
def _round_trip(name, vae, rows, batch=1):
    """A decoded latent, and what it encodes to."""
    frames = () if name.startswith("flux") else (3,) if name.startswith("wan") else (1,)
    latent = on_device(noise(batch, 4, *frames, rows, 3, seed=rank_process.world.replica)).to(vae.dtype)
    picture = vae.decode(latent).sample
    return picture, vae.encode(on_device(noise(*picture.shape)).to(vae.dtype)).latent_dist.parameters


def _round_trips(name, sizes, prepare, in_parallel):
    pipe = _pipeline(name)
    if prepare:
        prepare(pipe.vae)
    if in_parallel:
        assert wrapper.parallelize_vae(pipe) is pipe
    return [_round_trip(name, pipe.vae, *size) for size in sizes]


def _distances(name, sizes, prepare=None):
    expected = once(_round_trips)(name, sizes, prepare, in_parallel=False)
    actual = _round_trips(name, sizes, prepare, in_parallel=True)
    return [distance(*pair) for pairs in zip(actual, expected, strict=True) for pair in zip(*pairs, strict=True)]


@pytest.mark.parametrize("layout", ["U3", "C2xU2", "D2xU2"])
@pytest.mark.parametrize("name", VAES)
def test_any_size_decodes_and_encodes_to_the_stock_result(ranks, layout, name):
    for distances in ranks.run(layout, _distances, name, [(1,), (4,), (7, 2), (25,)]):
        assert max(distances) < TOLERANCE, distances


@pytest.mark.parametrize("layout", ["U3"])
@pytest.mark.parametrize("name", ["ltx2", *more.H3_VAES])
def test_reflected_padding_and_a_decoder_that_is_a_transformer(ranks, layout, name):
    for error, work in ranks.run(layout, _video_vae, name):
        assert error < TOLERANCE and work < 0.5


@torch.no_grad()
def _video_vae(name):
    def run():
        with FlopCounterMode(display=False) as flops:
            videos = [pipe.vae.decode(on_device(noise(1, 4, *frames, rows, 2))).sample for rows in (3, 7)]
        return [
            videos,
            pipe.vae.encode(on_device(noise(1, 3, *[1] * len(frames), 128, 64))).latent_dist.mean,
        ], flops.get_total_flops()

    torch.manual_seed(0)
    pipe, frames = build("wan"), (2,) if name == "ltx2" else more.H3_VAES[name][1]
    pipe.vae = (more.ltx2_vae() if name == "ltx2" else more.h3_vae(name)).eval().to(pipe.device)
    randomise_zeros(pipe.vae)
    expected, stock_flops = run()
    wrapper.parallelize_vae(pipe)
    actual, flops = run()
    return distance(actual, expected), flops / stock_flops


def test_a_decoder_that_draws_noise_is_refused():
    pipe = CASES["ltx2"].build()
    pipe.vae = type(pipe.vae).from_config(pipe.vae.config, decoder_inject_noise=(True,) * 4)
    assert "draws noise" in error_of(wrapper.parallelize_vae, pipe)


def _channels_last(vae):
    formats = {torch.nn.Conv2d: torch.channels_last, torch.nn.Conv3d: torch.channels_last_3d}
    for layer in vae.modules():
        for kind, memory_format in formats.items():
            if isinstance(layer, kind):
                layer.to(memory_format=memory_format)


@pytest.mark.parametrize("layout", ["U2"])
@pytest.mark.parametrize("name", ["flux", "wan"])
def test_channels_last(ranks, layout, name):
    for distances in ranks.run(layout, _distances, name, [(4,), (7, 2)], _channels_last):
        assert max(distances) < TOLERANCE, distances


def _tile_and_slice(vae):
    vae.enable_slicing()
    if isinstance(vae, diffusers.AutoencoderKL):
        vae.enable_tiling()
        vae.tile_sample_min_size, vae.tile_latent_min_size = 32, 4
    else:
        vae.enable_tiling(32, 32, 24, 24)


@pytest.mark.parametrize("layout", ["U2"])
@pytest.mark.parametrize("name", ["flux", "qwen", "wan"])
def test_tiling_and_slicing(ranks, layout, name):
    for distances in ranks.run(layout, _distances, name, [(10, 2), (2,)], _tile_and_slice):
        assert max(distances) < TOLERANCE, distances


@pytest.mark.parametrize("layout", ["U3"])
@pytest.mark.parametrize("name", ["flux", "wan"])
def test_bf16_and_the_work_per_rank(ranks, layout, name):
    for wrapped, stock, work in ranks.run(layout, _bf16, name):
        assert 0 < wrapped <= 1.5 * stock and work < 1.15 / replica_size(layout)


def _bf16(name):
    pipe = _pipeline(name)
    results, flops = [_round_trip(name, pipe.vae, 12)], []
    for step in (lambda pipe: pipe.to(torch.bfloat16), wrapper.parallelize_vae):
        with FlopCounterMode(display=False) as counter:
            results.append(_round_trip(name, step(pipe).vae, 12))
        flops.append(counter.get_total_flops())
    return distance(results[2], results[0]), distance(results[1], results[0]), flops[1] / flops[0]


@pytest.mark.parametrize("layout", ["C2"])
@pytest.mark.parametrize("name", ["flux-inpaint", "flux2-klein", "qwen-edit", "wan-i2v", "zimage-img2img"])
def test_in_a_pipeline_twice_over_and_restored(ranks, layout, name):
    for wrapped, restored, has_stock_keys in ranks.run(layout, _in_pipeline, name):
        assert_exact([[wrapped]], layout)
        assert restored.distance == 0 and has_stock_keys


def _in_pipeline(name):
    stock, pipe = build(name), wrapper.parallelize(wrapper.parallelize_vae(wrapper.parallelize_vae(build(name))))
    wrapped = compare(name, stock, pipe, output_type="pt")
    has_stock_keys = list(pipe.vae.state_dict()) == list(stock.vae.state_dict())
    wrapper.restore(pipe)
    with patch("wrapper.memory.vae.current_mesh", side_effect=AssertionError):
        return wrapped, compare(name, stock, pipe, output_type="pt"), has_stock_keys


@pytest.mark.parametrize("layout", ["U2"])
def test_a_preview_on_one_rank_does_not_hang_and_mistakes_are_named(ranks, layout):
    for previewed, different, unknown in ranks.run(layout, _preview_and_mistakes):
        assert previewed < TOLERANCE
        assert "disagree on `the input of Decoder`" in different and "AutoencoderKLMochi" in unknown


@torch.no_grad()
def _preview_and_mistakes():
    def preview(pipe, step, timestep, tensors):
        pipe.vae.decode(on_device(noise(1, 4, 8, 8)))
        return tensors

    rank, pipe = rank_process.world.rank, wrapper.parallelize_vae(build("flux"))
    actual, _ = call("flux", pipe, output_type="pt", callback_on_step_end=None if rank else preview)
    return (
        distance(actual, call("flux", build("flux"), output_type="pt")[0]),
        error_of(pipe.vae.decode, on_device(noise(1, 4, 8, 8, seed=rank))),
        error_of(wrapper.parallelize_vae, build("mochi")),
    )
