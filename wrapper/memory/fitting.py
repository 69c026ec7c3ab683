"""Loading a pipeline onto the host, and fitting it to the cards."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import diffusers
import torch
from diffusers import DiffusionPipeline
from torch import nn

from ..devices.current import own_device
from ..distributed.measuring import measure_host_bandwidth
from ..distributed.mesh import Mesh, current_mesh
from ..errors import UnsupportedError
from ..plans.registry import registered_plan
from ..runtime.adapter import DENOISERS
from .activations import Demand
from .blocks import bytes_on_card, size_in, slots_of
from .choice import Machine, choose
from .components import dtypes_for
from .headers import weight_files
from .machine import Limits, check_host_has_room, limits_for
from .mapped import map_model
from .modular import folder_of, is_modular
from .placement import Placing
from .quantising import Quantisation, check_quantisation
from .sources import Source, empty_models, sources_of
from .stock import checked_components, load_stock_pipeline
from .survey import Parts, parts_of, sizes_of


class Form(NamedTuple):
    """Which of a checkpoint's pipelines and weights are loaded, and as what."""

    dtype: torch.dtype
    pipeline_class: Any = DiffusionPipeline
    revision: str | None = None
    variant: str | None = None
    quantize: Quantisation | None = None
    vae_switches: tuple[str, ...] = ()  # such as "enable_tiling", which the caller will turn on


def load_on_host(model: str, form: Form, given: Mapping[str, Any], limit: float, demand: Demand) -> DiffusionPipeline:
    """Unwrapped. It raises before any weight is downloaded if that call cannot fit the limit."""
    check_quantisation(form.quantize)
    dtypes = dtypes_for(checked_components(model, form.pipeline_class, form.revision, given), form.dtype)
    sources = sources_of(model, form.pipeline_class, form.revision)
    known = models_to_be(model, form, given)
    empty = {name: part for name, part in known.items() if name not in given}
    if limit < torch.inf and known.keys() & DENOISERS:
        choose(sizes_of(unwrapped_parts(known), demand, current_mesh().degrees), Machine(limit))
    _check_room_on_host(empty, sources, form)

    if is_modular(model, form.pipeline_class, form.revision):
        folders = {
            name: folder_of(sources[name].repository, sources[name].subfolder, sources[name].revision) for name in empty
        }
    else:
        root = (
            model
            if Path(model).is_dir()
            else DiffusionPipeline.download(model, revision=form.revision, variant=form.variant, **given)
        )
        folders = {name: Path(root, name) for name in empty}
    files = {name: found for name in empty if (found := weight_files(folders[name], form.variant))}
    mapped = {}
    for name in diffusers.utils.logging.tqdm(files, desc="Loading weights"):
        quantize = form.quantize if name in DENOISERS else None
        mapped[name] = map_model(empty[name], folders[name], files[name], dtypes[name], quantize)
    if form.quantize and not mapped.keys() >= empty.keys() & DENOISERS:
        raise UnsupportedError("Only safetensors weights can be quantised as they load. Save the model in that form.")
    return load_stock_pipeline(model, form.dtype, form.pipeline_class, form.variant, form.revision, **given, **mapped)


def models_to_be(model: str, form: Form, given: Mapping[str, Any]) -> dict[str, nn.Module]:
    """Those that are `given`, and the checkpoint's others on the meta device."""
    if form.quantize and any(given.get(name) is not None for name in DENOISERS):
        raise UnsupportedError("Only the checkpoint's own denoisers are quantised. Quantise yours before you give it.")
    dtypes = dtypes_for(checked_components(model, form.pipeline_class, form.revision, given), form.dtype)
    empty = dict(empty_models(sources_of(model, form.pipeline_class, form.revision), dtypes, form.quantize, given))
    switch_on(empty.get("vae"), form.vae_switches)
    return empty | {name: part for name, part in given.items() if isinstance(part, nn.Module)}


def switch_on(vae: Any, switches: Iterable[str]) -> None:
    for name in switches if vae is not None else ():
        getattr(vae, name)()


def unwrapped_parts(models: Mapping[str, nn.Module]) -> dict[str, Parts]:
    """Of models that may be empty, with the plans that they would get."""
    return parts_of(models, {model: registered_plan(model) for model in models.values()})


def fit(pipe: DiffusionPipeline, limits: Limits, mesh: Mesh) -> Placing:
    """From now on each call places the weights for its own size. All ranks of `mesh` come here."""
    bandwidth = measure_host_bandwidth(mesh.all_gather_object) if limits.least < torch.inf else 1
    placing = Placing(limits, bandwidth)
    placing.add_to(pipe)
    placing.place(pipe, Demand())
    return placing


def limits_with(parts: Iterable[Any], asked: float | None, mesh: Mesh) -> Limits:
    """These may have weights on the card already."""
    return limits_for(mesh, asked, bytes_on_card((part for part in parts if isinstance(part, nn.Module)), own_device()))


def _check_room_on_host(empty: Mapping[str, Any], sources: Mapping[str, Source], form: Form) -> None:
    sizes = {True: 0, False: 0}  # by whether they are cast
    for name, model in empty.items():
        stored = sources[name].stored_dtypes(form.variant)
        is_cast = bool(stored and model.dtype not in stored) or bool(form.quantize and name in DENOISERS)
        sizes[is_cast] += size_in(slots_of(model))
    check_host_has_room(cast=sizes[True], mapped=sizes[False])
