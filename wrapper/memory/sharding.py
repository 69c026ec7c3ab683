"""Sharding a pipeline's weights, and refusing what cannot be done to shards."""

import itertools
from dataclasses import dataclass
from functools import partial
from typing import NoReturn

from diffusers import DiffusionPipeline
from torch import nn
from torch.distributed.tensor import DTensor

from ..compat import is_offloaded, uncompiled
from ..devices.current import own_device
from ..distributed.mesh import Mesh, current_mesh
from ..errors import UnsupportedError
from ..runtime.adapter import (
    is_text_encoder,
    models_of,
    refuse_whole_compilation,
    required_denoisers,
    stepping_models_of,
)
from ..runtime.features import Feature, Stage, feature_of
from ..wrapping.offload import OFFLOAD_METHODS
from ..wrapping.parallel_model import ParallelModel
from ..wrapping.pipeline import Pipeline, add_feature
from .sharded_weights import Shards, block_lists, shardable

_NEEDS_WHOLE_WEIGHTS = (
    "{} needs whole weights, and these are sharded. "
    "Do it before wrapper.shard_weights(pipe), or after wrapper.restore(pipe) on every rank."
)
_NOT_WITH_OFFLOADING = (
    "Offloading and sharding cannot both hold a model's weights. Use one of them with wrapper.parallelize(pipe): "
    "sharding is faster, and sequential or group offloading needs the least memory."
)
_REFUSED = {
    **{name: _NEEDS_WHOLE_WEIGHTS.format(name) for name in ("save_pretrained", "fuse_lora", "unfuse_lora")},
    **{name: _NEEDS_WHOLE_WEIGHTS.format(name) for name in ("fuse_qkv_projections", "enable_layerwise_casting")},
    **dict.fromkeys((*OFFLOAD_METHODS, "enable_group_offload"), _NOT_WITH_OFFLOADING),
}


def shard_weights(pipe: Pipeline, *, text_encoders: bool = False) -> Pipeline:
    """Keep 1/N of each block of the denoisers and ControlNets on each of a replica's N ranks, in place.

    A pipeline that is still on the CPU moves to this rank's device block by block. Every rank must then make each call
    of a sharded model.

    Args:
        pipe: The pipeline, wrapped or not.
        text_encoders: Whether to shard those too.

    Returns:
        `pipe`, on this rank's device.

    Raises:
        UnsupportedError: A model is offloaded, quantised or compiled as a whole.
        StateError: `initialize` has not been called.

    Example:
        >>> wrapper.shard_weights(wrapper.parallelize(pipe), text_encoders=True)
    """
    required_denoisers(pipe)
    if current_mesh().size > 1:
        earlier = feature_of(pipe, _Sharding)
        add_feature(pipe, _Sharding(text_encoders or (earlier is not None and earlier.text_encoders)))
    return pipe.to(own_device())


def can_be_sharded(model: nn.Module) -> bool:
    return all(type(weight) in (nn.Parameter, DTensor) and weight.element_size() > 1 for weight in model.parameters())


def is_sharded(model: nn.Module) -> bool:
    return (parallel := ParallelModel.of(model)) is not None and isinstance(parallel.weights, Shards)


class TemporaryShards:
    """Shards of denoisers whose blocks wait on the host. They can be undone there, even after a fault."""

    def __init__(self, pipe: DiffusionPipeline) -> None:
        self._pipe, self._models = pipe, stepping_models_of(pipe)
        # FSDP2 moves the parameters that it is given.
        self._whole = [
            (module, name, nn.Parameter(weight.data, weight.requires_grad))
            for model in self._models
            for block in itertools.chain.from_iterable(block_lists(model))
            for sharded in [shardable(block)]
            for module in block.modules()
            for name, weight in module.named_parameters(recurse=False)
            if weight in sharded
        ]
        _Sharding(text_encoders=False).apply(pipe)
        self._shards = [shard(model.to(own_device())) for model in self._models]
        self._samples = [shards.sample() for shards in self._shards]

    def fit(self, pipe: DiffusionPipeline, mesh: Mesh) -> bool:
        return stepping_models_of(pipe) == self._models and self._shards[0].group is mesh.device_group

    def have_changed(self) -> bool:
        return [shards.sample() for shards in self._shards] != self._samples

    def undo(self) -> None:
        for module, name, weight in self._whole:
            module.register_parameter(name, weight)
        for model, shards in zip(self._models, self._shards, strict=True):
            shards.let_go()
            ParallelModel.on(model).weights = None
        _allow_again(self._pipe, *self._models)


def shard(model: nn.Module) -> Shards:
    parallel = ParallelModel.on(model)
    if not isinstance(parallel.weights, Shards):
        parallel.weights = Shards(model)
    return parallel.weights


@dataclass(frozen=True)
class _Sharding(Feature):
    stage = Stage.SHARDS
    text_encoders: bool

    def __str__(self) -> str:
        return "sharded weights, with the text encoders'" if self.text_encoders else "sharded weights"

    def apply(self, pipe: DiffusionPipeline) -> None:
        models = self._models(pipe)
        for model in models:
            _check(pipe, model)
        for model in models:
            shard(model)
        for owner in (pipe, *models):
            vars(owner).update(
                {name: partial(_refuse, text) for name, text in _REFUSED.items() if hasattr(owner, name)}
            )

    def remove(self, pipe: DiffusionPipeline) -> None:
        _allow_again(pipe, *self._models(pipe))

    def _models(self, pipe: DiffusionPipeline) -> list[nn.Module]:
        encoders = [uncompiled(model) for name, model in models_of(pipe).items() if is_text_encoder(name)]
        return stepping_models_of(pipe) + (encoders if self.text_encoders else [])


def _check(pipe: DiffusionPipeline, model: nn.Module) -> None:
    refuse_whole_compilation(pipe, model, "sharded weights are gathered")
    if is_offloaded(model):
        raise UnsupportedError(_NOT_WITH_OFFLOADING)
    if not can_be_sharded(model):
        raise UnsupportedError(
            f"{type(model).__name__} has quantised weights, which cannot be sharded. "
            "Shard the unquantised model, or use the quantised one with wrapper.parallelize(pipe) alone."
        )


def _allow_again(*owners: object) -> None:
    for owner, name in itertools.product(owners, _REFUSED):
        vars(owner).pop(name, None)


def _refuse(message: str, *args: object, **kwargs: object) -> NoReturn:
    raise UnsupportedError(message)
