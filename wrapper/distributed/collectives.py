"""Collectives for uneven sizes that every rank already knows, so that none exchanges sizes or waits for the device.

All are one functional all-to-all, which is asynchronous, differentiable and traceable by torch.compile.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor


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
        return Group(self.name, self.span, self.members[first : first + count], self.rank - first)

    def every(self, stride: int) -> "Group":
        """The members at multiples of `stride` from this rank."""
        return Group(self.name, self.span, self.members[self.rank % stride :: stride], self.rank // stride)


@dataclass(frozen=True)
class Transfer:
    """A tensor that may still be on its way."""

    tensor: Tensor
    in_flight: bool = False

    def wait(self) -> Tensor:
        """On a GPU this orders the streams; the host does not block."""
        return torch.ops._c10d_functional.wait_tensor(self.tensor) if self.in_flight else self.tensor


def exchange(tensor: Tensor, send: Sequence[int], receive: Sequence[int], group: Group) -> Transfer:
    """Start sending the next `send[i]` rows of `tensor` to each member i, and receiving `receive[i]` rows from it."""
    if group.size == 1:
        return Transfer(tensor)
    sent, received = [0] * group.span, [0] * group.span
    for index, member in enumerate(group.members):
        sent[member], received[member] = send[index], receive[index]
    arriving = torch.ops._c10d_functional.all_to_all_single(tensor.contiguous(), received, sent, group.name)
    return Transfer(arriving, in_flight=True)


def all_gather(tensor: Tensor, lengths: Sequence[int], group: Group) -> Transfer:
    """Start joining the members' tensors along axis 0. Member i has `lengths[i]` rows."""
    return exchange(torch.cat([tensor] * group.size), [lengths[group.rank]] * group.size, lengths, group)


def shift(tensor: Tensor, arriving_rows: int, group: Group) -> Transfer:
    """Start passing `tensor` to the next member of a ring, and taking the previous member's."""
    send, receive = [0] * group.size, [0] * group.size
    send[(group.rank + 1) % group.size] = tensor.shape[0]
    receive[(group.rank - 1) % group.size] = arriving_rows
    return exchange(tensor, send, receive, group)
