"""Every tensor of a shared file is applied, or the file is refused."""

import json
import random
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import wrapper
from harness import ranks as rank_process
from harness.shared_files import DENOISERS, FORMS, GGUF_FORMS, write, write_encoder
from harness.tensors import distance
from tests.hub import publish
from tests.loading.test_mapped import backing_of
from tests.memory import placed
from tests.memory.placed import kind_of, only_weights_count
from tests.parity import TOLERANCE, error_of, result_of
from tests.tiny import CASES
from wrapper.loading.checkpoint import Checkpoint
from wrapper.memory.blocks import size_in, slots_of

pytestmark = pytest.mark.cards
_PROMPTS = {"prompt": "a cat " * 9, "negative_prompt": "dull " * 9}  # Qwen-Image cuts its template off them.
_NO_EMBEDDINGS = {f"{side}prompt_embeds{end}": None for side in ("", "negative_") for end in ("", "_mask")}
_USUAL = {"flux": ("fp8", "Q4_0"), "qwen": ("marked",), "wan": ("scaled",), "zimage": ("Q8_0",)}


def _cases():
    marks = {True: (), False: pytest.mark.exhaustive}
    return [pytest.param(name, form, marks=marks[form in _USUAL[name]]) for name in DENOISERS for form in FORMS]


def _model(name, folder, **files):
    return Checkpoint(str(folder), torch.float32, replacements=files).components[name].load()


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", DENOISERS)
def test_each_weight_is_the_one_that_the_file_stands_for(name, form, folders, tmp_path):
    stock = placed.build(name)
    encoder = "text_encoder_2" if name == "flux" else "text_encoder"
    prefix = "model.diffusion_model." if form in ("fp8", "in the header") else ""
    files = {
        "transformer": write(stock.transformer, tmp_path / "denoiser", form, DENOISERS[name], prefix),
        encoder: write_encoder(getattr(stock, encoder), tmp_path / "encoder", form),
    }
    for part in files:
        expected = getattr(stock, part).state_dict()
        loaded = {key: weight + 0 for key, weight in _model(part, folders(name), **files).state_dict().items()}
        assert all("visual" in key and form in GGUF_FORMS for key in expected.keys() - loaded)
        torch.testing.assert_close(loaded, {key: expected[key] for key in loaded})


@pytest.mark.parametrize("layout", ["U2"])
@pytest.mark.parametrize(("name", "form"), _cases())
def test_it_gives_the_stock_result_resident_and_streamed(ranks, layout, name, form, folders, tmp_path):
    results = ranks.run(layout, _from_files, name, form, folders(name), tmp_path)
    for errors, size, backing in results:
        assert list(errors) == ["resident", "streamed"] and max(errors.values()) < TOLERANCE
        assert size < (1.01 if form == "bf16" else 0.5) and backing == results[0][2]
        assert all(inode for inode, _ in backing)


@only_weights_count()
def _from_files(name, form, folder, home):
    stock, encoder = placed.build(name), "text_encoder_2" if name == "flux" else "text_encoder"
    own = home / str(rank_process.world.rank)  # Each rank writes the same, and all read the first one's.
    own.mkdir()
    files = {
        "transformer": write(stock.transformer, own / "denoiser", form, DENOISERS[name]),
        encoder: write_encoder(getattr(stock, encoder), own / "encoder", form),
    }
    torch.distributed.barrier()
    files = {part: home / "0" / Path(file).name for part, file in files.items()}
    on_host = _model("transformer", folder, transformer=str(files["transformer"]))
    size = size_in(slots_of(on_host)) / size_in(slots_of(stock.transformer))
    pipe, errors = placed.load(name, folder, "resident", **files), {}
    call = _PROMPTS | _NO_EMBEDDINGS if name == "qwen" else {}
    expected = result_of(name, stock, **call)
    for kind in ("resident", "streamed"):
        error = distance(result_of(name, placed.lowered(pipe, kind), **call), expected)
        errors[kind_of(pipe)] = error
    return errors, size, backing_of(getattr(weight, "codes", weight) for weight in _in_blocks(on_host))


def _in_blocks(model):
    return [weight for name, weight in model.named_parameters() if "blocks" in name or "layers" in name]


@pytest.mark.parametrize("seed", range(40))
def test_a_file_with_a_tensor_added_dropped_or_renamed_is_refused_or_means_the_same(seed, folders, tmp_path):
    draw = random.Random(seed)
    name, form, kind = draw.choice(list(DENOISERS)), draw.choice(FORMS), draw.choice(["add", "drop", "rename"])
    changed = []

    def change(tensors):
        changed.append(key := draw.choice(sorted(tensors)))
        tensor = tensors[key].clone() if kind == "add" else tensors.pop(key)
        parts = key.split(".")
        parts[draw.randrange(len(parts))] += draw.choice(["9", "_x"])
        if kind != "drop":
            tensors[".".join(parts)] = tensor

    stock = placed.build(name).transformer
    file = write(stock, tmp_path / "changed", form, DENOISERS[name], change=change)
    try:
        model = _model("transformer", folders(name), transformer=file)
    except wrapper.CheckpointError as error:
        assert file in str(error)
    else:  # Only what says nothing of the weights may come or go.
        assert changed[0].endswith(("scale_input", "input_scale", "scaled_fp8", "comfy_quant")), (kind, changed)
        torch.testing.assert_close({key: item + 0 for key, item in model.state_dict().items()}, stock.state_dict())


