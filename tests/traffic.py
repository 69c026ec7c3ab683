"""Watching what a rank really sends."""

from torch.utils._python_dispatch import TorchDispatchMode


class Traffic(TorchDispatchMode):
    """Records the bytes that each collective sends to other ranks, and the names of all operators in order."""

    def __init__(self, rank_in_group):
        super().__init__()
        self.rank_in_group = rank_in_group  # from a process group's name
        self.sent, self.operators = [], []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.operators.append(operator.overloadpacket.__name__)
        if self.operators[-1] == "all_to_all_single":
            tensor, _, rows, group = args
            self.sent.append((sum(rows) - rows[self.rank_in_group(group)]) * tensor.shape[1:].numel() * tensor.itemsize)
        return operator(*args, **kwargs or {})
