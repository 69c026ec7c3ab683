"""Every placement gives the stock result, with everything that a user may add."""

import copy
import itertools
from dataclasses import replace
from unittest.mock import patch

import diffusers
import pytest
import torch
from torch.nn.functional import linear

import wrapper
from harness import ranks as rank_process
from harness.tensors import distance, noise
from tests.layouts import some_of
from tests.memory import placed
from tests.memory.placed import KINDS, build, kind_of, only_weights_count
from tests.parity import TOLERANCE, call, error_of, outcome, result_of
from tests.runtime.test_changes import _lora_weights
from wrapper.distributed.mesh import current_mesh
from wrapper.loading.component import Component
from wrapper.loading.quantising import quantised
from wrapper.memory import activations
from wrapper.memory.blocks import is_on_card, size_in, slots_of
from wrapper.memory.choice import RESERVE, least_peak
from wrapper.memory.placement import placing_of
from wrapper.memory.survey import named_models, parts_of
from wrapper.plans.geometry import Demand, Geometry
from wrapper.runtime.adapter import models_of

pytestmark = pytest.mark.cards

PIXELS = {"output_type": "pt"}


@rank_process.once
def stock_call(name):
    return call(name, build(name), **PIXELS)


def stock_result(name):
    return stock_call(name)[0]


_USUAL = {"flux-controlnet": "U2", "qwen": "U2 C2", "wan-two-experts": "C2", "zimage": "U2", "sdxl": "U2"}


@pytest.mark.parametrize(
    ("layout", "name"),
    [
        pytest.param(layout, name, marks=() if layout in usual.split() else pytest.mark.exhaustive)
        for layout in ("U1", "U2", "U3", "C2", "C2xU2")
        for name, usual in _USUAL.items()
    ],
)
def test_each_placement_is_exact_and_keeps_to_its_room(ranks, layout, name, folders):
    kinds = ["resident", "in turn", "streamed"] + (["modulation ahead"] if name in ("flux-controlnet", "qwen") else [])
    for results in ranks.run(layout, _in_each_placement, name, folders(name), kinds):
        assert list(results) == kinds
        assert all(result.distance < TOLERANCE and 0 < used <= 1 for result, used in results.values()), results
        assert all(result.work < 1.6 / rank_process.replica_size(layout) for result, _ in results.values()), results


def weights_on_the_card(pipe):
    slots = itertools.chain(*map(slots_of, models_of(pipe).values()))
    return size_in(slot for slot in slots if slot.weight.device == rank_process.world.device)


@only_weights_count()
def _in_each_placement(name, folder, kinds):
    pipe, results = placed.load(name, folder, "resident"), {}
    for kind in kinds:
        placing, held = placing_of(placed.lowered(pipe, kind)), []

        @wrapper.tokenwise
        def weigh(*_, held=held):
            held.append(weights_on_the_card(pipe))

        # A block's hook also sees the blocks that are being streamed.
        blocks = [block for parts in parts_of(named_models(pipe), {}).values() for block in parts.blocks[-2:]]
        handles = [block.register_forward_hook(weigh) for block in blocks]
        result = outcome(call(name, pipe, **PIXELS), stock_call(name))
        results[kind_of(pipe)] = result, max(held) / (placing.limit * (1 - RESERVE))
        for handle in handles:
            handle.remove()
    return results


def _with_a_lora(pipe):
    weights = _lora_weights("flux", 0)
    for key, size in (("A", (2, 32)), ("B", (192, 2))):  # It modulates, so it may be computed ahead.
        weights[f"transformer.transformer_blocks.0.norm1.linear.lora_{key}.weight"] = torch.full(size, 0.2)
    pipe.load_lora_weights(weights, adapter_name="a")


CHANGES = {
    "a LoRA": _with_a_lora,
    "a cache": lambda pipe: wrapper.enable_cache(pipe, wrapper.FirstBlockCache(threshold=10)),
    "a fused LoRA": lambda pipe: (pipe.fuse_lora(), pipe.unload_lora_weights()),
    "one row": lambda pipe: pipe.transformer.transformer_blocks[0].ff.net[2].weight.data[3].add_(1),
}


@pytest.mark.parametrize("layout", some_of(["U2", "C2xU2"], "U2"))
@pytest.mark.parametrize("kind", some_of(KINDS, "shards", "streamed"))
def test_loras_caches_guidance_and_edits(ranks, layout, kind, folders):
    for errors, kinds in ranks.run(layout, _changed, folders("flux"), kind):
        assert max(errors) < TOLERANCE and kinds[0] == kind, errors


@only_weights_count()
def _changed(folder, kind):
    pipe, stock, errors, kinds = placed.load("flux", folder, kind), build("flux"), [], []

    def compare():
        errors.append(distance(*(result_of("flux", each, num_inference_steps=3, **PIXELS) for each in (pipe, stock))))
        kinds.append(kind_of(pipe))

    compare()
    for change in list(CHANGES.values())[: 2 if kind == "shards" else None]:  # Shards cannot be fused.
        change(pipe), change(stock)
        placed.lowered(pipe, kind) if kind in ("modulation ahead", "shards") else None
        compare()
    placed.lowered(pipe, "streamed")  # What was edited on the card now leaves it.
    compare()
    wrapper.restore(pipe), wrapper.restore(stock)
    return [*errors, distance(result_of("flux", pipe), result_of("flux", stock))], kinds


