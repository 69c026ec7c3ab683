"""The tiny tokenizers have one token for each character."""

import json

import numpy as np
import pytest
import torch

from harness.server import Server
from tests.cli.test_commands import command, generate, saved  # noqa: F401
from tests.engine.test_defaults import resolved
from tests.tiny import CASES, modular
from wrapper.engine.prompt_lengths import PromptLengths
from wrapper.engine.request import Request, RequestError, Settings
from wrapper.engine.text_probe import TextProbe

pytestmark = pytest.mark.cards

SMALL = ["--height", 32, "--width", 32, "--num_inference_steps", 1, "--dtype", "float32"]


def limit_of(spec, whole):
    arguments = {"max_sequence_length": whole.get("max_sequence_length")}
    return max(reader.limit for reader in TextProbe(spec).readers("prompt", arguments))


@pytest.mark.parametrize("name", ["flux", "chroma", "qwen", "wan", "zimage", "sdxl", "mochi"])
def test_the_limit_is_where_the_real_encoders_stop_reading(saved, name):
    spec, call = resolved("--model", saved(name)[1])
    limit, pipe = limit_of(spec, call.whole()), CASES[name].build()

    def result(ending):
        size = {"height": 32, "width": 32, "num_inference_steps": 2, "output_type": "latent"}
        frames = {"num_frames": 1} if spec.makes_video else {}
        prompt = "a" * (limit - 1) + ending
        return np.asarray(pipe(prompt, **size, **frames, generator=torch.Generator().manual_seed(0))[0])

    assert (result("bb") == result("bc")).all() and (result("bb") != result("cb")).any()


def test_a_modular_pipeline_has_its_limit(tmp_path):
    modular.build("zimage").save_pretrained(str(tmp_path))
    spec, call = resolved("--model", tmp_path)
    assert limit_of(spec, call.whole()) == 511  # Its template has one.


@pytest.mark.parametrize(
    ("prompt", "negative", "settings", "expected"),
    [
        (512, 512, {}, None),  # CLIP stops at 77, but T5 reads on.
        (513, 1, {}, "The prompt has 513 tokens, and the model reads only the first 512"),
        (1, 600, {}, "The negative prompt has 600 tokens"),
        (600, 600, {"truncate_prompts": True}, None),
        (600, 600, {"max_sequence_length": 512}, None),
        (100, 1, {"pipeline_arguments": {"prompt_2": "a"}}, "The prompt has 100 tokens, .* the first 77"),
        (1, 1, {"pipeline_arguments": {"prompt_2": "a" * 600}}, "The prompt 2 has 600 tokens"),
    ],
)
def test_what_no_encoder_reads_is_refused_unless_the_cut_is_asked_for(
    saved, prompt, negative, settings, expected, tmp_path
):
    pipe = CASES["flux"].build()
    pipe.tokenizer.backend_tokenizer.model = _other_vocabulary(pipe.tokenizer)  # As CLIP's and T5's differ.
    pipe.save_pretrained(tmp_path)
    spec, call = resolved(
        "--model", tmp_path, "--pipeline_arguments", json.dumps(settings.get("pipeline_arguments", {}))
    )
    requests = [Request("a" * prompt, "a" * negative, 0, Settings(**settings))]
    if expected is None:
        return PromptLengths(spec).check(call, requests)
    with pytest.raises(RequestError, match=expected):
        PromptLengths(spec).check(call, requests)


def _other_vocabulary(tokenizer):
    from tokenizers import models

    vocabulary = tokenizer.get_vocab()
    vocabulary["z"], vocabulary["y"] = vocabulary["y"], vocabulary["z"]
    return models.BPE(vocabulary, [], unk_token="<unk>")


def test_the_row_is_named_before_the_first_result_and_a_finished_one_is_no_cause(ranks, saved, tmp_path):
    (sheet := tmp_path / "prompts.txt").write_text(f"a cat\n\n{'a' * 600}\n")
    words = ["--model", saved("flux")[1], *SMALL, "--dataset_path", sheet]
    for status, screen in ranks.run_uninitialised(2, command, *words, "--output_directory", tmp_path / "out"):
        assert (
            status == 1
            and "prompts.txt, line 3: The prompt has 600 tokens" in screen
            and "--truncate_prompts" in screen
        )
    assert not list(tmp_path.glob("out/*"))
    assert len(generate(ranks, 1, tmp_path / "out", *words, "--truncate_prompts")[0]) == 2
    sheet.write_text(sheet.read_text() + "an ox")
    assert "1 to make, and 2 already" in generate(ranks, 1, tmp_path / "out", *words)[1][0]


def test_the_server_gives_a_400_unless_the_cut_is_asked_for(saved):
    with Server("--model", saved("flux")[1], *SMALL) as server:
        status, _, body = server.send("/v1/images/generations", {"prompt": "a" * 600})
        assert (status, body["error"]["param"]) == (400, "prompt") and "`truncate_prompts`" in body["error"]["message"]
        assert json.loads(server.draw("a" * 600, truncate_prompts=True).text["Comment"])["flags"]["truncate_prompts"]
