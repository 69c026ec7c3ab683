"""The command's flags. Names and meanings are xDiT's, where it has them."""

import argparse
import json
import math
from collections.abc import Callable
from typing import Any, NoReturn

from ..aliases import MODELS
from ..costs import EXCHANGES
from ..errors import UsageError
from . import xdit

COMMANDS = {
    "generate": "make images or videos (the default)",
    "verify": "run on one rank and in parallel, and compare",
    "plan": "list the possible layouts, from the model's configuration alone",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See dit-wrapper --help.")


def _at_least(least: int, kind: Callable[[str], float] = int) -> Callable[[str], float]:
    def number(word: str) -> float:
        if not least <= (value := kind(word)) < math.inf:
            raise argparse.ArgumentTypeError(f"must be at least {least}, not {word}")
        return value

    return number


def _json_object(word: str) -> dict[str, Any]:
    try:
        return {**json.loads(word)}
    except (ValueError, TypeError):
        raise argparse.ArgumentTypeError(f'must be a JSON object such as {{"name": 1}}, not {word}') from None


def build_parser() -> argparse.ArgumentParser:
    commands = "\n".join(f"  {name:10}{purpose}" for name, purpose in COMMANDS.items())
    parser = _Parser(
        prog="dit-wrapper",
        usage="dit-wrapper [generate | verify | plan] --model MODEL [--prompt TEXT] [flags]",
        description=f"Run a diffusers pipeline on several GPUs, with the result of one.\n\n{commands}",
        epilog="Dashes and underscores are alike in a flag's name.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    count: dict[str, Any] = {"type": _at_least(1), "metavar": "N"}
    scale: dict[str, Any] = {"type": _at_least(0, float), "metavar": "X"}
    several: dict[str, Any] = {"nargs": "+", "action": "extend"}
    switch: dict[str, Any] = {"action": "store_true"}

    add = parser.add_argument_group("what to make (unless given, the model's own defaults)").add_argument
    add("--model", required=True, help=f"a hub id, a folder, or one of {', '.join(MODELS)}")
    add("--prompt", **several, metavar="TEXT")
    add("--negative_prompt", **several, metavar="TEXT", help="one for all prompts, or one for each")
    add("--dataset_path", "--prompt_file", metavar="FILE", help="prompts, as .txt, .csv, .tsv or .jsonl")
    add("--dataset_encoding", default="utf-8", metavar="NAME", help="of a file with no byte-order mark (utf-8)")
    add("--seed", type=_at_least(0), default=42, help="for each prompt, plus 1 each time that it is repeated (42)")
    for name in ("height", "width", "num_frames", "num_inference_steps", "max_sequence_length"):
        add(f"--{name}", **count)
    for name in ("guidance_scale", "guidance_scale_2", "true_cfg_scale", "flow_shift"):
        add(f"--{name}", **scale)
    add("--input_images", "--img_file_path", **several, metavar="FILE")
    add("--input_video", metavar="FILE")
    add("--input", **several, metavar="NAME=FILE", help="any other picture or video, as in mask_image=mask.png")
    add("--resize_input_images", **switch, help="scale and crop the inputs to --height and --width")
    add("--task", choices=("t2i", "t2v", "i2i", "i2v"), help="checked against the inputs, which decide")
    add("--pipeline", metavar="CLASS", help="a diffusers pipeline, in place of the one that suits the inputs")
    add("--pipeline_arguments", type=_json_object, metavar="JSON", help='more arguments, as in {"strength": 0.6}')
    add("--controlnet", metavar="MODEL", help="a hub id or a folder")
    add("--lora", **several, metavar="LORA", help="hub ids, folders or files")
    add("--lora_scale", **several, type=float, metavar="X", help="one for each LoRA")
    add("--dtype", choices=("bfloat16", "float16", "float32"), default="bfloat16")
    add("--fps", **count, help="of a video (16)")
    add("--output_directory", default=".", metavar="FOLDER")

    add = parser.add_argument_group("ranks (unless given, all GPUs in the layout that `plan` marks)").add_argument
    for name in ("ulysses_degree", "ring_degree", "data_parallel_degree", "cfg_degree", "nproc_per_node"):
        add(f"--{name}", **count)
    add("--use_cfg_parallel", action="store_const", const=2, dest="cfg_degree", help="--cfg_degree 2")
    add("--nnodes", **count, default=1)
    add("--node_rank", type=_at_least(0), metavar="N")
    add("--master_addr", metavar="HOST")
    add("--master_port", **count)
    add("--timeout", type=_at_least(1, float), default=600, metavar="SECONDS", help="of a wait for a rank (600)")

    group = parser.add_argument_group("memory")
    group.add_argument("--use_parallel_vae", **switch)
    group.add_argument("--enable_tiling", **switch, help="of the VAE")
    group.add_argument("--enable_slicing", **switch, help="of the VAE")
    group.add_argument("--shard_dit", "--shard_t5_encoder", **switch, help="shard the denoisers and text encoders")
    group.add_argument("--fully_shard_degree", **count, help="--shard_dit, if N is the number of ranks in a replica")
    add = group.add_mutually_exclusive_group().add_argument
    for kind in ("model", "sequential", "group"):
        add(f"--enable_{kind}_cpu_offload", action="store_const", const=kind, dest="offload")

    add = parser.add_argument_group("speed").add_argument
    add("--attention_backend", type=str.lower, metavar="NAME", help="by diffusers' name or xDiT's")
    add("--exchange", choices=EXCHANGES, help="attention's schedule, in place of the one that suits the link")
    add("--use_torch_compile", **switch, help="compile the blocks")
    add("--num_iterations", **count, default=1, help="how often to make and time each result")
    add("--warmup_calls", type=_at_least(0), default=0, metavar="N", help="untimed calls before the first")

    add = parser.add_argument_group("approximations").add_argument
    add("--cache_method", metavar="NAME", help="fbcache, dbcache, dbprune or taylorseer")
    add("--use_fbcache", action="store_const", const="fbcache", dest="cache_method")
    add("--cache_config", type=_json_object, metavar="JSON", help="with our names or cache-dit's")
    add("--use_fp8_comms", **switch, help="send queries, values and outputs as fp8")
    add("--unet_mode", choices=("full_sync", "corrected_async_gn"), help="the second uses stale activations")
    add("--unet_warmup_steps", **count, help="exact steps before that (5)")

    # These change nothing in xDiT either, for any model and layout that we run.
    parser.add_argument("--warmup_steps", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--no_use_resolution_binning", **switch, help=argparse.SUPPRESS)
    for name in xdit.HARMLESS_VALUES:
        parser.add_argument(f"--{name}", help=argparse.SUPPRESS)
    return parser
