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
from wrapper.memory.checkpoint import check_weights, empty_model, fill, index_weights, read_json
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
        entries = read_json(folder / "model_index.json").items()
        classes = {name: entry[1] for name, entry in entries if isinstance(entry, list) and name not in components}
        classes = {name: class_name for name, class_name in classes.items() if class_name is not None}
        denoisers = {
            name: empty_model(getattr(diffusers, classes[name]), folder / name, dtype)
            for name in classes
            if name in (*DENOISERS, "controlnet")
        }
        for name in classes:  # Before anything slow.
            if name in denoisers:
                check_weights(denoisers[name], folder / name)
            elif (folder / name / "config.json").exists():
                index_weights(folder / name)
        for name in denoisers.keys() & DENOISERS:
            plan_of(denoisers[name])

        for name, denoiser in denoisers.items():
            if replica.size > 1:
                shard(denoiser)
            fill(denoiser, folder / name)
        # transformers renames weights as it loads, so its own loader must do it. The ranks of a host take turns.
        turn = int(os.environ.get("LOCAL_RANK", 0))
        for current in sorted(set(everyones(turn, replica))):
            for name in filter(is_text_encoder, classes) if current == turn else ():
                components[name] = _load_text_encoder(classes[name], folder / name, dtype, replica.size > 1)
            everyones(None, replica)
        pipe = pipeline_class.from_pretrained(folder, torch_dtype=dtype, **components, **denoisers)
        everyones(None, replica)
    return shard_weights(divide(pipe), text_encoders=True)


def _load_text_encoder(class_name: str, folder: Path, dtype: torch.dtype, is_sharded: bool) -> Any:
    encoder, report = getattr(transformers, class_name).from_pretrained(
        folder, dtype=dtype, output_loading_info=True, ignore_mismatched_sizes=True
    )
    if wrong := [*report["missing_keys"], *report["mismatched_keys"]]:
        files = ", ".join(sorted({str(file) for file, _ in index_weights(folder).values()}))
        raise ValueError(f"{files} does not match its config.json at {wrong[0]}. Download or save it again.")
    if is_sharded:
        shard(encoder)
    return encoder.to(own_device())
