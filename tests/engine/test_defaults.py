"""What a call gets when the flags say nothing: by the model's name, its kind, and its input."""

import json

import numpy as np
import pytest

import wrapper
from tests.cli.test_commands import saved  # noqa: F401
from tests.hub import publish
from tests.tiny.parts import picture
from wrapper import aliases, traits
from wrapper.cli.options import parse
from wrapper.engine import checks
from wrapper.engine.calls import call_for
from wrapper.engine.pipeline_spec import PipelineSpec

pytestmark = pytest.mark.cards


def resolved(*words):
    options = parse([str(word) for word in words])
    spec = PipelineSpec(options.config, options.config.commits())
    checks.check_call(spec, call := call_for(spec, options.settings))
    return spec, call


@pytest.mark.parametrize(
    ("case", "name", "expected"),
    [
        ("qwen", "Qwen/Qwen-Image", {"true_cfg_scale": 4.0, "negative_prompt": " ", "height": None}),
        ("qwen", "Qwen-Image", {"true_cfg_scale": 0.0, "negative_prompt": None, "height": 928}),
        ("flux2-klein", "black-forest-labs/FLUX.2-klein-4B", {"num_inference_steps": 4, "height": None}),
        ("flux2-klein", "FLUX.2-klein-4B", {"num_inference_steps": 9, "height": 2048}),
        ("flux2", "black-forest-labs/FLUX.2-dev", {"max_sequence_length": 512}),
        ("flux-kontext", "black-forest-labs/FLUX.1-Kontext-dev", {"max_sequence_length": 512, "guidance_scale": 2.5}),
        ("wan", "Wan-AI/Wan2.1-T2V-14B-Diffusers", {"guidance_scale": 5.0}),
        ("zimage", "Tongyi-MAI/Z-Image-Turbo", {"guidance_scale": 0.0, "num_inference_steps": 9}),
    ],
)
def test_only_an_alias_brings_xdits_defaults(saved, case, name, expected):
    publish(saved(case)[1], aliases.resolve_model(name)[0])
    whole = resolved("--model", name)[1].whole()
    assert {key: whole[key] for key in expected} == expected


def test_a_model_card_adds_nothing_to_a_record_that_was_made_with_xdits_defaults():
    for hub_id, card in aliases.CARDS.items():
        assert card.keys() - {"negative_prompt"} <= aliases.xdits_defaults(hub_id).keys(), hub_id


@pytest.mark.parametrize(
    ("case", "model", "shape", "expected"),
    [
        ("flux", None, (32, 96), (32, 96)),
        ("flux", None, (3000, 1000), (1776, 592)),
        ("flux-kontext", None, (32, 96), (592, 1776)),
        ("flux2", "black-forest-labs/FLUX.2-dev", (32, 96), (None, None)),  # The pipeline follows the picture itself.
        ("flux2", "FLUX.2-dev", (32, 96), (592, 1776)),
        ("wan-ti2v-image", None, (300, 100), (1088, 368)),
        ("cogvideox-i2v", None, (300, 100), (80, 48)),  # It has only the one size, to which the picture is cropped.
    ],
)
def test_with_no_size_a_result_has_its_pictures_shape(saved, case, model, shape, expected, tmp_path):
    picture(*shape).save(tmp_path / "photo.png")
    if model:
        publish(saved(case)[1], aliases.resolve_model(model)[0])
    settings = resolved("--model", model or saved(case)[1], "--input_images", tmp_path / "photo.png")[1].settings
    assert (settings.height, settings.width) == expected and settings.resize_input_images == (case == "cogvideox-i2v")


@pytest.mark.parametrize(
    ("case", "words", "rate", "argument"),
    [
        ("cogvideox", "", 8, None),
        ("cogvideox-1.5-i2v", "", 16, None),
        ("mochi", "", 30, None),
        ("wan", "", 16, None),
        ("wan", "--fps 12", 12, None),
        ("ltx", "", 24, None),
        ("ltx", "--fps 30", 30, 30),
        ("ltx", '--pipeline_arguments {"frame_rate":50}', 50, 50),
    ],
)
def test_a_video_has_its_models_rate_and_a_chosen_one_reaches_the_model(saved, case, words, rate, argument):
    call = resolved("--model", saved(case)[1], *words.split())[1]
    assert (call.fps, call.arguments.get("frame_rate")) == (rate, argument)


def test_wans_small_model_is_known_by_its_latents():
    assert traits.frame_rate_of("WanTransformer3DModel", {"out_channels": 48}) == 24


@pytest.mark.parametrize("name", ["Wan2.2-T2V", "Wan-AI/Wan2.2-T2V-A14B-Diffusers"])
def test_video_to_video_under_a_name_has_both_experts(saved, name, tmp_path):
    wrapper.save_video(np.zeros((5, 32, 96, 3)), tmp_path / "clip.mp4", 16)
    publish(saved("wan-two-experts")[1], aliases.resolve_model(name)[0])
    call = resolved("--model", name, "--input_video", tmp_path / "clip.mp4")[1]
    assert call.pipeline_class.__name__ == "WanExpertsVideoToVideoPipeline" and "num_frames" not in call.arguments


def test_a_pipeline_that_would_drop_a_model_is_refused(saved):
    with pytest.raises(wrapper.UnsupportedError, match="no place for this checkpoint's `text_encoder_2`"):
        resolved("--model", saved("flux")[1], "--pipeline", "ChromaPipeline")


def test_a_hub_id_stays_at_the_commit_that_it_first_named(saved, tmp_path):
    name = publish(saved("flux")[1], "someone/moving")
    assert resolved("--model", name)[0].commits[name] == "a" * 40
    (tmp_path / "model_index.json").write_text(json.dumps({"_class_name": "NoPipeline"}))
    publish(tmp_path, name, "b" * 40)
    assert resolved("--model", name)[1].pipeline_class.__name__ == "FluxPipeline"
