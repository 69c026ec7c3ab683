"""Collectives for uneven sizes that every rank already knows, so that none exchanges sizes or waits for the device.

Each is one all-to-all. It goes straight to the process group unless autograd or torch.compile has to see it, because
torch's functional collectives cost the host several times as much.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import torch.distributed as dist
from torch import Tensor

from ..compat import AllToAllOptions, functional_collectives, process_group_named
from .aborts import wait_on_host

_IN_BACKGROUND, _IN_STREAM = AllToAllOptions(), AllToAllOptions()
_IN_STREAM.asyncOp = False  # NCCL then uses the current stream, and needs no events to order it with another.


class Transfer:
    """A tensor that may still be on its way."""

    def __init__(self, tensor: Tensor, work: dist.Work | None = None, group: dist.ProcessGroup | None = None) -> None:
        self.tensor, self.work, self.group = tensor, work, group

    def wait(self) -> Tensor:
        """On a GPU this orders the streams; the host does not block."""
        if self.work is None:
            return self.tensor
        if self.group is not None and self.tensor.is_cpu:
            wait_on_host(self.work, self.group)
        else:
            self.work.wait()
        self.work = None  # It keeps the tensor that was sent alive.
        return self.tensor


class _FunctionalTransfer(Transfer):
    def wait(self) -> Tensor:
        return functional_collectives.wait_tensor(self.tensor)


@dataclass(frozen=True)
class Route:
    """The sizes of one all-to-all: the next `send[i]` rows go to rank i, and `receive[i]` rows come from it."""

    group_name: str | None  # None if the tensor stays on this rank
    send: list[int]
    receive: list[int]

    def start(self, tensor: Tensor) -> Transfer:
        """Send `tensor` in the background."""
        return self._launch(tensor, _IN_BACKGROUND)

    def run(self, tensor: Tensor) -> Tensor:
        """Send `tensor` and return what arrives, for a caller with nothing to do meanwhile."""
        return self._launch(tensor, _IN_STREAM).wait()

    def reversed(self) -> "Route":
        return replace(self, send=self.receive, receive=self.send)

    def _launch(self, tensor: Tensor, options: AllToAllOptions) -> Transfer:
        if self.group_name is None:
            return Transfer(tensor)
        tensor = tensor.contiguous()
        if torch.compiler.is_dynamo_compiling() or needs_gradient(tensor):
            arriving = functional_collectives.all_to_all_single(tensor, self.receive, self.send, self.group_name)
            return _FunctionalTransfer(arriving)
        arriving = tensor.new_empty(sum(self.receive), *tensor.shape[1:])
        group = process_group_named(self.group_name)  # type: ignore[arg-type]
        return Transfer(arriving, group.alltoall_base(arriving, tensor, self.receive, self.send, options), group)


STAY = Route(None, [], [])


@dataclass(frozen=True)
class Group:
    """Ranks that exchange tensors: all of a process group, or one of the equal parts that it is cut into.

    Parts need no communicator of their own. All parts make the same call, and send nothing to each other.
    """

    name: str  # of the process group
    span: int  # the size of the process group
    members: tuple[int, ...]  # ranks within the process group
    rank: int  # this process's index in `members`

    @staticmethod
    def of(process_group: dist.ProcessGroup) -> "Group":
        size = process_group.size()
        return Group(process_group.group_name, size, tuple(range(size)), process_group.rank())

    @property
    def size(self) -> int:
        return len(self.members)

    def neighbours(self, count: int) -> "Group":
        """The run of `count` consecutive members that this rank is in."""
        first = self.rank - self.rank % count
        return replace(self, members=self.members[first : first + count], rank=self.rank - first)

    def every(self, stride: int) -> "Group":
        """The members at multiples of `stride` from this rank."""
        return replace(self, members=self.members[self.rank % stride :: stride], rank=self.rank // stride)

    def route(self, send: Sequence[int], receive: Sequence[int]) -> Route:
        """The all-to-all that sends `send[i]` rows to member i, and receives `receive[i]` rows from it."""
        if self.size == 1:
            return STAY
        sent, received = [0] * self.span, [0] * self.span
        for index, member in enumerate(self.members):
            sent[member], received[member] = send[index], receive[index]
        return Route(self.name, sent, received)

    def shift(self, leaving_rows: int, arriving_rows: int) -> Route:
        """The all-to-all that sends to the next member of a ring, and receives from the previous one."""
        send, receive = [0] * self.size, [0] * self.size
        send[(self.rank + 1) % self.size] = leaving_rows
        receive[(self.rank - 1) % self.size] = arriving_rows
        return self.route(send, receive)


def all_gather(tensor: Tensor, lengths: Sequence[int], group: Group) -> Tensor:
    """The members' tensors joined along axis 0. Member i has `lengths[i]` rows."""
    if tensor.is_complex():  # Some rotary embeddings are, and gloo sends none.
        return torch.view_as_complex(all_gather(torch.view_as_real(tensor), lengths, group))
    return group.route([lengths[group.rank]] * group.size, lengths).run(torch.cat([tensor] * group.size))


def needs_gradient(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
