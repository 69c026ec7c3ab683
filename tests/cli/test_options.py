import subprocess
import sys

import pytest

import wrapper
from wrapper.cli import options, xdit
from wrapper.cli.main import main
from wrapper.degrees import Degrees

LINE = ["--model", "FLUX.1-dev", "--prompt", "a cat"]


def test_an_xdit_line_in_either_spelling():
    words = [*LINE, "--ulysses-degree=2", "--use-cfg-parallel", "--ring_degree", "2", "--height", "512"]
    words += ["--warmup_steps", "1", "--no_use_resolution_binning", "--pipefusion_parallel_degree", "1"]
    parsed = options.parse([*words, "--attention_backend", "SDPA_FLASH", "--nnodes", "2"])
    config = parsed.config
    assert (parsed.command, config.degrees, config.rank_count) == ("generate", Degrees(2, 2, 2), 8)
    assert (config.source, parsed.settings.height, config.defaults["width"]) == (
        "black-forest-labs/FLUX.1-dev",
        512,
        1024,
    )
    assert (config.defaults["num_inference_steps"], config.attention_backend) == (50, "_native_flash")


def test_a_prompt_that_looks_like_a_flag_stays_as_it_is():
    parsed = options.parse(["--model", "a/b", "--prompt", "--a well-lit room", "--negative-prompt=--x-y=z-w"])
    assert (parsed.batch.prompt, parsed.batch.negative_prompt) == (("--a well-lit room",), ("--x-y=z-w",))


def test_cache_dits_names():
    config = '{"Fn_compute_blocks": 2, "residual_diff_threshold": 0.2, "max_cached_steps": -1, "taylorseer_order": 2}'
    parsed = options.parse([*LINE, "--cache_method", "dbcache", "--cache_config", config])
    assert parsed.settings.cache == wrapper.DBCache(first_blocks=2, threshold=0.2, taylor_order=2)
    assert options.parse([*LINE, "--use_fbcache"]).settings.cache == wrapper.FirstBlockCache()
    parsed = options.parse([*LINE, "--cache_method=taylorseer", '--cache_config={"taylorseer_order": 2}'])
    assert parsed.settings.cache == wrapper.TaylorSeer(order=2)


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("--tensor_parallel_degree 2", "--tensor_parallel_degree 2 is not supported. Use --ulysses_degree"),
        ("--pipefusion-parallel-degree=2", "--pipefusion_parallel_degree 2 is not supported. Use --ulysses_degree"),
        ("--cache_method teacache", "--cache_method teacache is not supported. Use --cache_method fbcache"),
        ("--use_teacache", "--use_teacache is not supported. Use --cache_method fbcache"),
        ("--use_fp8_gemms", "--use_fp8_gemms is not supported. Give --model a checkpoint"),
        ("--ulyses_degree 2", "Did you mean --ulysses_degree?"),
        ('--cache_method fbcache --cache_config {"scm_policy":1}', "has scm_policy, but fbcache takes only threshold"),
        ("--cache_method fbcache --cache_config [1]", "must be a JSON object"),
        ("--height 1", "--height: must be at least 8"),
        ("--height 10000 --width 10000", "The limit is 67,108,864 pixels"),
        ("--num_inference_steps 1000000", "must be at most 10,000"),
        ("--timeout 1e30", "--timeout: must be at most"),
        ("--lora styles/mistyped.safetensors", "The LoRA styles/mistyped.safetensors is no file"),
        ("--lora someone/mistyped", "no model of that name can be reached"),
        ('--pipeline_arguments {"output_type":"pt"}', "The command sets `output_type` itself"),
        ("--transformer nowhere.gguf", "--transformer nowhere.gguf is no file"),
        ("--input_images docs --input mask_image=docs", "Only one input can be a folder"),
        ("--guidance_scale nan", "--guidance_scale: must be at least 0"),
        ("--ring_degree 3 --nproc_per_node 4", "multiply to 3"),
        ("--model ./nowhere", "is not a folder, a hub id"),
        ("--input_images nowhere.png", "there is none at 'nowhere.png'"),
        ("--task i2v", "--task i2v takes --input_images"),
        ("--shard_dit --enable_model_cpu_offload", "cannot both hold"),
        ("--negative_prompt a b", "one for each of the 1 prompts"),
        ("--dataset_path prompts.txt", "either --prompt or --dataset_path"),
    ],
)  # fmt: skip
def test_a_mistake_is_named_with_its_remedy(words, expected, capsys):
    assert main([*LINE, *words.split()]) == 1
    assert expected in capsys.readouterr().err


def test_each_of_xdits_flags_is_taken_or_refused_with_an_alternative(ranks):
    (flags,) = ranks.run("U1", _xdit_flags)
    assert "--fully_shard_degree" in flags
    for flag in set(flags) - options.flags.build_parser()._option_string_actions.keys():
        with pytest.raises(ValueError) as refusal:
            options.parse([*LINE, flag])
        assert flag[2:].replace("-", "_") in str(refusal.value) and str(refusal.value).endswith(
            tuple(xdit.ALTERNATIVES.values())
        )


def _xdit_flags():
    from xfuser.config.args import FlexibleArgumentParser, xFuserArgs

    return list(xFuserArgs.add_runner_args(FlexibleArgumentParser())._option_string_actions)


@pytest.mark.parametrize(("word", "status"), [("--help", 0), ("--version", 0), ("--use_teacache", 1)])
def test_help_and_mistakes_import_no_torch(word, status):
    command = [sys.executable, "-X", "importtime", "-m", "wrapper.cli", *LINE, word]
    done = subprocess.run(command, capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == status and "wrapper.cli.options" in imported and not imported & {"torch", "numpy"}
