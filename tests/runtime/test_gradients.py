"""Training through a wrapped transformer."""

import pytest
import torch
from peft import LoraConfig
from torch.utils._pytree import tree_leaves, tree_map_only

import wrapper
from harness.ranks import once
from harness.tensors import distance, noise, randomise_zeros
from tests.parity import TOLERANCE, build, forward_arguments, on_device
from tests.tiny.qwen import embeddings
from wrapper.distributed import all_reduce

CALLS = {
    "flux": {},
    "chroma": {},
    "qwen": embeddings([1, 2], [2, 2]),  # masked, and too short for three ranks
    "qwen-edit-plus": embeddings([7], [5]),
    "wan": {},
    "zimage": {},
}


@pytest.mark.parametrize("layout", ["U2", "R3", "U2xR2"])
@pytest.mark.parametrize("name", CALLS)
def test_averaged_gradients_equal_those_of_one_rank(ranks, layout, name):
    for distances in ranks.run(layout, _gradients, name):
        assert len(distances) == 6 and all(item < TOLERANCE for item in distances)


def _gradients(name):
    expected, actual = once(_with_and_without_checkpointing)(name), _with_and_without_checkpointing(name, wrap=True)
    return [distance(all_reduce(ours, average=True), theirs) for ours, theirs in zip(actual, expected, strict=True)]


def _with_and_without_checkpointing(name, wrap=False):
    """The gradients of the inputs, of LoRA and of the other weights, twice."""
    pipe = build(name)
    model = pipe.transformer
    torch.manual_seed(0)
    model.add_adapter(LoraConfig(r=2, target_modules=["to_q", "to_k", "to_v"]))
    randomise_zeros(model.requires_grad_())
    forwards = [forward_arguments(name, pipe, **CALLS[name], grid=grid) for grid in ((5, 3), (2, 2))]
    forwards = tree_map_only(torch.Tensor, torch.clone, forwards)
    inputs = [leaf.requires_grad_() for leaf in tree_leaves(forwards) if _carries_tokens(leaf)]
    lora = [weight for key, weight in model.named_parameters() if "lora" in key]
    weights = [weight for key, weight in model.named_parameters() if "lora" not in key]

    def gradients():
        # Two sizes before one backward: each checkpointed block must find its own layout.
        outputs = tree_leaves([model(*args, **kwargs)[0] for args, kwargs in forwards])
        loss = sum((output * on_device(noise(*output.shape))).sum() for output in outputs)
        flat = iter(torch.autograd.grad(loss, inputs + lora + weights, allow_unused=True, materialize_grads=True))
        return [torch.cat([next(flat).flatten() for _ in group]) for group in (inputs, lora, weights)]

    if wrap:
        wrapper.parallelize(pipe)
    plain = gradients()
    model.enable_gradient_checkpointing()
    return plain + gradients()


def _carries_tokens(leaf):
    return isinstance(leaf, torch.Tensor) and leaf.is_floating_point() and (leaf.ndim > 2 or leaf.shape[-1] == 16)
