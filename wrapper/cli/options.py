"""From the command's words to options that have been checked. Nothing here needs torch."""

import difflib
import os
import re
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from ..aliases import resolve_model
from ..cache.settings import BlockPrune, Cache, DBCache, FirstBlockCache, TaylorSeer
from ..degrees import Degrees
from ..errors import UsageError
from . import flags, launch, xdit

DEGREES = tuple(field.name for field in fields(Degrees))
_CACHES = {"fbcache": FirstBlockCache, "dbcache": DBCache, "dbprune": BlockPrune, "taylorseer": TaylorSeer}


def parse(words: Sequence[str]) -> Namespace:
    command, words = (words[0], words[1:]) if words and words[0] in flags.COMMANDS else ("generate", words)
    parser = flags.build_parser()
    words = [re.sub(r"(?<=^--)[\w-]+(?==|\Z)", lambda name: name[0].replace("-", "_"), word) for word in words]
    options, unknown = parser.parse_known_args(words, Namespace(command=command))
    if unknown:
        close = difflib.get_close_matches(unknown[0], parser._option_string_actions, 1)
        advice = f"Did you mean {close[0]}?" if close else "See dit-wrapper --help."
        raise _unsupported(unknown[0].partition("=")[0], advice)
    for name, harmless in xdit.HARMLESS_VALUES.items():
        if getattr(options, name) not in (None, harmless):
            raise _unsupported(f"--{name} {getattr(options, name)}")

    _resolve_model(options)
    options.inputs = _inputs(options)
    options.cache = _cache(options.cache_method, options.cache_config or {})
    options.attention_backend = xdit.ATTENTION_BACKENDS.get(options.attention_backend, options.attention_backend)
    options.shard_dit |= (options.fully_shard_degree or 1) > 1
    options.degrees = _degrees(options)
    _refuse_conflicts(options)
    return options


def _refuse_conflicts(options: Namespace) -> None:
    takes_image = (options.task or "").startswith("i")
    is_other_task, has_size = takes_image != bool(options.input_images), options.height and options.width
    conflicts = {
        "Sharding and offloading cannot both hold the weights. Use one.": options.shard_dit and options.offload,
        "--resize_input_images needs --height and --width.": options.resize_input_images and not has_size,
        f"--task {options.task} takes {'' if takes_image else 'no '}--input_images.": options.task and is_other_task,
        "Give one --lora_scale for each --lora.": len(options.lora_scale or ()) not in (0, len(options.lora or ())),
        "--unet_warmup_steps needs --unet_mode.": options.unet_warmup_steps and not options.unet_mode,
        f"--node_rank must be less than --nnodes {options.nnodes}.": (options.node_rank or 0) >= options.nnodes,
    }
    for message, applies in conflicts.items():
        if applies:
            raise UsageError(message)


def _unsupported(flag: str, otherwise: str = "") -> UsageError:
    matches = (text for pattern, text in xdit.ALTERNATIVES.items() if flag[:2] == "--" and re.search(pattern, flag))
    return UsageError(f"{flag} is not supported. {next(matches, otherwise)}")


def _resolve_model(options: Namespace) -> None:
    options.model, defaults = resolve_model(options.model)
    vars(options).update({name: value for name, value in defaults.items() if getattr(options, name) is None})


def _inputs(options: Namespace) -> dict[str, list[str]]:
    """The files for each of the pipeline's arguments."""
    pairs = [("image", file) for file in options.input_images or ()]
    pairs += [("video", options.input_video)] if options.input_video else []
    inputs: dict[str, list[str]] = {}
    for name, file in pairs + [pair.partition("=")[::2] for pair in options.input or ()]:
        if not Path(file).is_file():
            raise UsageError(f"The input `{name}` needs a file, and there is none at {file!r}.")
        inputs.setdefault(name, []).append(file)
    return inputs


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
