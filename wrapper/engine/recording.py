"""The flags and contents that decide a result, gathered for its record."""

import os
from dataclasses import asdict, replace
from typing import Any

from ..aliases import xdits_defaults
from ..inputs.contents import content_of, sha256_of
from ..inputs.files import Upload
from ..results.records import NAMING_WEIGHTS, Recipe, given, listed, texts_by_name
from .calls import Call, with_defaults, with_size
from .declarations import decisive_values
from .pipeline_spec import PipelineSpec
from .request import Settings, split_expert


class Recorder:
    """It looks at each file and source once."""

    def __init__(self, spec: PipelineSpec) -> None:
        self._spec, config = spec, spec.config
        self._config_flags = decisive_values(config) | {"model": config.single_file or config.source}
        self._contents = {config.source: spec.revision} if spec.revision else {}
        self._inputs: dict[str, str] = {}

    def recipe(self, call: Call) -> Recipe:
        flags = self._flags(call.settings)
        if "max_sequence_length" in flags:  # Given again, that asks for the cut by itself.
            flags.pop("truncate_prompts", None)
        contents = {
            source: self.content_of(source) for name in NAMING_WEIGHTS for source in listed(flags.get(name, ()))
        }
        files = {file: self._hash_of(file) for files in call.settings.inputs.values() for file in files}
        files |= {lora: contents[lora] for lora in call.settings.lora if os.path.isfile(lora)}
        return Recipe(flags, files, contents, call.negative_prompt)

    def named_by_source(self, asked: Settings, recipe: Recipe) -> tuple[list[str], str | None]:
        """The shared texts and the default negative prompt that the same flags gave before records had `contents`.

        A hub id then had xDiT's defaults, and the plan was not noted.
        """
        defaults = xdits_defaults(self._spec.config.source)
        settings = with_defaults(replace(asked, truncate_prompts=False), defaults)
        variants = [self._flags(each) for each in (settings, with_size(self._spec, asked, settings))]
        for flags in variants:
            flags.pop("plan", None)
        return texts_by_name(variants, recipe.files), defaults.get("negative_prompt")

    def content_of(self, source: str) -> str:
        if source not in self._contents:
            expert, plain = split_expert(source)
            self._contents[source] = f"{expert}:{content_of(plain)}" if expert else content_of(plain)
        return self._contents[source]

    def _flags(self, settings: Settings) -> dict[str, Any]:
        inputs = tuple(f"{name}={file}" for name, files in settings.inputs.items() for file in files)
        cache = settings.cache
        own = {
            "input": inputs,
            "cache_method": cache and settings.cache_method,
            "cache_config": cache and asdict(cache),
        }
        return given({**self._config_flags, **decisive_values(settings), **own})

    def _hash_of(self, file: str) -> str:
        if isinstance(file, Upload):  # A server would keep them for ever.
            return sha256_of(file)
        if file not in self._inputs:
            self._inputs[file] = sha256_of(file)
        return self._inputs[file]
