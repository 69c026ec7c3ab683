"""From the command's words to options that have been checked. Nothing here needs torch."""

import difflib
import os
import re
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from ..aliases import resolve_model
from ..cache.settings import BlockPrune, Cache, DBCache, FirstBlockCache, TaylorSeer
from ..degrees import Degrees
from ..errors import UsageError
from . import flags, launch, xdit
from .folder import RESULT
from .limits import check_size
from .sources import check_weights_exist, files_in

DEGREES = tuple(field.name for field in fields(Degrees))
_CACHES = {"fbcache": FirstBlockCache, "dbcache": DBCache, "dbprune": BlockPrune, "taylorseer": TaylorSeer}
_FOR_BATCHES = ("batch_size", "num_iterations", "warmup_calls")
_FOR_SERVING = (
    "host", "port", "api_key", "no_api_key", "lora_modules", "max_queue", "max_pixels", "max_frames", "max_steps",
    "keep_videos",
)  # fmt: skip


def parse(words: Sequence[str]) -> Namespace:
    command, words = (words[0], words[1:]) if words and words[0] in flags.COMMANDS else ("generate", words)
    parser = flags.build_parser()
    words = [re.sub(r"(?<=^--)[\w-]+(?==|\Z)", lambda name: name[0].replace("-", "_"), word) for word in words]
    options, unknown = parser.parse_known_args(words, Namespace(command=command, notices=[]))
    if unknown:
        close = difflib.get_close_matches(unknown[0], parser._option_string_actions, 1)
        advice = f"Did you mean {close[0]}?" if close else "See dit-wrapper --help."
        raise _unsupported(unknown[0].partition("=")[0], advice)
    for name, harmless in xdit.HARMLESS_VALUES.items():
        if getattr(options, name) not in (None, harmless):
            raise _unsupported(f"--{name} {getattr(options, name)}")

    _resolve_model(options)
    _find_inputs(options)
    options.named_loras = dict(pair.partition("=")[::2] for pair in options.lora_modules or ())
    if options.seed is None and command != "serve":  # A server draws one for each request.
        options.seed = 42
    options.cache = _cache(options.cache_method, options.cache_config or {})
    options.attention_backend = xdit.ATTENTION_BACKENDS.get(options.attention_backend, options.attention_backend)
    options.shard_dit |= (options.fully_shard_degree or 1) > 1
    options.degrees = _degrees(options)
    _refuse_conflicts(options)
    check_size(options)
    _check_sources(options)
    _note_idle_flags(options, parser)
    return options


def _refuse_conflicts(options: Namespace) -> None:
    takes_image = (options.task or "").startswith("i")
    is_other_task, has_size = takes_image != bool(options.input_images), options.height and options.width
    is_quantised, arguments = (options.transformer or "").endswith(".gguf"), options.pipeline_arguments or {}
    conflicts = {
        "Sharding and offloading cannot both hold the weights. Use one.": options.shard_dit and options.offload,
        "--resize_input_images needs --height and --width.": options.resize_input_images and not has_size,
        f"--task {options.task} takes {'' if takes_image else 'no '}--input_images.": options.task and is_other_task,
        "Give one --lora_scale for each --lora.": len(options.lora_scale or ()) not in (0, len(options.lora or ())),
        "--unet_warmup_steps needs --unet_mode.": options.unet_warmup_steps and not options.unet_mode,
        f"--node_rank must be less than --nnodes {options.nnodes}.": (options.node_rank or 0) >= options.nnodes,
        "A GGUF file cannot be sharded. Leave out --shard_dit.": options.shard_dit and is_quantised,
        **{
            f"The command sets `{name}` itself. Take it out of --pipeline_arguments.": name in arguments
            for name in ("output_type", "generator")
        },
        "Give each of --lora_modules as NAME=LORA.": not all([*options.named_loras, *options.named_loras.values()]),
    }
    for message, applies in conflicts.items():
        if applies:
            raise UsageError(message)


def _check_sources(options: Namespace) -> None:
    for source in (*(options.lora or ()), *options.named_loras.values()):
        check_weights_exist("The LoRA", source)
    if options.controlnet:
        check_weights_exist("--controlnet", options.controlnet)
    for name in ("transformer", "plan"):
        if (file := getattr(options, name)) and not Path(file).is_file():
            raise UsageError(f"--{name} needs a file, and there is none at {file!r}.")