@pytest.mark.parametrize("layout", ["U2"])
def test_compiled_blocks_share_their_graph_wherever_their_weights_are(ranks, layout, folders):
    for errors, graphs in ranks.run(layout, _compiled, folders("qwen")):
        assert max(errors) < TOLERANCE and graphs == [1, 1]


@only_weights_count()
def _compiled(folder):
    pipe, errors, graphs, counts = placed.load("qwen", folder, "streamed"), [], [], []
    torch.compiler.reset()
    pipe.transformer.compile_repeated_blocks(fullgraph=True, backend=lambda graph, _: graphs.append(0) or graph)
    call = {"negative_prompt_embeds": None, "negative_prompt_embeds_mask": None}
    for kind in ("streamed", "modulation ahead"):
        with rank_process.untraced():
            errors.append(
                distance(*(result_of("qwen", each, **call) for each in (placed.lowered(pipe, kind), build("qwen"))))
            )
        counts.append(len(graphs))
    return errors, counts


@pytest.mark.parametrize("kind", ["w8a8_int8", "w8a8_fp8"])
def test_with_8_bit_activations_a_token_does_not_depend_on_the_others(kind):
    with patch("torchao.float8.inference.is_MI300", return_value=True):  # The CPU has a kernel too.
        weight = quantised(stock := noise(32, 32).bfloat16(), kind)
    tokens = (noise(6, 32, seed=1) * torch.arange(6)[:, None]).bfloat16()
    whole, parts = linear(tokens, weight), [linear(part, weight) for part in tokens.split(2)]
    assert whole.equal(torch.cat(parts)) and 1e-3 < distance(whole, linear(tokens, stock)) < 0.1


@pytest.mark.simulated
@pytest.mark.parametrize("layout", ["U1"])
def test_a_card_with_no_fp8_products_is_told_so(ranks, layout, folders):
    options = {"memory_limit": "auto", "quantize": "w8a8_fp8"}
    assert "Take fp8 or" in ranks.run(layout, error_of, wrapper.load_pipeline, folders("flux"), **options)[0]


# With 8-bit activations, the rounding of another division can move a number to the next level.
@pytest.mark.parametrize(
    ("layout", "quantize"),
    [pytest.param("U2", "int8", marks=pytest.mark.exhaustive), ("U2", "fp8"), ("U1", "w8a8_int8")],
)
def test_quantised_weights_are_torchaos_and_stream(ranks, layout, quantize, folders):
    for errors, effect in ranks.run(layout, _quantised, folders("flux"), quantize):
        assert max(errors) < TOLERANCE < effect < 0.1


@only_weights_count()
def _quantised(folder, kind):
    from torchao import quantization

    config = {
        "int8": quantization.Int8WeightOnlyConfig,
        "fp8": quantization.Float8WeightOnlyConfig,
        "w8a8_int8": quantization.Int8DynamicActivationInt8WeightConfig,
    }[kind]
    stock, pipe = build("flux"), placed.load("flux", folder, "resident", quantize=kind)
    for blocks in (stock.transformer.transformer_blocks, stock.transformer.single_transformer_blocks):
        quantization.quantize_(blocks, config(set_inductor_config=False))
    expected = result_of("flux", stock, **PIXELS)
    results = [result_of("flux", placed.lowered(pipe, each), **PIXELS) for each in ("resident", "streamed")]
    return [distance(result, expected) for result in results], distance(expected, stock_result("flux"))


@pytest.mark.parametrize("layout", ["U2"])
@pytest.mark.parametrize(
    ("kind", "failing"),
    [("resident", [0, 1]), ("shards", [0]), pytest.param("modulation ahead", [1], marks=pytest.mark.exhaustive)],
)
def test_a_call_that_runs_out_of_memory_steps_down_and_is_repeated(ranks, layout, kind, failing, folders):
    for error, peaks, last_error in ranks.run(layout, _out_of_memory, folders("flux"), kind, failing):
        assert error < TOLERANCE and len(peaks) == 2 and peaks[1] < peaks[0] and "no room" in last_error


@only_weights_count()
def _out_of_memory(folder, kind, failing):
    pipe, peaks = placed.load("flux", folder, kind), []

    @wrapper.tokenwise
    def note(*_):
        if (peak := placing_of(pipe).placement.peak) not in peaks:
            peaks.append(peak)

    @wrapper.tokenwise
    def fail(*_):
        if failing is None or (len(peaks) == 1 and rank_process.world.rank in failing):
            raise torch.OutOfMemoryError("There is no room.")

    pipe.transformer.x_embedder.register_forward_hook(note)
    pipe.transformer.single_transformer_blocks[0].proj_mlp.register_forward_hook(fail)
    error, seen = distance(result_of("flux", pipe, **PIXELS), stock_result("flux")), list(peaks)
    failing = None  # At the last step down, the error is the caller's.
    return error, seen, error_of(result_of, "flux", pipe)


