"""Tiny pipelines under a limit that gives a chosen placement."""

from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import wrapper
from harness import ranks
from harness.tensors import randomise_zeros
from tests.memory.test_mapped import backing_of
from tests.tiny import CASES
from wrapper.distributed.mesh import current_mesh
from wrapper.memory import activations
from wrapper.memory.activations import Demand
from wrapper.memory.choice import choose, least_peak
from wrapper.memory.placement import placing_of
from wrapper.memory.tensors import plain_parts
from wrapper.runtime.adapter import models_of

KINDS = ("resident", "in turn", "rows", "shards", "streamed")


@contextmanager
def only_weights_count():
    """A tiny model's activations outweigh it, and would decide every placement."""
    with (
        patch.object(activations, "of_vae", return_value=(0, 0)),
        patch.object(activations, "of_blocks", return_value=0),
    ):
        yield


def build(name):
    """With more blocks, since two that are in flight would be all of a tiny model."""
    pipe = CASES[name].build()
    for part in ("transformer", "transformer_2"):
        if (model := getattr(pipe, part, None)) is not None and "num_layers" in model.config:
            with torch.random.fork_rng([]):
                torch.manual_seed(len(part))
                setattr(
                    pipe,
                    part,
                    deeper := type(model).from_config(model.config, num_layers=12 if name == "flux" else 5).eval(),
                )
                randomise_zeros(deeper)
    return pipe if ranks.world is None else pipe.to(ranks.world.device)


def load(name, folder, kind, **options):
    """For within `only_weights_count`."""
    options = {"dtype": torch.float32, "pipeline_class": type(CASES[name].build()), **options}
    pipe = wrapper.load_pipeline(folder, memory_limit="1GB", **options)
    pipe.set_progress_bar_config(disable=True)
    return lowered(pipe, kind)


def lowered(pipe, kind):
    placing = placing_of(pipe)
    placing.host_bandwidth = 1 if kind == "shards" else 1e15
    placing.limit, placing.last = 1e9, None
    placing.place(pipe, Demand(), current_mesh())
    _, sizes, machine = placing.last
    least, most = least_peak(sizes, machine) + 1, placing.placement.peak + 1
    limits = [least + (most - least) * step / 200 for step in range(201)]
    fitting = [limit for limit in limits if choose(sizes, machine._replace(limit=limit)).kind == kind]
    placing.limit, placing.last = fitting[len(fitting) // 2], None
    return pipe


def kind_of(pipe):
    return placing_of(pipe).placement.kind


class ComputingOnlyOnTheCard(TorchDispatchMode):
    """A CPU rank could compute with a weight that is still on the host, and a card could not."""

    _COMPUTING = ("mm", "linear", "conv", "embedding", "norm", "add", "mul")

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if any(word in function.__name__ for word in self._COMPUTING):
            tensors = [
                leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.nn.Parameter) or hasattr(leaf, "_base")
            ]
            weights = [leaf for leaf in tensors if type(leaf) in (torch.Tensor, torch.nn.Parameter) and leaf.is_cpu]
            assert self.on_host.isdisjoint(weight.untyped_storage().data_ptr() for weight in weights), function
        return function(*args, **kwargs or {})

    def __init__(self, pipe):
        super().__init__()
        weights = [weight for model in models_of(pipe).values() for weight in model.parameters()]
        homes = [vars(weight).get("_on_host", [weight])[0] for weight in weights]
        assert all(inode for inode, _ in backing_of(homes))
        self.on_host = {part.untyped_storage().data_ptr() for home in homes for part in plain_parts(home)}