def _note_idle_flags(options: Namespace, parser: ArgumentParser) -> None:
    idle = dict.fromkeys(("warmup_steps", "no_use_resolution_binning"), "here")
    if not options.dataset_path:
        idle |= dict.fromkeys(("dataset_columns", "dataset_encoding"), "without --dataset_path")
    if options.command != "serve":
        idle |= dict.fromkeys(_FOR_SERVING, "without `serve`")
    if options.command in ("serve", "verify"):
        idle |= dict.fromkeys(_FOR_BATCHES, f"in `{options.command}`")
    elif options.cache or any(name.endswith("_per_prompt") for name in options.pipeline_arguments or ()):
        idle["batch_size"] = "with a cache, or with several results from one call, which a batch would change"
    elif options.inputs:
        idle["batch_size"] = "with inputs"
    for name, when in idle.items():
        if getattr(options, name) != parser.get_default(name):
            options.notices.append(f"--{name} has no effect {when}.")
    if "batch_size" in idle:
        options.batch_size = 1


def _unsupported(flag: str, otherwise: str = "") -> UsageError:
    matches = (text for pattern, text in xdit.ALTERNATIVES.items() if flag[:2] == "--" and re.search(pattern, flag))
    return UsageError(f"{flag} is not supported. {next(matches, otherwise)}")


def _resolve_model(options: Namespace) -> None:
    options.is_size_given = bool(options.height or options.width)
    options.model, defaults = resolve_model(options.model)
    vars(options).update({name: value for name, value in defaults.items() if getattr(options, name) is None})


def _find_inputs(options: Namespace) -> None:
    """Sets `inputs`, the files for each of the pipeline's arguments, and `each_input`, for a folder or a glob."""
    pairs = [("image", file) for file in options.input_images or ()]
    pairs += [("video", options.input_video)] if options.input_video else []
    options.inputs, options.each_input = {}, None
    for name, file in pairs + [pair.partition("=")[::2] for pair in options.input or ()]:
        options.inputs.setdefault(name, []).append(file)
        if Path(file).is_file():
            continue
        files = [item for item in files_in(name, file) if not _is_own_result(item, options)]
        if options.each_input or not files:
            raise UsageError(
                f"Only one input can be a folder or a glob, and it must have more than this run's own results. "
                f"To pair {file} with another, list both in a sheet, and give --dataset_columns all."
            )
        options.each_input = name, file, files
    if len(options.input_images or ()) > 2 and not options.each_input:
        options.notices.append(
            f"All {len(options.input_images)} pictures go into each call. For a result from each, give their folder, "
            "or put the glob in quotes."
        )


def _is_own_result(file: str, options: Namespace) -> bool:
    path = Path(file)
    return bool(RESULT.fullmatch(path.name)) and path.parent.resolve() == Path(options.output_directory).resolve()


def _cache(method: str | None, config: dict[str, Any]) -> Cache | None:
    if method is None and not config:
        return None
    if method not in _CACHES:
        raise _unsupported(f"--cache_method {method or 'left out'}", f"Use one of {', '.join(_CACHES)}.")
    known, settings = [field.name for field in fields(_CACHES[method])], {}
    for key, value in config.items():
        name = xdit.CACHE_KEYS.get(key, key)
        name = "order" if name == "taylor_order" and "order" in known else name
        if name not in known:
            raise UsageError(f"--cache_config has {key}, but {method} takes only {', '.join(known)}.")
        settings[name] = None if name.startswith("max_") and value == -1 else value  # cache-dit's "no limit"
    return _CACHES[method](**settings)


def _degrees(options: Namespace) -> Degrees | None:
    """The degrees, or None if they are to be chosen. Where they decide the number of ranks, this sets it."""
    given = [getattr(options, name) for name in DEGREES]
    if not any(given):
        return None
    if launch.is_rank():
        return Degrees.filling(int(os.environ["WORLD_SIZE"]), *given)
    product = Degrees(*(degree or 1 for degree in given)).ranks
    options.nproc_per_node = options.nproc_per_node or -(-product // options.nnodes)
    return Degrees.filling(options.nproc_per_node * options.nnodes, *given)