@pytest.mark.parametrize("layout", ["U2"])
def test_each_call_is_placed_for_its_own_size(ranks, layout, folders):
    for placements, error, refusal, is_decoded_alone in ranks.run(layout, _sizes, folders("flux")):
        assert placements == [("resident", False), ("resident", True)] and error < TOLERANCE
        assert "This call needs about" in refusal and is_decoded_alone


def _sizes(folder):
    pipe = wrapper.load_pipeline(folder, dtype=torch.float32, memory_limit="1GB")
    placing, placements = placing_of(pipe), []
    for _ in range(2):
        sizes = {"height": 256, "width": 256, "num_inference_steps": 1, **PIXELS}
        result = result_of("flux", pipe, **sizes)
        placements.append((placing.placement.kind, placing.placement.divides_vae))
        placing.limit = 0.8 * placing.placement.peak
    latents = torch.ones(1, pipe.vae.config.latent_channels, 4, 4, device=rank_process.world.device)
    with torch.no_grad():
        is_decoded_alone = rank_process.world.rank > 0 or bool(pipe.vae.decode(latents).sample.isfinite().all())
    error = distance(result, result_of("flux", build("flux"), **sizes))
    return placements, error, error_of(result_of, "flux", pipe, height=2048, width=2048), is_decoded_alone


@pytest.mark.parametrize("layout", ["U2"])
def test_a_fast_card_with_no_room_for_its_share_gets_a_smaller_one(ranks, layout, folders):
    for shares, error in ranks.run(layout, _short_of_room, folders("flux")):
        assert shares == [(3, 1), (1, 1)] and error < TOLERANCE


def _short_of_room(folder):
    pipe, mesh, shares = wrapper.load_pipeline(folder, dtype=torch.float32, memory_limit="1GB"), current_mesh(), []
    placing, size = placing_of(pipe), {"grid": (16, 16), "num_inference_steps": 1}
    with (
        patch.object(mesh, "replica_grid", replace(mesh.replica_grid, speeds=(3e9, 1e9))),
        patch.object(activations, "of_vae", return_value=(0, 0)),
    ):
        for _ in range(2):
            result = result_of("flux", pipe, **size)
            shares.append(mesh.replica_grid.shares.weights)
            placing.limit = least_peak(placing.plan.sizes, placing.plan.machine) - 1
    return shares, distance(result, result_of("flux", build("flux"), **size))


@pytest.mark.parametrize("layout", ["U2"])
def test_a_limit_that_nothing_fits_is_refused_before_any_weight_is_read(ranks, layout, folders):
    for too_low, no_unit, no_limit in ranks.run(layout, _refusals, folders("flux")):
        assert "needs about" in too_low and "memory_limit must be" in no_unit and "cannot be sharded" in no_limit


def _refusals(folder):
    with patch.object(Component, "load", side_effect=AssertionError):
        options = [{"memory_limit": "10KB"}, {"memory_limit": 20}, {"quantize": "int8"}]
        return [error_of(wrapper.load_pipeline, folder, **each) for each in options]


@pytest.mark.parametrize("layout", ["U2"])
def test_models_called_alone_a_copy_and_the_users_own_offloading(ranks, layout, folders):
    for errors, passes, description in ranks.run(layout, _outside_a_call, folders("flux")):
        assert max(errors) < TOLERANCE and "Placement: by your own offloading" in description
        assert passes[0] == 0 < passes[-1]


@only_weights_count()
def _outside_a_call(folder):
    pipe, stock, device = placed.load("flux", folder, "streamed"), build("flux"), rank_process.world.device
    result_of("flux", pipe)
    errors, kept = [], []
    for _ in range(3):  # An encoder that runs again and again stays on the card.
        embeddings = [each.text_encoder_2(torch.arange(5)[None].to(device))[0] for each in (pipe, stock)]
        errors.append(distance(*(each.detach() for each in embeddings)))
        kept.append(sum(is_on_card(weight, device) for weight in pipe.text_encoder_2.encoder.block.parameters()))
    errors.append(distance(result_of("flux", copy.deepcopy(pipe), **PIXELS), stock_result("flux")))
    pipe.enable_model_cpu_offload(device=device)
    errors.append(distance(result_of("flux", pipe, **PIXELS), stock_result("flux")))
    return errors, kept, wrapper.describe(pipe)


@pytest.mark.parametrize("kind", ["AutoencoderKL", "AutoencoderKLWan", "AutoencoderKLQwenImage"])
def test_the_main_vaes_are_tried_on_the_meta_device(kind):
    with torch.device("meta"):
        geometry = Geometry(None, getattr(diffusers, kind)())
    small, large = (activations.of_vae(geometry, Demand(side, side))[0] for side in (256, 512))
    assert large == 4 * small > 0
