"""Fresh copies of a pipeline, several times quicker than building it again or `copy.deepcopy`."""

import io
import pickle
from types import FunctionType

import torch
from torch.nn import Parameter


class Template:
    def __init__(self, original):
        self.kept = {}
        pickler = pickle.Pickler(file := io.BytesIO())
        pickler.persistent_id = self._keep
        pickler.dump(original)
        self.pickled = file.getvalue()

    def _keep(self, item):
        """Tensors are slow to unpickle, and local classes and functions cannot be pickled."""
        if not isinstance(item, torch.Tensor | type | FunctionType):
            return None
        self.kept[id(item)] = item
        return id(item)

    def copy(self):
        """It shares no tensor with any other copy. Tied weights stay tied."""
        unpickler = pickle.Unpickler(io.BytesIO(self.pickled))
        unpickler.persistent_load = {key: _own(item) for key, item in self.kept.items()}.__getitem__
        return unpickler.load()


def _own(item):
    if isinstance(item, Parameter):
        return Parameter(item.detach().clone(), item.requires_grad)
    return item.clone() if isinstance(item, torch.Tensor) else item
