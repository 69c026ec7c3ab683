"""Loading a pipeline straight into its parallel, sharded form."""

import os
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers

from wrapper.distributed.agreement import everyones
from wrapper.distributed.faults import together
from wrapper.distributed.groups import current_replica, own_device
from wrapper.memory.checkpoint import check_weights, empty_model, fill, index_weights, load_whole, read_json
from wrapper.memory.sharding import is_text_encoder, shard, shard_weights
from wrapper.patching.components import DENOISERS
from wrapper.patching.division import divide, plan_of


def load_pipeline(
    model: str | os.PathLike[str],
    *,
    dtype: torch.dtype = torch.bfloat16,
    pipeline_class: Any = diffusers.DiffusionPipeline,
    revision: str | None = None,
    **components: Any,
) -> Any:
    """Load a hub id or folder with its tokens divided, and its denoisers and text encoders sharded.

    Each rank reads only its own rows of a denoiser's weights. `components` replace the checkpoint's own, as in
    `from_pretrained`.
    """
    replica = current_replica()
    with together(replica):
        folder = Path(model)
        if not folder.is_dir():
            folder = Path(pipeline_class.download(str(model), revision=revision, use_safetensors=True))
        classes = _model_classes(folder, components)
        names = [name for name in (*DENOISERS, "controlnet") if name in classes]
        denoisers = {name: empty_model(classes.pop(name), folder / name, dtype) for name in names}
        for name, denoiser in denoisers.items():  # Before anything slow.
            check_weights(denoiser, folder / name)
            if name in DENOISERS:
                plan_of(denoiser)
        for name in classes:
            index_weights(folder / name)

        for name, denoiser in denoisers.items():
            if replica.size > 1:
                shard(denoiser)
            fill(denoiser, folder / name)
        # The other models' loaders rename weights, so they must read them whole. The ranks of a host take turns.
        turn = int(os.environ.get("LOCAL_RANK", 0))
        for current in sorted(set(everyones(turn, replica))):
            mismatch = None
            try:
                for name in classes if current == turn else ():
                    components[name] = load_whole(classes[name], folder / name, dtype)
                    if is_text_encoder(name) and replica.size > 1:
                        shard(components[name])
                    components[name].to(own_device())
            except ValueError as error:
                mismatch = error
            for anyones in filter(None, everyones(mismatch, replica)):  # Raised by all, the groups stay usable.
                raise anyones
        pipe = pipeline_class.from_pretrained(folder, torch_dtype=dtype, **components, **denoisers)
        everyones(None, replica)
    return shard_weights(divide(pipe), text_encoders=True)


def _model_classes(folder: Path, given: dict[str, Any]) -> dict[str, Any]:
    """The class of each of the checkpoint's components that has weights, less those that were given."""
    libraries = {"diffusers": diffusers, "transformers": transformers}
    return {
        name: getattr(libraries[entry[0]], entry[1])
        for name, entry in read_json(folder / "model_index.json").items()
        if isinstance(entry, list) and entry[0] in libraries and name not in given
        if name in DENOISERS or (folder / name / "config.json").exists()
    }
