"""A LoRA is applied in full or refused, and whatever it changes leaves with it."""

import random

import diffusers
import pytest
import torch
from safetensors.torch import save_file

import wrapper
from harness.shared_files import DENOISERS, WAN, original_name, write
from harness.tensors import distance, noise
from tests.cli.test_commands import assert_same, generate
from tests.hub import publish
from tests.memory import placed
from tests.memory.placed import only_weights_count
from tests.parity import TOLERANCE, error_of, result_of
from tests.runtime.test_changes import _lora_weights
from tests.test_docs import ROOT
from tests.tiny import CASES
from wrapper.loading.loras import Loras

pytestmark = pytest.mark.cards


def made_by(pipe, name):
    return pipe(**CASES[name].call_arguments(pipe))[0]


def saved(tensors, file):
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, file)
    return str(file)


def factors_for(layer, seed):
    return 0.2 * noise(2, layer.in_features, seed=seed), 0.2 * noise(layer.out_features, 2, seed=seed + 1)


@torch.no_grad()
def distilling_lora(model, scale=1.0):
    """For Wan, as lightx2v's are. The model gets the weights that it stands for."""
    tensors = {}
    for seed, (name, weight) in enumerate(model.named_parameters()):
        key, change = f"diffusion_model.{original_name(name, WAN)}", 0.1 * noise(*weight.shape, seed=seed)
        if name.endswith(".weight") and weight.ndim == 2:
            down, up = factors_for(model.get_submodule(name.removesuffix(".weight")), seed)
            tensors |= {
                key.replace(".weight", ".lora_down.weight"): down,
                key.replace(".weight", ".lora_up.weight"): up,
            }
            change = up @ down
        else:
            tensors[key.replace(".weight", ".diff").replace(".bias", ".diff_b").replace(".modulation", ".diff_m")] = (
                change
            )
        weight += scale * change.to(weight.device)
    return tensors


def test_a_distilling_lora_changes_every_weight_and_leaves_whole(tmp_path):
    pipe, stock, changed = (CASES["wan"].build() for _ in range(3))
    file, loras = saved(distilling_lora(changed.transformer, 0.5), tmp_path / "a.safetensors"), Loras(pipe)
    loras.use([file], [0.5])
    assert distance(made_by(pipe, "wan"), made_by(changed, "wan")) < TOLERANCE
    loras.use([], [])
    assert distance(made_by(pipe, "wan"), made_by(stock, "wan")) == 0


@pytest.mark.parametrize("layout", ["U2"])
@pytest.mark.parametrize("kind", ["resident", "streamed"])
def test_it_works_on_fp8_files_for_two_experts(ranks, layout, kind, folders, tmp_path):
    stock, files = placed.build("wan-two-experts"), {}
    for name in ("transformer", "transformer_2"):
        files[name] = write(getattr(stock, name), tmp_path / name, "scaled", DENOISERS["wan"])
    loras = [f"transformer_2:{saved(distilling_lora(stock.transformer_2), tmp_path / 'low.safetensors')}"]
    results = ranks.run(layout, _with_files, folders("wan-two-experts"), kind, lora=loras, **files)
    assert all(distance(result, made_by(stock, "wan-two-experts")) < TOLERANCE for result in results)


@only_weights_count()
def _with_files(folder, kind, **files):
    return result_of("wan-two-experts", placed.load("wan-two-experts", folder, kind, **files)).cpu()


@torch.no_grad()
def test_a_dora_keeps_its_magnitudes(tmp_path):
    pipe, changed, tensors = CASES["sdxl"].build(), CASES["sdxl"].build(), {}
    for seed, (name, layer) in enumerate(changed.unet.named_modules()):
        if name.endswith(("to_q", "to_v", "to_out.0")):
            (down, up), magnitudes = factors_for(layer, seed), 1 + 0.2 * noise(layer.out_features, 1, seed=seed)
            own = {"lora_down.weight": down, "lora_up.weight": up, "alpha": torch.tensor(1.0), "dora_scale": magnitudes}
            tensors |= {f"lora_unet_{name.replace('.', '_')}.{key}": item for key, item in own.items()}
            direction = layer.weight + up @ down / 2
            layer.weight.copy_(magnitudes * direction / direction.norm(dim=1, keepdim=True))
    Loras(pipe).use([saved(tensors, tmp_path / "dora.safetensors")], [])
    assert distance(made_by(pipe, "sdxl"), made_by(changed, "sdxl")) < TOLERANCE


