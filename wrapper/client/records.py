"""Giving a pool's pictures the record that the command's results have."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any, NamedTuple

from PIL.Image import Image

from ..cache.settings import CACHES
from ..engine.request import NUMBERS
from ..results.records import FORMAT, given, versions
from .choices import Choices

_NOT_DECISIVE = {"generator", "output_type", "return_dict", "callback_on_step_end_tensor_inputs"}


class Origin(NamedTuple):
    """What only the caller knows."""

    flags: dict[str, Any]  # of the model
    unrecorded: tuple[str, ...]  # what has changed the pipeline, and no flag can say


def add_records(
    output: Any,
    origin: Origin,
    choices: Choices,
    arguments: Mapping[str, Any],
    defaults: Mapping[str, Any],
    seed: int | None,
) -> None:
    """`seed` is that of a generator on the CPU that had drawn nothing, if the call had one."""
    pictures = getattr(output, "images", None)
    if not (isinstance(pictures, list) and pictures and all(isinstance(item, Image) for item in pictures)):
        return
    whole = {**defaults, **arguments}
    flags = {name: value for name in NUMBERS if isinstance(value := whole.get(name), int | float)}
    if "true_cfg_scale" in flags and whole.get("negative_prompt") is None:
        flags["true_cfg_scale"] = 1.0  # It had no effect, and the command might add a negative prompt.
    others = {
        name: value for name, value in arguments.items() if value is not None and name not in {*flags, *_NOT_DECISIVE}
    }
    texts = {name: others.pop(name) for name in ("prompt", "negative_prompt") if isinstance(others.get(name), str)}
    plain = {name: value for name, value in others.items() if _is_json(value)}
    unrecorded = [*origin.unrecorded, *sorted(others.keys() - plain)]
    unrecorded += ["the noise"] * (seed is None or len(pictures) > 1)
    scheduler = choices.scheduler.__name__ if isinstance(choices.scheduler, type) else choices.scheduler
    unrecorded += ["scheduler"] * (not isinstance(scheduler, str | None))
    method = next((name for name, kind in CACHES.items() if type(choices.cache) is kind), None)
    own = {
        "seed": seed,
        "lora": tuple(lora.as_given for lora in choices.loras or ()),
        "lora_scale": tuple(lora.scale for lora in choices.loras or ()),
        "scheduler": scheduler if isinstance(scheduler, str) else None,
        "cache_method": method,
        "cache_config": method and asdict(choices.cache),  # type: ignore[arg-type]
        "pipeline_arguments": plain or None,
        "truncate_prompts": True,  # as a pipeline does
    }
    record = {
        "flags": given(texts | origin.flags | flags | own),
        "format": FORMAT,
        "contents": {},
        "versions": versions(),
    }
    for picture in pictures:
        picture.info["Comment"] = json.dumps(record | given({"unrecorded": tuple(unrecorded)}))


def _is_json(value: object) -> bool:
    try:
        return bool(json.dumps(value))
    except (TypeError, ValueError):
        return False
