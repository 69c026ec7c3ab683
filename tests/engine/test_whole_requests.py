"""What the engine does around the denoising loop."""

import json
import os
import time
from collections import Counter
from unittest.mock import patch

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from transformers import CLIPTextModel, T5EncoderModel, UMT5EncoderModel

from tests.cli.test_commands import after_a_call, assert_same, command, generate, inputs, saved  # noqa: F401
from tests.layouts import some_of
from tests.runtime.test_changes import _lora_weights
from tests.tiny import CASES, modular
from wrapper.costs import ASSUMED, dividing_a_vae_pays
from wrapper.engine import text_cache
from wrapper.engine.pixels import results_of
from wrapper.engine.runner import Runner
from wrapper.memory import vae
from wrapper.results.stages import STAGES
from wrapper.traits import gives_tensors

pytestmark = pytest.mark.cards

WITH_TENSORS = [name for name, case in CASES.items() if gives_tensors(case.pipeline_class.__name__)]


@pytest.mark.parametrize("name", some_of(WITH_TENSORS, "flux", "qwen", "wan", "zimage", "sdxl", "cogvideox", "mochi"))
def test_bytes_from_the_card_are_those_of_the_pipelines_array(name):
    pipe, outputs = CASES[name].build(), []
    for kind in ("pt", "np"):
        torch.manual_seed(0)
        outputs.append(pipe(**CASES[name].call_arguments(pipe, output_type=kind, num_inference_steps=2)))
    ours = np.stack([result.pixels for result in results_of(outputs[0], pipe, 1)])
    assert isinstance(outputs[0][0], torch.Tensor) and np.array_equal(ours, (outputs[1][0] * 255).round())


def _counting_encoders(*words):
    counts = Counter()

    def count(module, *_):
        counts[type(module)] += 1

    with torch.nn.modules.module.register_module_forward_hook(count):
        status, screen = command(*words)
    assert status == 0, screen
    return counts, screen


@pytest.mark.parametrize("is_modular", [False, True])
def test_each_distinct_text_is_encoded_once_and_the_stages_are_timed(ranks, saved, is_modular, tmp_path):
    words = [*saved("wan"), "--prompt", "a cat", "an ox", "--negative_prompt", "dull", "--num_images_per_prompt", 2]
    if is_modular:
        modular.build("wan").save_pretrained(str(tmp_path / "model"))
        words += ["--model", tmp_path / "model"]
    ((counts, screen),) = ranks.run_uninitialised(1, _counting_encoders, *words, "--output_directory", tmp_path)
    assert counts[UMT5EncoderModel] == 3 and "denoising" in screen.splitlines()[-1]
    timings = json.loads((tmp_path / "timings.json").read_text())
    for name, stages in timings["stages"].items():
        assert set(stages) == set(STAGES) and all(stages[stage] > 0 for stage in ("text", "decoding", "file"))
        assert sum(stages[stage] for stage in STAGES[1:5]) == pytest.approx(timings["seconds"][name][0], abs=0.05)


def test_replicas_each_take_the_seeds_of_one_prompt(ranks, saved, tmp_path):
    words = [*saved("flux"), "--prompt", "a cat", "an ox", "--num_images_per_prompt", 3, "--data_parallel_degree", 2]
    each = ranks.run_uninitialised(2, _encodings_in_step, *words, "--output_directory", tmp_path)
    assert each == [1, 1] and len(list(tmp_path.glob("0*"))) == 6


def _encodings_in_step(*words):
    """The replicas end each call together, and late enough for the next to be waiting."""

    def run(*args, stock=Runner.run):
        output = stock(*args)
        torch.distributed.barrier()
        time.sleep(0.5)
        return output

    with patch.object(Runner, "run", run):
        return _counting_encoders(*words)[0][T5EncoderModel]


def test_a_lora_in_the_text_encoder_gets_embeddings_of_its_own(ranks, saved, tmp_path):
    width, layer = CASES["flux"].build().text_encoder.config.hidden_size, "text_model.encoder.layers.0.self_attn.v_proj"
    own = {
        f"text_encoder.{layer}.lora_{key}.weight": torch.ones(size)
        for key, size in (("A", (2, width)), ("B", (width, 2)))
    }
    save_file(
        {name: weight * torch.rand(weight.shape) for name, weight in own.items()} | _lora_weights("flux", 0),
        tmp_path / "a.safetensors",
    )
    rows = ["a cat,,", "a cat,a.safetensors,1", "a cat,a.safetensors,0.5"]
    words = [*saved("flux"), "--dataset_path", tmp_path / "sheet.csv", "--dataset_columns", "all"]
    (tmp_path / "sheet.csv").write_text("\n".join(["prompt,lora,lora_scale", *rows, *rows]))
    ((counts, _),) = ranks.run_uninitialised(1, _counting_encoders, *words, "--output_directory", tmp_path / "kept")
    assert counts[CLIPTextModel] == counts[T5EncoderModel] == 3
    ranks.run_uninitialised(1, _with_no_cache, *words, "--output_directory", tmp_path / "anew")
    kept, anew = (sorted((tmp_path / name).glob("0*")) for name in ("kept", "anew"))
    assert [path.read_bytes() for path in kept] == [path.read_bytes() for path in anew] and len(kept) == 6