def test_control_loras_take_their_norms_and_their_wider_layer_with_them(tmp_path):
    def control_lora(seed):
        own = {f"transformer_blocks.0.attn.norm_{kind}.weight": 1 + noise(8, seed=seed) for kind in "qk"}
        own |= {"x_embedder.lora_A.weight": 0.2 * noise(2, 32, seed=seed), "x_embedder.lora_B.weight": noise(32, 2)}
        tensors = _lora_weights("flux", seed) | {f"transformer.{name}": item for name, item in own.items()}
        return saved(tensors, tmp_path / f"{seed}.safetensors")

    def stock_with(file):
        (stock := CASES["flux-control"].build(in_channels=16)).load_lora_weights(file)
        return made_by(stock, "flux-control")

    first, second = control_lora(0), control_lora(1000)
    loras = Loras(pipe := CASES["flux-control"].build(in_channels=16))
    for file in (first, second, first):
        loras.use([file], [])
        assert distance(made_by(pipe, "flux-control"), stock_with(file)) < TOLERANCE
    loras.use([], [])
    plain = CASES["flux"].build()
    assert distance(made_by(type(plain)(**pipe.components), "flux"), made_by(plain, "flux")) < TOLERANCE


def test_a_cached_lora_of_the_hub_loads_offline(tmp_path):
    file, stock = saved(_lora_weights("flux", 0), tmp_path / "own name.safetensors"), CASES["flux"].build()
    stock.load_lora_weights(file)
    for name in (publish(tmp_path, "someone/style"), "hf://someone/style/own name.safetensors"):
        Loras(pipe := CASES["flux"].build()).use([name], [])
        assert distance(made_by(pipe, "flux"), made_by(stock, "flux")) == 0


@pytest.mark.parametrize("seed", range(24))
def test_a_lora_with_a_tensor_added_dropped_or_renamed_is_refused_or_applied_as_it_is(seed, tmp_path):
    draw, changed = random.Random(seed), CASES["wan"].build()
    name, kind = draw.choice(["wan", "flux", "zimage"]), draw.choice(["add", "drop", "rename"])
    tensors = distilling_lora(changed.transformer) if name == "wan" else _lora_weights(name, 0)
    key = draw.choice(sorted(tensors))
    tensor, parts = tensors[key].clone() if kind == "add" else tensors.pop(key), key.split(".")
    parts[draw.randrange(len(parts))] += draw.choice(["9", "_x"])
    if kind != "drop":
        tensors[".".join(parts)] = tensor
    loras = Loras(pipe := CASES[name].build())
    try:
        loras.use([file := saved(tensors, tmp_path / "changed.safetensors")], [])
    except wrapper.WrapperError as error:
        assert file in str(error) and distance(made_by(pipe, name), made_by(CASES[name].build(), name)) == 0
    else:  # Only a whole weight's difference stands alone.
        assert kind == "drop" and ".diff" in key, (kind, key, parts)
        own = key.replace(".diff_b", ".bias").replace(".diff_m", ".modulation").replace(".diff", ".weight")
        for weight_name, weight in changed.transformer.named_parameters():
            if f"diffusion_model.{original_name(weight_name, WAN)}" == own:
                weight.data -= tensor
        assert distance(made_by(pipe, name), made_by(changed, name)) < TOLERANCE


def test_a_lora_for_another_model_is_refused_with_its_name(tmp_path):
    file = saved(_lora_weights("flux", 0), tmp_path / "flux.safetensors")
    assert file in error_of(Loras(CASES["wan"].build()).use, [file], [])


@pytest.mark.parametrize("offloading", ["model", "sequential", "group"])
def test_the_tiny_trained_model_takes_each_offloading_flag_with_a_lora(ranks, offloading, tmp_path):
    model = diffusers.FluxTransformer2DModel.from_pretrained(ROOT / "examples/shapes/transformer")
    down, up = factors_for(model.proj_out, 0)
    lora = saved(
        {"transformer.proj_out.lora_A.weight": down, "transformer.proj_out.lora_B.weight": up},
        tmp_path / "a.safetensors",
    )
    words = ["--model", ROOT / "examples/shapes", "--prompt", "a red circle on white", "--lora", lora, "--height", 32]
    words += ["--width", 32, "--max_sequence_length", 6, "--num_inference_steps", 2]
    offloaded, _ = generate(ranks, 1, tmp_path / "offloaded", *words, f"--enable_{offloading}_cpu_offload")
    assert_same(offloaded, generate(ranks, 1, tmp_path / "placed", *words)[0])
