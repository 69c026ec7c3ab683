"""A model whose blocks' weights are spread over the ranks, with FSDP2.

Every rank must gather the same blocks in the same order, or it is handed another block's weights without any error.
FSDP2's own hooks gather only for a block that runs, and stand inside compiled code. So each block is sharded through
a holder that is never called, and gathering is asked for here.
"""

import itertools
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup, Work
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, UnshardHandle, fully_shard
from torch.distributed.fsdp._fully_shard._fsdp_collectives import DefaultAllGather
from torch.distributed.tensor import DTensor

from ..consistency.weights import WeightSample
from ..devices.current import own_device, platform
from ..distributed.aborts import wait_on_host
from ..distributed.agreement import Evidence
from ..distributed.collectives import Group, all_gather
from ..distributed.mesh import current_mesh
from ..errors import StateError, UnsupportedError, UsageError
from ..plans.language import Arguments
from ..runtime.hooks import Call, around, attached


def block_lists(model: nn.Module) -> list[list[nn.Module]]:
    """The outermost lists of modules. If some have attention processors then only those, which every forward runs."""

    def outermost(module: nn.Module) -> Iterator[nn.ModuleList]:
        for child in module.children():
            if isinstance(child, nn.ModuleList):
                yield child
            else:
                yield from outermost(child)

    lists = list(outermost(model))
    attending = [blocks for blocks in lists if any(hasattr(module, "processor") for module in blocks.modules())]
    return [[block for block in blocks if list(block.parameters())] for blocks in attending or lists]


def shardable(block: nn.Module) -> set[nn.Parameter]:
    """FSDP2 takes one dtype for a block. The few norms and tables that are kept in another stay whole.

    So do LoRAs, which are small, and which peft swaps in place.
    """
    weights = [weight for name, weight in block.named_parameters() if "lora_" not in name]
    sizes: Counter[torch.dtype] = Counter()
    for weight in weights:
        sizes[weight.dtype] += weight.numel()
    return {weight for weight in weights if weight.dtype == sizes.most_common(1)[0][0] and weight.ndim}