def _with_no_cache(*words):
    with patch.object(text_cache, "_MOST_BYTES", 0):
        assert _counting_encoders(*words)[0][CLIPTextModel] == 6


def test_the_cache_is_bounded_hands_out_copies_and_keeps_nothing_that_was_drawn():
    calls, cache = [], text_cache.TextCache()
    encode = cache.remembering(
        lambda text: calls.append(text) or torch.zeros(100) + (text == "?" and torch.rand(1)), ""
    )
    with patch.object(text_cache, "_MOST_BYTES", 800):
        results = [encode(text).add_(1) for text in "abacab??"]
    assert "".join(calls) == "abcb??" and all(result.eq(1).all() for result in results[:6])


def test_the_vae_is_divided_unasked_where_that_is_faster(ranks, saved, tmp_path):
    words = [*saved("flux"), "--prompt", "a cat", "--ulysses_degree", 2, "--output_directory"]
    for pays in (True, False):
        assert ranks.run_uninitialised(2, _cuts_of_the_vae, pays, *words, tmp_path / str(pays)) == [int(pays)] * 2
    assert_same(*(sorted((tmp_path / name).glob("0*")) for name in ("True", "False")))
    pcie = ASSUMED["4090, PCIe 4 x16"].times(2)
    assert [dividing_a_vae_pays(50 * 10**6, side**2, pcie.link, pcie.speeds) for side in (32, 128)] == [False, True]


def _cuts_of_the_vae(pays, *words):
    with (
        patch.object(vae, "dividing_a_vae_pays", return_value=pays),
        patch.object(vae, "BandExchange", wraps=vae.BandExchange) as cut,
    ):
        assert command(*words)[0] == 0
    return cut.call_count


@pytest.mark.parametrize("name", some_of(["flux", "qwen", "wan", "zimage"], "qwen"))
def test_a_servers_compiled_blocks_take_any_size_and_prompt(ranks, saved, name):
    words = [*saved(name), "--prompt", "a cat and an ox", "--ulysses_degree", 2, "--use_torch_compile"]
    first, *later = ranks.run_uninitialised(2, _graphs_after_each_size, *words)[0]
    assert first > 0 and later == [first] * 2


def _graphs_after_each_size(*words):
    from dataclasses import replace

    from harness.ranks import untraced
    from wrapper.cli.options import parse
    from wrapper.cli.requests import read_requests
    from wrapper.engine.starting import follow, is_follower, start_engine

    options, graphs, counts, stock = parse([str(word) for word in words]), [], [], torch.compile
    config, ((request,), _) = replace(options.config, expects_any_size=True), read_requests(options)

    def compile_(function, **settings):
        return stock(function, **settings, backend=lambda graph, _: graphs.append(0) or graph)

    torch.compiler.reset()
    with patch.object(torch, "compile", compile_), untraced():
        if is_follower(config):
            return follow(config)
        with start_engine(config) as engine:
            engine.choose_layout(request, 1)
            engine.load(request)
            for height, prompt in ((176, request.prompt), (208, "an ox or a fox"), (256, "a fox, a cat")):
                settings = replace(
                    request.settings, height=height, num_inference_steps=1, max_sequence_length=height // 8
                )
                engine.submit([request._replace(prompt=prompt, settings=settings)], lambda _: None).future.result()
                counts.append(len(graphs))
    return counts


def test_a_restart_finds_the_compiled_blocks_in_the_users_cache(ranks, saved, tmp_path):
    words = [*saved("flux"), "--prompt", "a cat", "--use_torch_compile"]
    for own in (None, str(tmp_path)):
        expected = own or os.path.join(os.environ["XDG_CACHE_HOME"], "dit-wrapper/compiled")
        assert ranks.run_uninitialised(1, _compilers_cache, own, *words) == [expected]


def _compilers_cache(own, *words):
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    with patch.dict(os.environ), patch.object(torch, "compile", side_effect=lambda function, **_: function):
        os.environ.pop("TORCHINDUCTOR_CACHE_DIR", None)
        os.environ.update({"TORCHINDUCTOR_CACHE_DIR": own} if own else {})
        cache_dir()  # as importing torch's compiler does
        return after_a_call(lambda _: cache_dir(), *words)
