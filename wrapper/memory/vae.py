"""Dividing a VAE's encoder and decoder into bands of rows.

distvae cuts the bands, gathers them, and runs attention blocks on the whole map. Convolutions and group norms are
ours: distvae's replace the modules for good, and its group norm is slower than the undivided one.
"""

from dataclasses import dataclass
from math import prod
from typing import Any

import torch
from distvae.modules.adapters.layers.attn_adapters import GatheredAttentionAdapter
from distvae.modules.patch_utils import DePatchify, Patchify, gather_patches
from distvae.utils import parallel_context
from torch import Tensor, nn

from wrapper.attention import kernels
from wrapper.attention.call import AttentionCall
from wrapper.distributed.agreement import check_agreement
from wrapper.distributed.faults import together
from wrapper.distributed.groups import current_replica
from wrapper.distributed.layout import Layout
from wrapper.patching.components import check_is_pipeline
from wrapper.patching.forward import pipeline_call
from wrapper.patching.modules import check_plan
from wrapper.patching.patches import Replacement, applied, innermost_forward, uncompiled
from wrapper.patching.pipeline import IN_CALLBACK, Feature, Pipeline, add_feature
from wrapper.patching.plan import Plan
from wrapper.patching.run import plan_patches
from wrapper.spatial.layers import LAYERS
from wrapper.spatial.sharing import Sharing

_plans: dict[type, Plan] = {}


def register_vae(vae_class: type, *attention_blocks: type) -> None:
    """State that a VAE mixes rows only in convolutions, group norms, attention processors and `attention_blocks`."""
    _plans[vae_class] = Plan(
        inputs={},
        outputs={"": _gather},
        attention={} if attention_blocks else {"**.attentions.*": _attend},
        layers={**LAYERS, **dict.fromkeys(attention_blocks, _on_the_whole_map)},
    )


def parallelize_vae(pipe: Pipeline) -> Pipeline:
    """Divide the VAE's work over all ranks of this replica, in place. They must then all make each call of it."""
    check_is_pipeline(pipe)
    _Bands().apply(pipe)
    return add_feature(pipe, _Bands()) if current_replica().size > 1 else pipe


@dataclass
class _Bands(Feature):
    def apply(self, pipe: Any) -> None:
        vae = uncompiled(getattr(pipe, "vae", None))
        plan = next((_plans[base] for base in type(vae).__mro__ if base in _plans), None)
        if plan is None:
            known = ", ".join(vae_class.__name__ for vae_class in _plans)
            raise ValueError(
                f"This pipeline's VAE is {type(vae).__name__}, and only {known} can be divided. "
                "To decode with less memory, use its enable_tiling()."
            )
        halves = [uncompiled(half) for half in (vae.encoder, vae.decoder) if half is not None]
        for half in halves:
            check_plan(half, plan)
        for half in halves if current_replica().size > 1 else ():
            _BandedForward.on(half).plan = plan


class _BandedForward(Replacement):
    plan: Plan

    @torch.compiler.disable
    def __call__(self, sample: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if self.is_removed or pipeline_call.get() is IN_CALLBACK or torch.is_grad_enabled():
            return self.__wrapped__(sample, *args, **kwargs)
        replica = current_replica()
        # An encoder's cuts must fall between the same pixels after each stride.
        unit = prod(layer.stride[-2] for layer in self.model.modules() if isinstance(layer, nn.Conv2d | nn.Conv3d))
        with together(replica):
            remedy = "Give the VAE the same input on every rank of a replica."
            check_agreement({f"the input of {type(self.model).__name__}": sample}, replica, remedy)
            if sample.shape[-2] % unit or sample.shape[-2] // unit < replica.size:
                return self.__wrapped__(sample, *args, **kwargs)
            context = parallel_context(replica.device_group, -2, ndim=sample.ndim)
            layout = Layout(replica.everyone)
            layout.notes.update(sharing=Sharing(replica.everyone.ranks), context=context)
            with applied(plan_patches(self.model, self.plan, layout)):
                return _gather(self.__wrapped__(Patchify(context, unit)(sample), *args, **kwargs), layout)


def _gather(band: Tensor, layout: Layout) -> Tensor:
    return DePatchify(layout.notes["context"])(band)


def _attend(call: AttentionCall) -> Tensor:
    """Only keys and values are gathered, so that the attention is divided too."""
    mine = torch.cat([call.key, call.value]).transpose(1, 2)  # (2 x batch, heads, tokens, head_dim)
    parts, _ = gather_patches(mine, call.layout.notes["context"])
    key, value = torch.cat(parts, 2).transpose(1, 2).chunk(2)
    return kernels.attend(call.query, key, value, None, call.scale, call.backend)


def _on_the_whole_map(block: nn.Module, layout: Layout) -> dict[str, Any]:
    return {"forward": GatheredAttentionAdapter(innermost_forward(block), layout.notes["context"]).forward}
