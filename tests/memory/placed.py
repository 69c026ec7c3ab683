"""Tiny pipelines under a limit that gives a chosen placement."""

from contextlib import contextmanager
from unittest.mock import patch

import torch

import wrapper
from harness import ranks
from harness.tensors import randomise_zeros
from tests.tiny import CASES
from wrapper.distributed.mesh import current_mesh
from wrapper.memory import activations
from wrapper.memory.choice import limit_giving
from wrapper.memory.placement import placing_of
from wrapper.plans.geometry import Demand

KINDS = ("resident", "in turn", "modulation ahead", "shards", "streamed")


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
    if kind == "shards":  # A hook keeps the modulation from being computed ahead, which would need less than shards.
        pipe.transformer.transformer_blocks[0].norm1.register_forward_hook(wrapper.tokenwise(lambda *_: None))
    placing.host_bandwidth = 1 if kind == "shards" else 1e15
    placing.limit = 1e9
    placing.place(pipe, Demand(), current_mesh())
    placing.limit = limit_giving(kind, placing.plan.sizes, placing.plan.machine)
    return pipe


def kind_of(pipe):
    return placing_of(pipe).placement.kind
