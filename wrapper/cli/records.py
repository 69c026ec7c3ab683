"""What a result says of how it was made, and the fingerprint by which a run knows that it has been made."""

import functools
import hashlib
import json
import os
from argparse import Namespace
from collections.abc import Callable
from dataclasses import asdict
from importlib.metadata import version
from json.encoder import encode_basestring_ascii as as_json
from typing import Any, NamedTuple

from ..degrees import Degrees
from .prompts import Prompt
from .settings import Settings, with_settings
from .sources import open_input

# The flags that change a result by more than rounding. Results are found again by these, so the list may only grow,
# and a new flag must be None or false unless it is given.
_DECISIVE = (
    "model", "height", "width", "num_frames", "num_inference_steps", "max_sequence_length", "guidance_scale",
    "guidance_scale_2", "true_cfg_scale", "flow_shift", "resize_input_images", "pipeline", "pipeline_arguments",
    "controlnet", "lora", "lora_scale", "dtype", "fps", "enable_tiling", "attention_backend", "cache_method",
    "use_fp8_comms", "unet_mode", "unet_warmup_steps", "strength", "transformer", "variant", "scheduler",
)  # fmt: skip


class _Shared(NamedTuple):
    """What all results with the same settings have in common."""

    flags: dict[str, Any]
    files: dict[str, str]
    texts: list[str]  # the start of what is hashed: first for the name, then for others that mean the same result


class Records:
    def __init__(
        self, options: Namespace, degrees: Degrees, complete: Callable[[Namespace], Namespace] = lambda given: given
    ) -> None:
        """`complete` fills in the flags that follow from the inputs."""
        self._options, self._complete = options, complete
        self.context = {"format": 1, "files": {}, "layout": asdict(degrees), "versions": _versions()}
        self._shared: dict[Settings, _Shared] = {}
        self._hashes: dict[str, str] = {}

    def record(self, prompt: Prompt) -> dict[str, Any]:
        own = {"prompt": prompt.prompt, "negative_prompt": prompt.negative_prompt, "seed": prompt.seed}
        flags, files, _ = self._shared_by(prompt.settings)
        return {"flags": _given(own) | flags, **self.context, "files": files}

    def fingerprint(self, prompt: Prompt) -> str:
        return _hash(self._shared_by(prompt.settings).texts[0] + _own_text(prompt))

    def other_fingerprints(self, prompt: Prompt) -> list[str]:
        """Those that the same command gives if the model's folder is spelt another way, or gave in a release."""
        return [_hash(text + _own_text(prompt)) for text in self._shared_by(prompt.settings).texts[1:]]

    def _shared_by(self, settings: Settings) -> _Shared:
        if settings not in self._shared:
            given = with_settings(self._options, settings)
            files = [file for files in given.inputs.values() for file in files]
            files += [source for source in given.lora or () if os.path.isfile(source)]
            hashes, flags = {file: self._hash_of(file) for file in files}, _flags(self._complete(given))
            variants = [own | {"model": model} for own in (flags, _flags(given)) for model in _spellings(given.model)]
            texts = dict.fromkeys(json.dumps([variant, hashes], sort_keys=True) for variant in variants)
            self._shared[settings] = _Shared(flags, hashes, list(texts))
        return self._shared[settings]

    def _hash_of(self, file: str) -> str:
        if file not in self._hashes:
            with open_input(file) as opened:
                self._hashes[file] = hashlib.sha256(opened.read()).hexdigest()
        return self._hashes[file]


def _flags(options: Namespace) -> dict[str, Any]:
    flags = {name: getattr(options, name) for name in _DECISIVE}
    flags["cache_config"] = options.cache and asdict(options.cache)
    flags["input"] = [f"{name}={file}" for name, files in options.inputs.items() for file in files] or None
    return _given(flags)


def _given(flags: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if value is not None and value is not False}


def _spellings(model: str) -> list[str]:
    if not os.path.isdir(model):
        return [model]
    plain = os.path.normpath(model)
    return [model, *(start + plain + end for start in ("", "./")[: 2 - os.path.isabs(plain)] for end in ("", "/"))]


def _own_text(prompt: Prompt) -> str:
    """What `json.dumps` makes of the first three fields, in a fifth of its time."""
    negative = "null" if prompt.negative_prompt is None else as_json(prompt.negative_prompt)
    return f"[{as_json(prompt.prompt)}, {negative}, {prompt.seed}]"


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


@functools.cache
def _versions() -> dict[str, str]:
    return {name: version(name) for name in ("dit-wrapper", "diffusers", "torch")}
