"""What a checkpoint's components need, found from its index before any weight is downloaded."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
import transformers
from diffusers import DiffusionPipeline

from ..compat import missing_backends, parts_taken_by
from ..errors import UnsupportedError
from ..runtime.adapter import DENOISERS, is_text_encoder
from ..traits import WITH_FP32_VAE

ClassNames = Mapping[str, str]  # of each component that a checkpoint has
Dtypes = Mapping[str, torch.dtype]


def class_names_in(index: Mapping[str, Any]) -> dict[str, str]:
    """Of a model_index.json, or of its modular form."""
    names = {}
    for name, entry in index.items():
        if isinstance(entry, list | tuple) and len(entry) > 1:
            spec = entry[2] if len(entry) > 2 and isinstance(entry[2], dict) else {}
            # A modular index names a component that was not loaded, when it was saved, only in its specification.
            hint = spec.get("type_hint") if spec.get("pretrained_model_name_or_path") else None
            if isinstance(class_name := (hint or entry)[1], str):
                names[name] = class_name
    return names


def dtypes_for(components: ClassNames, asked: torch.dtype) -> Dtypes:
    """Of every component, and also in the form that `from_pretrained` takes."""
    dtypes = defaultdict(lambda: asked, default=asked)
    if any(components.get(name, "").startswith(WITH_FP32_VAE) for name in DENOISERS):
        dtypes["vae"] = torch.float32
    return dtypes


def check_packages(components: ClassNames) -> None:
    for name, class_name in components.items():
        found = getattr(transformers, class_name, None)
        if packages := missing_backends(found):
            raise UnsupportedError(
                f"This model's `{name}`, a {class_name}, needs {' and '.join(packages)}. "
                f"Install it for your torch with: pip install {' '.join(packages)}"
            )


def dropped_by(pipeline_class: type, components: ClassNames) -> list[str]:
    """The denoisers and text encoders for which the class has no place. diffusers would leave them out."""
    if pipeline_class is DiffusionPipeline or not issubclass(pipeline_class, DiffusionPipeline):
        return []
    needed = [name for name in components if name in DENOISERS or is_text_encoder(name)]
    return [name for name in needed if name not in parts_taken_by(pipeline_class)]


def check_nothing_is_dropped(pipeline_class: type, components: ClassNames) -> None:
    if dropped := dropped_by(pipeline_class, components):
        raise UnsupportedError(
            f"{pipeline_class.__name__} has no place for this checkpoint's `{dropped[0]}`, and the result would be "
            "wrong without it. Choose a pipeline that takes it."
        )
