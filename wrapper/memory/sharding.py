"""Sharding a pipeline's weights, and refusing what cannot be done to shards."""

from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NoReturn

from diffusers.hooks.group_offloading import _is_group_offload_enabled
from torch import nn
from torch.distributed.tensor import DTensor

from wrapper.distributed.groups import current_replica, own_device
from wrapper.memory.shards import Shards
from wrapper.patching.components import controlnets_of, models_of, refuse_whole_compilation, required_denoisers
from wrapper.patching.forward import ParallelForward
from wrapper.patching.offload import OFFLOAD_METHODS
from wrapper.patching.patches import applied, uncompiled
from wrapper.patching.pipeline import Feature, Pipeline, add_feature, feature_of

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
    """
    required_denoisers(pipe)
    if current_replica().size == 1:
        return pipe.to(own_device())  # type: ignore[attr-defined]
    sharding = feature_of(pipe, _Sharding) or _Sharding()
    sharding.text_encoders |= text_encoders
    return add_feature(pipe, sharding).to(own_device())  # type: ignore[attr-defined]


def shard(model: nn.Module) -> None:
    forward = ParallelForward.on(model)
    forward.weights = forward.weights or Shards(model)


def is_text_encoder(name: str) -> bool:
    return name.startswith("text_encoder")


@dataclass
class _Sharding(Feature):
    text_encoders: bool = False
    refusals: ExitStack = field(default_factory=ExitStack, repr=False)

    def apply(self, pipe: Any) -> None:
        models = required_denoisers(pipe) + controlnets_of(pipe)
        if self.text_encoders:
            models += [uncompiled(model) for name, model in models_of(pipe).items() if is_text_encoder(name)]
        for model in models:
            _check(pipe, model)
        for model in models:
            shard(model)
        self.refusals.close()
        patches = [
            (vars(owner), name, partial(_refuse, message))
            for owner in (pipe, *models)
            for name, message in _REFUSED.items()
            if hasattr(owner, name)
        ]
        self.refusals.enter_context(applied(patches))

    def remove(self) -> None:
        self.refusals.close()


def _check(pipe: Any, model: nn.Module) -> None:
    refuse_whole_compilation(pipe, model, "sharded weights are gathered")
    if _is_group_offload_enabled(model) or any(hasattr(module, "_hf_hook") for module in model.modules()):
        raise ValueError(_NOT_WITH_OFFLOADING)
    for weight in model.parameters():
        if type(weight) not in (nn.Parameter, DTensor) or weight.element_size() == 1:
            raise ValueError(
                f"{type(model).__name__} has quantised weights, which cannot be sharded. "
                "Shard the unquantised model, or use the quantised one with wrapper.parallelize(pipe) alone."
            )


def _refuse(message: str, *args: Any, **kwargs: Any) -> NoReturn:
    raise ValueError(message)
