"""The flags and contents that decide a result, gathered for its record."""

import json
import os
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

from ..aliases import xdits_defaults
from ..degrees import Degrees
from ..hub import split_expert
from ..loading.digests import content_of
from ..results.records import FORMAT, NAMING_WEIGHTS, Recipe, given, listed, texts_by_name, versions
from .calls import PipelineCall, with_defaults, with_size
from .config import EngineConfig
from .declarations import decisive_values
from .pipeline_spec import PipelineSpec
from .request import Settings


def recipe_of(
    config: EngineConfig, call: PipelineCall, contents_of: Callable[[str], str], digest_of: Callable[[str], str]
) -> Recipe:
    """The functions say what stands for each source of weights, and for each input."""
    flags = _flags(config, call.settings)
    if "max_sequence_length" in flags:  # Given again, that asks for the cut by itself.
        flags.pop("truncate_prompts", None)
    contents = {source: contents_of(source) for name in NAMING_WEIGHTS for source in listed(flags.get(name, ()))}
    files = {file: digest_of(file) for files in call.settings.inputs.values() for file in files}
    plain = (lora for lora in call.settings.lora if split_expert(lora)[0] is None and lora not in call.commits)
    files |= {lora: contents[lora] for lora in plain if not os.path.isdir(lora)}  # It may have been deleted since.
    return Recipe(flags, files, contents, call.negative_prompt)


def content_now(source: str, commit: str | None = None) -> str:
    """Of weights, which may be a LoRA for one expert."""
    expert, plain = split_expert(source)
    return f"{expert}:{content_of(plain, commit)}" if expert else content_of(plain, commit)


def context_of(degrees: Degrees, shares: tuple[int, ...] = ()) -> dict[str, Any]:
    """What a record has beside its recipe."""
    unequal = {"shares": shares} if len(set(shares)) > 1 else {}
    return {"format": FORMAT, "layout": asdict(degrees), "versions": versions(), **unequal}


def named_by_source(spec: PipelineSpec, asked: Settings, recipe: Recipe) -> tuple[list[str], str | None]:
    """The shared texts and the default negative prompt that the same flags gave before records had `contents`.

    A hub id then had xDiT's defaults, and the plan was not noted.
    """
    defaults = xdits_defaults(spec.config.source)
    settings = with_defaults(replace(asked, truncate_prompts=False), defaults)
    variants = [_flags(spec.config, each) for each in (settings, with_size(spec, asked, settings))]
    for flags in variants:
        flags.pop("plan", None)
    return texts_by_name(variants, recipe.files), defaults.get("negative_prompt")


def is_json(value: object) -> bool:
    try:
        return bool(json.dumps(value))
    except (TypeError, ValueError):
        return False


def _flags(config: EngineConfig, settings: Settings) -> dict[str, Any]:
    cache, arguments = settings.cache, (settings.pipeline_arguments or {}).items()
    own = {
        "model": None if config.loader else config.single_file or config.source,
        "model_config": config.model_config and config.source,
        "input": tuple(f"{name}={file}" for name, files in settings.inputs.items() for file in files),
        "cache_method": cache and settings.cache_method,
        "cache_config": cache and asdict(cache),
    }
    if settings.pipeline_arguments:
        own["pipeline_arguments"] = {name: value for name, value in arguments if is_json(value)} or None
    return given({**decisive_values(config), **decisive_values(settings), **own})
