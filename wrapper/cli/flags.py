"""The command's flags. Names and meanings are xDiT's, where it has them."""

import argparse
import json
from importlib.metadata import version
from typing import Any, NoReturn

import webencodings

from ..aliases import MODELS
from ..costs import EXCHANGES
from ..errors import UsageError
from . import xdit
from .limits import NUMBERS, Range

API_KEY_VARIABLE = "DIT_WRAPPER_API_KEY"
COMMANDS = {
    "generate": "make images or videos (the default)",
    "verify": "run on one rank and in parallel, and compare",
    "plan": "list the possible layouts, from the model's configuration alone",
    "serve": "answer OpenAI's API for images and videos, with the other flags as defaults",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See dit-wrapper --help.")


def _within(allowed: Range) -> dict[str, Any]:
    def number(word: str) -> float:
        try:
            return allowed.read(word)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return {"type": number, "metavar": "N" if allowed.kind is int else "X"}


def _encoding(word: str) -> str:
    if webencodings.lookup(word) is None:
        raise argparse.ArgumentTypeError(f"{word} is unknown. Try utf-8 or windows-1252")
    return word


def _json_object(word: str) -> dict[str, Any]:
    try:
        return {**json.loads(word)}
    except (ValueError, TypeError):
        raise argparse.ArgumentTypeError(f'must be a JSON object such as {{"name": 1}}, not {word}') from None


def build_parser() -> argparse.ArgumentParser:
    commands = "\n".join(f"  {name:10}{purpose}" for name, purpose in COMMANDS.items())
    parser = _Parser(
        prog="dit-wrapper",
        usage="dit-wrapper [generate | verify | plan | serve] --model MODEL [--prompt TEXT] [flags]",
        description=f"Run a diffusers pipeline on several GPUs, with the result of one.\n\n{commands}",
        epilog="Dashes and underscores are alike in a flag's name.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    count: dict[str, Any] = _within(Range(int, 1))
    natural: dict[str, Any] = _within(Range(int, 0))
    seconds: dict[str, Any] = _within(Range(float, 1, 10**9)) | {"metavar": "SECONDS"}
    several: dict[str, Any] = {"nargs": "+", "action": "extend"}
    switch: dict[str, Any] = {"action": "store_true"}

    parser.add_argument("--version", action="version", version=f"dit-wrapper {version('dit-wrapper')}")
    parser.add_argument("--verbose", **switch, help="show other libraries' warnings, and the traceback of any error")

    add = parser.add_argument_group("what to make (unless given, the model's own defaults)").add_argument
    add("--model", required=True, help=f"a hub id, a folder, or one of {', '.join(MODELS)}")
    add("--prompt", **several, metavar="TEXT")
    add("--negative_prompt", **several, metavar="TEXT", help="one for all prompts, or one for each")
    add("--dataset_path", "--prompt_file", metavar="FILE", help="prompts, as .txt, .csv, .tsv, .md or .jsonl")
    add("--dataset_encoding", type=_encoding, default="utf-8", metavar="NAME", help="if it has no byte-order mark")
    add("--dataset_columns", **several, metavar="NAME", help="`all`, or the columns that set a row's arguments")
    add("--seed", **natural, help="for each prompt, plus 1 each time that it is repeated (42)")
    add(
        "--num_images_per_prompt",
        "--num_videos_per_prompt",
        **_within(Range(int, 1, 10**6)),
        default=1,
        help="each with the next seed",
    )
    for name, allowed in NUMBERS.items():
        add(f"--{name}", **_within(allowed), help=f"up to {allowed.most:,}" if allowed.most < 10**9 else None)
    add(
        "--input_images",
        "--img_file_path",
        **several,
        metavar="FILE",
        help="a folder or a quoted glob gives a result each",
    )
    add("--input_video", metavar="FILE", help="the same")
    add("--input", **several, metavar="NAME=FILE", help="any other picture or video, as in mask_image=mask.png")
    add("--resize_input_images", **switch, help="scale and crop the inputs to --height and --width")
    add("--task", choices=("t2i", "t2v", "i2i", "i2v"), help="checked against the inputs, which decide")
    add("--pipeline", metavar="CLASS", help="a diffusers pipeline, in place of the one that suits the inputs")
    add("--pipeline_arguments", type=_json_object, metavar="JSON", help='more arguments, as in {"eta": 0.5}')
    add("--transformer", metavar="FILE", help="a .gguf or .safetensors file, in place of the model's own")
    add("--variant", metavar="NAME", help="of the weights, such as fp16")
    add("--scheduler", metavar="CLASS", help="one of diffusers', with the model's settings")
    add("--plan", metavar="FILE", help="a Python file that defines PLAN, for a model that has none")
    add("--controlnet", metavar="MODEL", help="a hub id or a folder")
    add("--lora", **several, metavar="LORA", help="hub ids, folders or files")
    add("--lora_scale", **several, type=float, metavar="X", help="one for each LoRA")
    add("--dtype", choices=("bfloat16", "float16", "float32"), default="bfloat16")
    add("--output_directory", default=".", metavar="FOLDER")

    add = parser.add_argument_group("ranks (unless given, all GPUs in the layout that `plan` marks)").add_argument
    for name in ("ulysses_degree", "ring_degree", "data_parallel_degree", "cfg_degree", "nproc_per_node"):
        add(f"--{name}", **count)
    add("--use_cfg_parallel", action="store_const", const=2, dest="cfg_degree", help="--cfg_degree 2")
    add("--nnodes", **count, default=1)
    add("--node_rank", **natural)
    add("--master_addr", metavar="HOST")
    add("--master_port", **_within(Range(int, 1, 65535)))
    add("--timeout", **seconds, default=600, help="of a wait for a rank (600)")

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
    add("--batch_size", **_within(Range(int, 1, 1024)), default=1, help="prompts in one call, each with its own noise")
    add("--num_iterations", **count, default=1, help="how often to make and time each result")
    add("--warmup_calls", **natural, default=0, help="untimed calls before the first")

    add = parser.add_argument_group("approximations").add_argument
    add("--cache_method", metavar="NAME", help="fbcache, dbcache, dbprune or taylorseer")
    add("--use_fbcache", action="store_const", const="fbcache", dest="cache_method")
    add("--cache_config", type=_json_object, metavar="JSON", help="with our names or cache-dit's")
    add("--use_fp8_comms", **switch, help="send queries, values and outputs as fp8")
    add("--unet_mode", choices=("full_sync", "corrected_async_gn"), help="the second uses stale activations")
    add("--unet_warmup_steps", **count, help="exact steps before that (5)")

    add = parser.add_argument_group("serve").add_argument
    add("--host", default="127.0.0.1", help="any but this machine's own needs a key (127.0.0.1)")
    add("--port", **_within(Range(int, 1, 65535)), default=8000, help="(8000)")
    add("--api_key", metavar="KEY", help=f"or set {API_KEY_VARIABLE}, which other users cannot read")
    add("--no_api_key", **switch, help="let anyone who can reach --host use the server")
    add("--lora_modules", **several, metavar="NAME=LORA", help="those among which a request may choose")
    add("--max_queue", **natural, default=16, help="requests that may wait (16)")
    add("--max_pixels", **count, default=2048**2, help="of a picture or a frame (2048 x 2048)")
    add("--max_frames", **count, default=257, help="(257)")
    add("--max_steps", **count, default=200, help="(200)")
    add("--keep_videos", **seconds, default=86400, help="after which a finished video is removed (a day)")

    # These change nothing in xDiT either, for any model and layout that we run.
    parser.add_argument("--warmup_steps", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--no_use_resolution_binning", **switch, help=argparse.SUPPRESS)
    for name in xdit.HARMLESS_VALUES:
        parser.add_argument(f"--{name}", help=argparse.SUPPRESS)
    return parser