def weights_per_rank(model: nn.Module, ranks: int) -> int:
    """How many of a model's weights a rank keeps between forwards, when it is sharded over `ranks` ranks."""
    sharded = {weight for blocks in block_lists(model) for block in blocks for weight in shardable(block)}
    kept = (weight[: -(-len(weight) // ranks)] if weight in sharded else weight for weight in model.parameters())
    return sum(weight.numel() for weight in kept)


class _GatherInPlace(DefaultAllGather):
    """gloo's own all-gather goes through a second copy of the whole block, and NCCL's connects a ring."""

    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: ProcessGroup, async_op: bool = False
    ) -> Work | None:
        parts = list(output_tensor.chunk(group.size()))  # FSDP2 has already put this rank's shard in its place.
        if group.name() != "gloo":
            return dist.all_to_all(parts, [input_tensor] * len(parts), group, async_op)
        works = _Works([group.broadcast(part, rank) for rank, part in enumerate(parts)], group)
        if not async_op:
            works.wait()
        return works


class _Works(Work):
    def __init__(self, works: list[Work], group: ProcessGroup) -> None:
        super().__init__()
        self.works, self.group = works, group

    def wait(self, timeout: timedelta | None = None) -> bool:
        for work in self.works:
            wait_on_host(work, self.group)
        return True


def _holder(block: nn.Module) -> FSDPModule:
    return vars(block)["_holder"]


class _ShardState(Evidence):
    """Each rank has other rows of sharded weights, so they are compared by where they came from."""

    def __init__(self, origin: WeightSample, have_changed: bool) -> None:
        self.origin, self.digest = origin, f"{origin.digest} {have_changed}"
        self.have_changed = have_changed  # on this rank, since the ranks last agreed

    def difference(self, other: "_ShardState") -> tuple[str, str] | None:  # type: ignore[override]
        if self.have_changed != other.have_changed:
            return ("changed its shards", "not") if self.have_changed else ("not changed its shards", "done so")
        return self.origin.difference(other.origin)


class Shards:
    """The `Weights` of a sharded model."""

    is_sharded = True

    def __init__(self, model: nn.Module) -> None:
        mesh = current_mesh()
        self.group = mesh.device_group
        assert self.group is not None
        # DTensor remembers results by an equal mesh, and would hand back one over a group that `shutdown` has ended.
        name = f"{self.group.group_name} at {id(self.group)}"
        device_mesh = DeviceMesh.from_group(self.group, own_device().type, mesh_dim_names=(name,))
        lists = block_lists(model)
        self.blocks = [block for blocks in lists for block in blocks]
        if not self.blocks:
            raise UnsupportedError(f"{type(model).__name__} has no list of blocks to shard. Leave it unsharded.")
        self.following = dict(pair for blocks in lists for pair in itertools.pairwise(blocks))
        self.prefetch: tuple[nn.Module, UnshardHandle | None] | None = None  # a block, and its gather
        self.origin = WeightSample(dict(model.named_parameters()))
        for block in self.blocks:
            if "_holder" not in vars(block):  # Two models may share a block.
                holder = nn.Module()
                holder.block = block
                fully_shard(holder, mesh=device_mesh, ignored_params=set(block.parameters()) - shardable(block))
                holder.set_custom_all_gather(_GatherInPlace())  # type: ignore[operator]
                vars(block)["_holder"] = holder
        self.dtype = self._first_shard().dtype
        self._agreed = self._latest = self.sample()

    def evidence(self) -> Evidence:
        self._latest = self.sample()
        return _ShardState(self.origin, self._latest != self._agreed)

    def note_agreement(self) -> None:
        self._agreed = self._latest

    @torch.no_grad()
    def sample(self) -> bytes:
        weights = (weight for block in self.blocks for weight in block.parameters() if isinstance(weight, DTensor))
        return WeightSample({str(index): weight.to_local() for index, weight in enumerate(weights)}).samples.tobytes()

    def check(self, model: nn.Module) -> None:
        name = type(model).__name__
        if current_mesh().device_group is not self.group:
            raise StateError(f"{name} was sharded over process groups that have ended. Load it again.")
        if (self._first_shard().dtype, self._first_shard().device.type) != (self.dtype, own_device().type):
            raise UsageError(f"{name} was moved or cast after its weights were sharded. Do that before sharding.")
        if torch.is_grad_enabled() and any(weight.requires_grad for weight in model.parameters()):
            raise UsageError(f"Sharded weights are for inference. Call {name} under torch.no_grad().")

    @contextmanager
    def fetching(self, model: nn.Module, arguments: Arguments) -> Iterator[None]:
        self.check(model)
        with attached(around(block, self._run, block) for block in self.blocks):
            yield
        self._drop_prefetch()

    def skip_block(self, block: nn.Module) -> None:
        self._run(block, lambda: None)

    @torch.no_grad()
    def make_whole(self) -> None:
        self._drop_prefetch()
        for block in self.blocks:
            for module in block.modules():
                for name, weight in module.named_parameters(recurse=False):
                    if isinstance(weight, DTensor):
                        module.register_parameter(name, nn.Parameter(self._whole(weight), weight.requires_grad))
        self.let_go()

    def let_go(self) -> None:
        """For when the blocks have whole weights again. It talks to no other rank."""
        self.prefetch = None
        for block in self.blocks:
            vars(block).pop("_holder", None)
            for module in block.modules():
                # FSDP2 has left hooks here that put its own parameters back.
                for hooks in (module._state_dict_pre_hooks, module._load_state_dict_pre_hooks):
                    for key, hook in list(hooks.items()):
                        if ".fsdp." in getattr(hook, "hook", hook).__module__:
                            del hooks[key]

    def _whole(self, weight: DTensor) -> Tensor:
        assert self.group is not None
        ranks = Group.of(self.group)
        most = -(-len(weight) // ranks.size)
        lengths = [max(0, min(most, len(weight) - rank * most)) for rank in range(ranks.size)]
        return all_gather(weight.to_local(), lengths, ranks)

    def _run(self, block: nn.Module, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        if self.prefetch is not None and self.prefetch[0] is not block:
            self._drop_prefetch()
        self.prefetch = None
        # FSDP2 writes to its buffers in place, which inference mode's tensors would forbid outside it.
        with torch.inference_mode(False), torch.no_grad():
            _holder(block).unshard()
            if (following := self.following.get(block)) is not None:
                self.prefetch = following, _holder(following).unshard(async_op=True)
        try:
            return call(*args, **kwargs)
        finally:
            _holder(block).reshard()
            if not platform().is_card:  # A card's cache hands the same memory to the next block.
                platform().empty_cache()

    def _drop_prefetch(self) -> None:
        if self.prefetch is not None:
            (block, handle), self.prefetch = self.prefetch, None
            with torch.inference_mode(False), torch.no_grad():
                if handle is not None:
                    handle.wait()
            _holder(block).reshard()

    def _first_shard(self) -> Tensor:
        return next(weight for weight in self.blocks[0].parameters() if isinstance(weight, DTensor)).to_local()
