"""A VAE that works on bands in turn: it is exact, needs what is planned, and is chosen only if nothing else fits."""

from collections import defaultdict

import diffusers
import pytest
import torch

import wrapper
from harness.tensors import distance, noise
from tests.memory import placed
from tests.memory.test_vae import _pipeline
from tests.parity import TOLERANCE, on_device, result_of
from tests.tiny import CASES
from wrapper.distributed.mesh import current_mesh
from wrapper.memory import activations, survey
from wrapper.memory.choice import least_peak
from wrapper.memory.placement import placing_of
from wrapper.memory.vae_turns import _stages_of, can_take_turns, taking_turns
from wrapper.plans.geometry import Demand, Geometry
from wrapper.runtime.generation import Generation, as_current
from wrapper.runtime.guidance.base import Guidance
from wrapper.runtime.hooks import attached


@pytest.mark.cards
@pytest.mark.parametrize("layout", ["U1", "U3"])
@pytest.mark.parametrize("name", ["wan", "wan-2.2", "qwen", "qwen21"])
def test_any_bands_give_the_stock_result(ranks, layout, name):
    for distances in ranks.run(layout, _distances, name):
        assert max(distances) < TOLERANCE, distances


@torch.no_grad()
def _distances(name):
    def round_trip(rows):
        pixels = vae.decode(on_device(noise(1, 4, 3 if name.startswith("wan") else 1, rows, 1))).sample
        return pixels, vae.encode(on_device(noise(*pixels.shape))).latent_dist.parameters

    vae, mesh, distances = _pipeline(name).vae, current_mesh(), []
    assert can_take_turns(vae)
    seen = defaultdict(list)  # the rows that reach each half's last norm
    for half in (vae.decoder, vae.encoder):
        half.norm_out.register_forward_hook(wrapper.tokenwise(lambda norm, _, maps: seen[norm].append(maps.shape[-2])))
    for rows, turns in ((2, 4), (31, 2)):
        seen.clear()
        expected = round_trip(rows)
        with attached(taking_turns(vae, turns)), as_current(Generation(mesh, {}, Guidance(mesh))):
            distances += map(distance, round_trip(rows), expected)
    for half in (vae.decoder, vae.encoder):
        assert min(seen[half.norm_out]) < max(seen[half.norm_out]), "It only ever ran on the whole map."
    return distances


@torch.no_grad()
def test_a_bands_margin_is_as_far_as_a_nan_spreads():
    """The farthest rows count so little that a distance would not miss one."""
    decoder = CASES["wan"].build().vae.decoder
    for index, (block, scale, margin) in enumerate(_stages_of(decoder)):
        maps = torch.zeros(1, block.resnets[0].in_dim, 1, 20, 1)
        maps[..., 0, :] = torch.nan
        for layer in (*decoder.up_blocks[index:], decoder.conv_out):
            maps = layer(maps)
        last_spoilt_row = int(maps.isnan().nonzero()[:, 3].max())
        assert last_spoilt_row * scale // 8 == margin


def test_only_a_vae_that_mixes_distant_rows_nowhere_but_in_its_middle_takes_turns():
    tiled, attending = (CASES["wan"].build().vae for _ in range(2))
    tiled.enable_tiling()
    attending = type(attending).from_config(attending.config, attn_scales=[1.0])
    assert not any(
        map(can_take_turns, (tiled, attending, *(CASES[name].build().vae for name in ("flux", "ltx2", "mochi"))))
    )


@pytest.mark.parametrize("turns", [2, 8])
def test_the_plan_bounds_what_the_real_vae_needs_at_720p(turns):
    with torch.device("meta"):
        vae, latents, video = (
            diffusers.AutoencoderKLWan(),
            torch.empty(1, 16, 3, 90, 160),
            torch.empty(1, 3, 9, 720, 1280),
        )
    geometry, demand = Geometry(None, vae), Demand(720, 1280, 9)
    whole, pixels = activations.of_vae(geometry, demand)
    planned = survey._in_bands(geometry, demand, whole, turns)
    with attached(taking_turns(vae, turns)):
        needed = activations.peak_of(lambda: (vae.decode(latents) and None, vae.encode(video)))
    assert needed <= planned + pixels < 1.35 * needed and needed < {2: 0.6, 8: 0.3}[turns] * whole


@pytest.mark.cards
@pytest.mark.parametrize("layout", ["U1", "U2"])
def test_a_call_whose_vae_would_not_fit_takes_turns_unless_a_hook_needs_whole_maps(ranks, layout, folders):
    for error, turns, rows, hooked_rows, is_stock in ranks.run(layout, _under_a_limit, folders("wan-i2v-two-experts")):
        assert error < TOLERANCE and turns > 1 and rows < 512 / turns and hooked_rows == {512} and is_stock


def _under_a_limit(folder):
    def call(pipe):
        return result_of(name, pipe, grid=(32, 2), num_frames=5, num_inference_steps=2, output_type="pt")

    name, rows, hooked_rows = "wan-i2v-two-experts", [], set()
    pipe, stock = wrapper.load_pipeline(folder, dtype=torch.float32, memory_limit="1GB"), placed.build(name)
    placing, last = placing_of(pipe), pipe.vae.decoder.norm_out
    placing.place(pipe, Demand(512, 32, 5, text=7), current_mesh())
    assert placing.placement.vae_turns == 1
    placing.limit = 1.01 * least_peak(placing.plan.sizes, placing.plan.machine)
    last.register_forward_hook(wrapper.tokenwise(lambda _, __, maps: rows.append(maps.shape[-2])))
    errors, most_rows = [distance(call(pipe), expected := call(stock))], max(rows)
    last.register_forward_hook(lambda _, __, maps: hooked_rows.add(maps.shape[-2]))
    errors.append(distance(call(pipe), expected))
    return max(errors), placing.placement.vae_turns, most_rows - 16, hooked_rows, "_decode" not in vars(pipe.vae)
