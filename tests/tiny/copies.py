"""Pickling a pipeline so that loading it is several times quicker than building it again."""

import io
import pickle

import torch
from torch.nn import Parameter


def pickled(pipe):
    """Weights go as arrays, because torch's own way opens an archive for each. Tied weights stay tied."""
    pickler = pickle.Pickler(file := io.BytesIO())
    pickler.dispatch_table = {Parameter: _reduce}
    pickler.dump(pipe)
    return file.getvalue()


def _reduce(weight):
    return _parameter, (weight.detach().float().numpy(), weight.dtype, weight.requires_grad)


def _parameter(array, dtype, requires_grad):
    # A copy has torch's alignment, on which the last bit of a product depends.
    return Parameter(torch.from_numpy(array).to(dtype, copy=True), requires_grad)