def test_a_surplus_tensor_is_refused_by_name_unless_it_is_all_zeros(folders, tmp_path):
    def check_with(tensor):
        more = lambda tensors: tensors.update({"audio_proj.weight": tensor})  # noqa: E731
        file = write(placed.build("wan").transformer, tmp_path / "more", "bf16", DENOISERS["wan"], change=more)
        Checkpoint(str(folders("wan")), replacements={"transformer": file}).check()

    check_with(torch.zeros(3))
    assert "audio_proj.weight" in error_of(check_with, torch.ones(3))


def _cut_off(file):
    Path(file).write_bytes(Path(file).read_bytes()[:-100])


def _as_nvfp4(file):
    tensors = load_file(file)
    note = torch.tensor([*json.dumps({"format": "nvfp4"}).encode()], dtype=torch.uint8)
    save_file(
        {key: note.clone() if key.endswith("comfy_quant") else item.clone() for key, item in tensors.items()}, file
    )


@pytest.mark.parametrize(
    ("name", "form", "damage", "cause"),
    [
        ("wan", "scaled", _cut_off, "cut off"),
        ("wan", "Q8_0", _cut_off, "cut off"),
        ("wan", "fp8", lambda file: Path(file).write_text("<html>Sign in</html>"), "damaged"),
        ("wan", "Q8_0", lambda file: Path(file).write_text("<html>Sign in</html>"), "damaged"),
        ("wan", "marked", _as_nvfp4, "nvfp4"),
        ("flux", "fp8", lambda file: None, "Check which model it is for"),
        ("qwen", "Q4_0", lambda file: None, "Check which model it is for"),
    ],
)
def test_an_unfit_file_is_named_with_its_cause_from_its_header(name, form, damage, cause, folders, tmp_path):
    damage(file := write(placed.build(name).transformer, tmp_path / "file", form, DENOISERS[name]))
    message = error_of(Checkpoint(str(folders("wan")), replacements={"transformer": file}).check)
    assert file in message and cause in message


def test_a_single_file_that_diffusers_does_not_know_is_not_guessed_at(tmp_path):
    file = write(CASES["qwen"].build().transformer, tmp_path / "qwen", "fp8", {})
    assert "as --transformer" in error_of(wrapper.Pool, file)


@pytest.mark.parametrize("layout", ["U2"])
def test_a_cached_file_of_the_hub_replaces_a_part_that_was_never_downloaded(ranks, layout, tmp_path):
    (stock := CASES["wan"].build()).save_pretrained(tmp_path / "model")
    (tmp_path / "model/transformer/diffusion_pytorch_model.safetensors").unlink()
    (tmp_path / "files/split").mkdir(parents=True)
    write(stock.transformer, tmp_path / "files/split/wan", "scaled", DENOISERS["wan"])
    publish(tmp_path / "model", "someone/wan-in-part"), publish(tmp_path / "files", "someone/repackaged")
    expected = stock(**CASES["wan"].call_arguments(stock))[0]
    assert all(distance(result, expected) < TOLERANCE for result in ranks.run(layout, _from_the_hub))


def _from_the_hub():
    file = "hf://someone/repackaged/split/wan.safetensors"
    pipe = wrapper.load_pipeline("someone/wan-in-part", transformer=file, dtype=torch.float32, memory_limit="auto")
    return result_of("wan", pipe).cpu()


@pytest.mark.parametrize("layout", ["U2"])
@pytest.mark.parametrize("way", ["model", "sequential", "group", "shards"])
def test_offloading_and_shards_take_such_a_file_too(ranks, layout, way, folders, tmp_path):
    file = write((stock := placed.build("wan")).transformer, tmp_path / "wan", "scaled", DENOISERS["wan"])
    expected = stock(**CASES["wan"].call_arguments(stock))[0]
    assert all(distance(result, expected) < TOLERANCE for result in ranks.run(layout, _held, folders("wan"), file, way))


def _held(folder, file, way):
    from wrapper.engine.config import EngineConfig
    from wrapper.engine.preparing import offload

    if way == "shards":
        return result_of("wan", wrapper.load_pipeline(folder, transformer=file, dtype=torch.float32)).cpu()
    pipe = placed.build("wan").to("cpu")
    pipe.transformer = _model("transformer", folder, transformer=file)
    offload(pipe, EngineConfig(str(folder), offload=way), rank_process.world.device)
    return result_of("wan", wrapper.parallelize(pipe)).cpu()
