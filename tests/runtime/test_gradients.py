"""Training through a wrapped transformer."""

import itertools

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


@pytest.mark.parametrize(
    ("layout", "name"), [*itertools.product(["U2", "R3", "U2xR2"], CALLS), ("C2", "flux"), ("C2xU2", "qwen")]
)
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


@pytest.mark.parametrize("layout", ["U2"])
def test_dropout_is_independent_on_each_rank_and_the_same_when_it_is_recomputed(ranks, layout):
    (first, error, state), (second, _, other_state) = ranks.run(layout, _with_dropout)
    assert 0.4 < (first[0] == second[0]).float().mean() < 0.6 and not first[0].equal(first[1])
    assert error < TOLERANCE and state.equal(other_state)


def _with_dropout():
    model, masks, gradients = (pipe := build("flux")).transformer, [], []
    args, kwargs = forward_arguments("flux", pipe, grid=(4, 4))
    model.add_adapter(LoraConfig(r=2, target_modules=["to_q"], lora_dropout=0.5))
    randomise_zeros(wrapper.parallelize(pipe).transformer.train())
    dropout = model.transformer_blocks[0].attn.to_q.lora_dropout["default"]
    dropout.register_forward_hook(wrapper.tokenwise(lambda _, __, output: masks.append((output == 0).cpu())))
    for _ in range(2):
        torch.manual_seed(0)
        loss = sum(model(*args, **kwargs)[0].square().sum() for _ in range(2))
        trained = [weight for weight in model.parameters() if weight.requires_grad]
        gradients.append(torch.cat([item.flatten() for item in torch.autograd.grad(loss, trained)]))
        model.enable_gradient_checkpointing()
    return masks[:2], distance(*gradients), torch.get_rng_state()
