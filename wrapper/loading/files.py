"""The files of a model, and the tensors in them. Those are mapped, so only the headers are read."""

import functools
import json
import pickle
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import gguf
import huggingface_hub
import torch
from diffusers.quantizers.gguf.utils import dequantize_functions
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..errors import CheckpointError
from ..memory.packed import PackedWeight

REMEDY = "Download or save it again."
_GGML = gguf.GGMLQuantizationType
_PICKLES = (".bin", ".pt", ".pth", ".ckpt")
_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "F8_E4M3": torch.float8_e4m3fn}


class Contents(NamedTuple):
    tensors: dict[str, Tensor]
    notes: dict[str, str]  # the file's metadata


@dataclass(frozen=True)
class Folder:
    """One component's, on this machine or on the hub."""

    repository: str  # a hub id or a folder
    subfolder: str
    revision: str | None

    def __str__(self) -> str:
        return str(Path(self.repository, self.subfolder))

    @property
    def is_local(self) -> bool:
        return Path(self.repository).is_dir()

    @property
    def place(self) -> dict[str, Any]:
        """The arguments of `from_pretrained`, beside the repository."""
        return {"subfolder": self.subfolder, "revision": self.revision}

    def file(self, name: str) -> Path:
        """It is downloaded, unless it is in the cache."""
        if self.is_local:
            return Path(self.repository, self.subfolder, name)
        try:
            return Path(huggingface_hub.hf_hub_download(self.repository, self._path(name), revision=self.revision))
        except Exception as error:  # Each HTTP library has errors of its own for a missing connection.
            raise CheckpointError(f"{self}/{name} is not in the cache, and cannot be downloaded: {error}") from error

    @functools.cached_property
    def names(self) -> list[str]:
        """Of its files. With no connection, they are those in the cache."""
        if self.is_local:
            return sorted(file.name for file in Path(self.repository, self.subfolder).glob("*"))
        with suppress(Exception):
            paths = map(PurePosixPath, huggingface_hub.list_repo_files(self.repository, revision=self.revision))
            return sorted(path.name for path in paths if path.parent == PurePosixPath(self.subfolder))
        with suppress(OSError):
            options: dict[str, Any] = {"revision": self.revision, "local_files_only": True, "allow_patterns": []}
            return Folder(huggingface_hub.snapshot_download(self.repository, **options), self.subfolder, None).names
        return []

    def weight_names(self, variant: str | None) -> list[str]:
        """Its safetensors files, of the variant if it has one. There are none if its weights are in another form."""
        for infix in (f".{variant}", "") if variant else ("",):
            for stem in ("diffusion_pytorch_model", "model"):
                if (index := f"{stem}.safetensors.index{infix}.json") in self.names:
                    return sorted(set(read_json(self.file(index))["weight_map"].values()))
                if (name := f"{stem}{infix}.safetensors") in self.names:
                    return [name]
            if variant and any(f".{variant}" in name for name in self.names):
                break
        return []

    def dtypes_on_the_hub(self, variant: str | None) -> set[torch.dtype]:
        """Of its matrices, from the first file's header. There are none if that cannot be reached."""
        with suppress(Exception):
            name = self._path(self.weight_names(variant)[0])
            header = huggingface_hub.parse_safetensors_file_metadata(self.repository, name, revision=self.revision)
            return {_FLOATS[item.dtype] for item in header.tensors.values() if len(item.shape) > 1}
        return set()

    def _path(self, name: str) -> str:
        return str(PurePosixPath(self.subfolder, name))


def read_files(files: Sequence[Path]) -> Contents:
    """Raises CheckpointError for one that is missing, damaged or cut off."""
    whole = Contents({}, {})
    for file in files:
        reader = (
            _read_gguf if file.suffix == ".gguf" else _read_pickle if file.suffix in _PICKLES else _read_safetensors
        )
        try:
            tensors, notes = reader(file)
        except CheckpointError:
            raise
        except (OSError, SafetensorError, ValueError, IndexError, RuntimeError, pickle.UnpicklingError) as error:
            raise CheckpointError(f"{file} is missing, damaged or cut off ({error!s:.200}). {REMEDY}") from None
        whole.tensors.update(tensors)
        whole.notes.update(notes)
    return whole


def read_json(file: Path) -> dict[str, Any]:
    try:
        return json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        raise CheckpointError(f"{file} is missing or damaged ({error}). {REMEDY}") from None


def _read_safetensors(file: Path) -> Contents:
    with safe_open(file, "pt", device="cpu") as opened:
        return Contents({name: opened.get_tensor(name) for name in opened.keys()}, opened.metadata() or {})  # noqa: SIM118


def _read_pickle(file: Path) -> Contents:
    with file.open("rb") as opened:
        is_zip = opened.read(2) == b"PK"  # torch's older format cannot be mapped.
    saved = torch.load(file, "cpu", weights_only=True, mmap=is_zip)
    return Contents(
        {name: item for name, item in saved.get("state_dict", saved).items() if isinstance(item, Tensor)}, {}
    )


def _read_gguf(file: Path) -> Contents:
    reader, tensors = gguf.GGUFReader(file, "c"), {}
    for stored in reader.tensors:
        kind, tensor = stored.tensor_type, torch.from_numpy(stored.data)
        if kind == _GGML.BF16:
            tensor = tensor.view(torch.bfloat16)
        elif tensor.dtype == torch.uint8:
            if kind not in dequantize_functions:
                raise CheckpointError(f"{file} has {stored.name} in {kind.name}, which cannot be read. Take another.")
            shape = tensor.shape[:-1]
            tensor = PackedWeight.of(tensor.reshape(-1, tensor.shape[-1]), torch.float32, blocks=kind)
            tensor = tensor if len(shape) == 1 else tensor.widened().view(*shape, -1)
        # ComfyUI-GGUF reshapes a weight whose rows would not fill whole blocks.
        if (field := reader.get_field(f"comfy.gguf.orig_shape.{stored.name}")) is not None:
            tensor = tensor.reshape(field.contents())
        tensors[stored.name] = tensor
    architecture = reader.get_field("general.architecture")
    return Contents(tensors, {"architecture": architecture.contents()} if architecture else {})
