"""What a model's files hold, from their headers alone. Of a file on the hub, only that is downloaded."""

import json
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import huggingface_hub
import torch
from safetensors import SafetensorError, safe_open

from ..errors import CheckpointError

REMEDY = "Download or save the checkpoint again."
_DTYPES = {
    "F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "I64": torch.int64, "I32": torch.int32,
    "I16": torch.int16, "I8": torch.int8, "U8": torch.uint8, "BOOL": torch.bool, "C64": torch.complex64,
}  # fmt: skip


class Stored(NamedTuple):
    """A tensor in a file."""

    file: Path
    dtype: torch.dtype
    shape: list[int]


@dataclass(frozen=True)
class Folder:
    """One model's, on this machine or on the hub."""

    repository: str  # a hub id or a folder
    subfolder: str
    revision: str | None

    def tensors(self, variant: str | None = None) -> dict[str, Stored]:
        """Empty if its weights are not safetensors, or cannot be reached. Its loader then says why."""
        if Path(self.repository).is_dir():
            return tensors_in(weight_files(Path(self.repository, self.subfolder), variant))
        config = huggingface_hub.try_to_load_from_cache(
            self.repository, self._path("config.json"), revision=self.revision
        )
        cached = weight_files(Path(config).parent, variant) if isinstance(config, str) else []
        if cached and all(file.exists() for file in cached):
            return tensors_in(cached)
        with suppress(Exception):  # Each HTTP library has errors of its own for a missing connection.
            return self._tensors_on_the_hub(variant)
        return {}

    def _tensors_on_the_hub(self, variant: str | None) -> dict[str, Stored]:
        def read(name: str) -> dict[str, Any]:
            return read_json(Path(huggingface_hub.hf_hub_download(self.repository, self._path(name), **place)))

        place: dict[str, Any] = {"revision": self.revision}
        paths = map(PurePosixPath, huggingface_hub.list_repo_files(self.repository, **place))
        names = [path.name for path in paths if path.parent == PurePosixPath(self.subfolder)]
        tensors: dict[str, Stored] = {}
        for name in _weight_names(names, variant, read):
            header = huggingface_hub.parse_safetensors_file_metadata(self.repository, self._path(name), **place)
            tensors |= {key: _stored(Path(name), item.dtype, item.shape) for key, item in header.tensors.items()}
        return tensors

    def _path(self, name: str) -> str:
        return str(PurePosixPath(self.subfolder, name))


def weight_files(folder: Path, variant: str | None = None) -> list[Path]:
    """A model's safetensors files, of the variant if it has one. Empty if its weights are in another form."""
    names = _weight_names([file.name for file in folder.glob("*")], variant, lambda name: read_json(folder / name))
    return [folder / name for name in names]


def tensors_in(files: Collection[Path]) -> dict[str, Stored]:
    """Raises CheckpointError for a damaged file."""
    tensors: dict[str, Stored] = {}
    for file in files:
        try:
            with safe_open(file, "pt") as opened:
                slices = {name: opened.get_slice(name) for name in opened.keys()}  # noqa: SIM118
                tensors |= {name: _stored(file, item.get_dtype(), item.get_shape()) for name, item in slices.items()}
        except (OSError, SafetensorError) as error:
            raise CheckpointError(f"{file} is missing or damaged ({error}). {REMEDY}") from None
    return tensors


def read_json(file: Path) -> dict[str, Any]:
    try:
        return json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        raise CheckpointError(f"{file} is missing or damaged ({error}). {REMEDY}") from None


def _stored(file: Path, dtype: str, shape: list[int]) -> Stored:
    if dtype not in _DTYPES:
        raise CheckpointError(f"{file} has tensors of the type {dtype}, which cannot be read. Take another file.")
    return Stored(file, _DTYPES[dtype], shape)


def _weight_names(names: Collection[str], variant: str | None, read: Callable[[str], dict[str, Any]]) -> list[str]:
    """Among the `names` of a folder's files."""
    for infix in (f".{variant}", "") if variant else ("",):
        for stem in ("diffusion_pytorch_model", "model"):
            if (index := f"{stem}.safetensors.index{infix}.json") in names:
                return sorted(set(read(index)["weight_map"].values()))
            if (name := f"{stem}{infix}.safetensors") in names:
                return [name]
        if variant and any(f".{variant}" in name for name in names):
            break
    return []
