"""Watching what a rank really sends."""

import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

TRANSFER = "alltoall_base_"  # the plain collective, which is all that inference uses


class Traffic(TorchDispatchMode):
    """Records the bytes that each transfer sends to other ranks, and all operators in order."""

    def __init__(self):
        super().__init__()
        self.sent, self.operators = [], []
        self.computing = []  # the operators that are not views

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name = operator.overloadpacket.__name__
        self.operators.append(name)
        if not operator.is_view:
            self.computing.append(name)
        if name == TRANSFER:
            _, tensor, group, _, rows = args[:5]
            leaving = sum(rows) - rows[dist.ProcessGroup.unbox(group).rank()]
            self.sent.append(leaving * tensor.shape[1:].numel() * tensor.itemsize)
        return operator(*args, **kwargs or {})
