import importlib.util
import json

import diffusers
import pytest
import torch
from safetensors.torch import load_file, save_file

import wrapper
from harness import ranks as rank_process
from harness.ranks import replica_size
from harness.tensors import distance
from tests.hub import publish
from tests.memory.test_sharding import share_held
from tests.parity import TOLERANCE, assert_exact, build, compare, error_of
from tests.tiny import CASES, modular
from wrapper.loading.checkpoint import Checkpoint

pytestmark = pytest.mark.cards


@pytest.mark.parametrize("layout", ["U3", "D2xU2"])
@pytest.mark.parametrize("name", ["flux-controlnet", "wan-two-experts", "zimage"])
def test_it_loads_into_the_parallel_sharded_form(ranks, layout, name, tmp_path):
    CASES[name].build().save_pretrained(tmp_path, max_shard_size="50KB")
    results = ranks.run(layout, _load, name, tmp_path)
    assert_exact([[result] for result, _ in results], layout)
    assert all(held < 1.15 / replica_size(layout) for _, held in results)


def _load(name, folder):
    pipe = wrapper.load_pipeline(folder, dtype=torch.float32)
    held = max(share_held(pipe.transformer), share_held(pipe.text_encoder))
    return compare(name, build(name), pipe, output_type="pt"), held


@pytest.mark.parametrize("layout", ["U1", "C2"])
def test_a_hub_id_in_bf16_gives_what_from_pretrained_gives(ranks, layout, tmp_path):
    CASES["wan"].build().save_pretrained(tmp_path)
    publish(tmp_path, "someone/wan")
    assert set(ranks.run(layout, _from_hub, tmp_path)) == {0}


def _from_hub(folder):
    pipe = wrapper.load_pipeline("someone/wan")
    dtypes = {"default": torch.bfloat16, "vae": torch.float32}
    stock = diffusers.WanPipeline.from_pretrained(folder, torch_dtype=dtypes).to(rank_process.world.device)
    assert (pipe.transformer.dtype, pipe.vae.dtype) == (torch.bfloat16, torch.float32)
    return compare("wan", stock, pipe, output_type="pt").distance


@pytest.mark.parametrize("layout", ["U2"])
@pytest.mark.parametrize("form", ["classic", "modular"])
def test_a_modular_pipeline(ranks, layout, form, tmp_path):
    (modular.build("wan") if form == "modular" else CASES["wan"].build()).save_pretrained(str(tmp_path))
    asked = {"pipeline_class": diffusers.ModularPipeline} if form == "classic" else {}
    for error, held in ranks.run(layout, _modular, tmp_path, **asked):
        assert error < TOLERANCE and held < 0.6


def _modular(folder, **asked):
    pipe = wrapper.load_pipeline(folder, dtype=torch.float32, guider=diffusers.ClassifierFreeGuidance(3.0), **asked)
    stock = modular.build("wan").to(rank_process.world.device)
    videos = [each(**modular.arguments("wan", output="videos", output_type="pt")) for each in (pipe, stock)]
    return distance(*videos), share_held(pipe.transformer)


def _truncate(file):
    file.write_bytes(file.read_bytes()[:-100])


def _changing(change):
    def damage(file):
        weights = {name: weight.clone() for name, weight in load_file(file).items()}
        change(weights, max(weights))
        save_file(weights, file, {"format": "pt"})

    return damage


def _quantise(file):
    file.write_text(json.dumps(json.loads(file.read_text()) | {"quantization_config": {"quant_method": "torchao"}}))


WEIGHTS = "transformer/diffusion_pytorch_model.safetensors"
DAMAGE = {
    "missing": (WEIGHTS, lambda file: file.unlink()),
    "truncated": (WEIGHTS, _truncate),
    "reshaped": (WEIGHTS, _changing(lambda weights, name: weights.update({name: torch.zeros(3)}))),
    "short of a weight": (WEIGHTS, _changing(lambda weights, name: weights.pop(name))),
    "a truncated VAE": ("vae/diffusion_pytorch_model.safetensors", _truncate),
    "a mismatched VAE": ("vae/diffusion_pytorch_model.safetensors", _changing(lambda weights, name: weights.pop(name))),
    "a mismatched encoder": (
        "text_encoder/model.safetensors",
        _changing(lambda weights, name: weights.pop(min(weights))),
    ),
    "a truncated index": ("model_index.json", _truncate),
    "quantised": ("transformer/config.json", _quantise),
}


@pytest.mark.parametrize("layout", ["U2"])
@pytest.mark.parametrize("kind", DAMAGE)
def test_a_bad_checkpoint_ends_every_rank_with_the_files_name(ranks, layout, kind, tmp_path):
    CASES["flux"].build().save_pretrained(tmp_path)
    file, damage = DAMAGE[kind]
    damage(tmp_path / file)
    assert all(file in message for message in ranks.run(layout, error_of, wrapper.load_pipeline, tmp_path))


@pytest.mark.parametrize("layout", ["U2"])
def test_a_weight_that_the_model_does_not_use_is_ignored(ranks, layout, tmp_path):
    CASES["flux"].build().save_pretrained(tmp_path)
    _changing(lambda weights, name: weights.update(more=torch.zeros(3)))(tmp_path / WEIGHTS)
    assert_exact([[result] for result, _ in ranks.run(layout, _load, "flux", tmp_path)], layout)


@pytest.mark.parametrize("layout", ["U2"])
def test_a_pipeline_with_no_place_for_the_second_expert_is_refused(ranks, layout, tmp_path):
    CASES["wan-two-experts"].build().save_pretrained(tmp_path)
    asked = {"pipeline_class": diffusers.WanVideoToVideoPipeline}
    assert all(
        "`transformer_2`" in text for text in ranks.run(layout, error_of, wrapper.load_pipeline, tmp_path, **asked)
    )


@pytest.mark.skipif(importlib.util.find_spec("torchvision") is not None, reason="torchvision is installed")
@pytest.mark.parametrize("kind", ["PixtralProcessor", "Qwen2VLProcessor"])
def test_a_missing_package_is_named_before_any_weight_is_read(kind, tmp_path):
    index = {"_class_name": "Flux2Pipeline", "tokenizer": ["transformers", kind]}
    (tmp_path / "model_index.json").write_text(json.dumps(index))
    assert "pip install torchvision" in error_of(Checkpoint(str(tmp_path)).check)


@pytest.mark.parametrize("layout", ["U2"])
@pytest.mark.parametrize("memory_limit", [None, "auto"])
def test_a_component_that_is_given_is_used_though_the_pipeline_calls_it_optional(ranks, layout, memory_limit, tmp_path):
    CASES["wan-two-experts"].build().save_pretrained(tmp_path)
    assert all(ranks.run(layout, _with_own_expert, tmp_path, memory_limit))


def _with_own_expert(folder, memory_limit):
    own = build("wan").transformer
    return wrapper.load_pipeline(folder, memory_limit=memory_limit, transformer_2=own).transformer_2 is own
