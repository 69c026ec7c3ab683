"""What a result says of how it was made, and the fingerprint by which a run knows that it has been made."""

import functools
import hashlib
import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from importlib.metadata import version
from json.encoder import encode_basestring_ascii as as_json
from typing import Any

FORMAT = 1
NAMING_WEIGHTS = (
    "model", "model_config", "transformer", "transformer_2", "text_encoder", "text_encoder_2", "text_encoder_3",
    "text_encoder_4", "vae", "controlnet", "plan", "lora",
)  # fmt: skip


@dataclass(frozen=True)
class Recipe:
    """What all results with the same settings have in common."""

    flags: dict[str, Any]  # those that change a result by more than rounding
    files: dict[str, str]  # the SHA-256 of each input, and of each LoRA that is a file
    contents: dict[str, str]  # what stands for each value of the flags that name weights
    negative_prompt: str | None = None  # for a request that has none
    corrections: tuple[str, ...] = ()  # for which an earlier release's result of these flags was wrong

    def record(self, prompt: str | None, negative_prompt: str | None, seed: int | None) -> dict[str, Any]:
        negative = self.negative_prompt if negative_prompt is None else negative_prompt
        own = given({"prompt": prompt, "negative_prompt": negative, "seed": seed})
        return {"flags": own | self.flags, "format": FORMAT, "files": self.files, "contents": self.contents}

    def fingerprint(self, prompt: str, negative_prompt: str | None, seed: int) -> str:
        negative = self.negative_prompt if negative_prompt is None else negative_prompt
        return fingerprint(self._shared_text, prompt, negative, seed)

    @functools.cached_property
    def _shared_text(self) -> str:
        """With weights by their content, so that a folder may be moved, or spelt another way."""
        flags = {name: value for name, value in self.flags.items() if name != "truncate_prompts"}
        for name in flags.keys() & NAMING_WEIGHTS:
            flags[name] = [self.contents[source] for source in listed(flags[name])]
        inputs = {file: digest for file, digest in self.files.items() if file not in self.contents}
        return json.dumps([flags, inputs, *self.corrections], sort_keys=True)


def fingerprint(shared_text: str, prompt: str, negative_prompt: str | None, seed: int) -> str:
    """The three are hashed as `json.dumps` would write their list, in a fifth of its time."""
    negative = "null" if negative_prompt is None else as_json(negative_prompt)
    return hashlib.sha256(f"{shared_text}[{as_json(prompt)}, {negative}, {seed}]".encode()).hexdigest()[:16]


def texts_by_name(variants: Iterable[Mapping[str, Any]], files: Mapping[str, str]) -> list[str]:
    """The shared texts of results that have no `contents`, which knew a model by its name as it was typed."""
    spelt = ({**flags, "model": model} for flags in variants for model in _spellings(flags["model"]))
    return list(dict.fromkeys(json.dumps([flags, files], sort_keys=True) for flags in spelt))


def flags_that_remake(record: Mapping[str, Any]) -> dict[str, Any]:
    """Where a record has no `contents`, the end of a long prompt was cut unasked."""
    flags = record["flags"]
    may_be_cut = max(len(flags.get(name, "").encode(errors="replace")) for name in ("prompt", "negative_prompt")) >= 75
    is_unasked = "contents" not in record and "max_sequence_length" not in flags
    return flags | {"truncate_prompts": True} if may_be_cut and is_unasked else flags


def words_for(flags: Mapping[str, Any]) -> list[str]:
    """With `=`, a value may begin with a dash."""
    words = []
    for name, value in flags.items():
        for item in value if isinstance(value, list) else [value]:
            text = json.dumps(item) if isinstance(item, dict) else item
            words.append(f"--{name}" if item is True else f"--{name}={text}")
    return words


def given(flags: Mapping[str, Any]) -> dict[str, Any]:
    """A flag that is left out must leave no trace, so that a new one changes no fingerprint."""
    return {name: value for name, value in flags.items() if value is not None and value is not False and value != ()}


def listed(value: str | Iterable[str]) -> list[str]:
    return [value] if isinstance(value, str) else list(value)


@functools.cache
def versions() -> dict[str, str]:
    return {name: version(name) for name in ("dit-wrapper", "diffusers", "torch")}


def _spellings(model: str) -> list[str]:
    if not os.path.isdir(model):
        return [model]
    plain = os.path.normpath(model)
    return [model, *(start + plain + end for start in ("", "./")[: 2 - os.path.isabs(plain)] for end in ("", "/"))]
