"""Parallel attention against plain attention, on seeded random shapes."""

import random

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from harness import ranks as rank_process
from harness.tensors import distance
from tests.parity import TOLERANCE, error_of
from wrapper.attention.parallel import parallel_attention
from wrapper.costs import SCHEDULES
from wrapper.distributed import all_reduce
from wrapper.distributed.mesh import current_mesh
from wrapper.distributed.segments import Segment, Shares, Tokens


def plain(query, key, value, mask=None, scale=None):
    tensors = (tensor.double().transpose(1, 2) for tensor in (query, key, value))
    mask = mask.double() if mask is not None and mask.is_floating_point() else mask
    return scaled_dot_product_attention(*tensors, mask, scale=scale).transpose(1, 2)


def parallel(query, key, value, queries, keys, mask=None, scale=None, fp8=""):
    """This rank's output, from whole tensors."""
    grid = current_mesh().replica_grid
    query, key, value = (
        tokens.take_held(tensor, 1, grid.ranks.rank)
        for tokens, tensor in ((queries, query), (keys, key), (keys, value))
    )
    return parallel_attention(query, key, value, mask, scale, "", queries.numbers, keys.numbers, grid, fp8)


def randn(*shape):
    return torch.randn(*shape).to(rank_process.world.device)


@pytest.mark.parametrize("layout", ["U2", "U3", "U4", "R2", "R3", "U2xR2", "C2xU2", "C2xR2"])
@pytest.mark.parametrize("exchange", SCHEDULES)
def test_random_shapes_masks_and_gradients(ranks, layout, exchange):
    ranks.exchange = exchange
    for distances in ranks.run(layout, _random_cases, 40):
        assert len(distances) > 40 and all(item < TOLERANCE for item in distances)


def _random_cases(count):
    group = current_mesh().replica_grid.ranks
    distances = []
    for seed in range(count):
        draw = random.Random(seed)
        torch.manual_seed(seed)
        rows = draw.randint(1, 3)
        image = Segment(rows * draw.randint(group.size, 11), Shares.equal(group.size), rows)
        others = [
            Segment(draw.randint(0, 9), Shares.equal(group.size), whole=draw.random() < 0.3)
            for _ in range(draw.randint(0, 2))
        ]
        keys = Tokens([*others, image])
        queries = draw.choice([keys, Tokens([image]), Tokens([Segment(draw.randint(1, 9), Shares.equal(group.size))])])
        batch, heads, scale = draw.randint(1, 3), draw.randint(1, 13), draw.choice([None, 0.2])
        trains = seed % 4 == 0
        tensors = [randn(batch, tokens.length, heads, 8).requires_grad_(trains) for tokens in (queries, keys, keys)]

        mask = given_mask = None
        if (kind := draw.choice(["none", "local", "whole", "dense"])) != "none":
            shape = (draw.choice([1, batch]), draw.choice([1, heads]), queries.length if kind == "dense" else 1)
            mask = randn(*shape, keys.length)
            if draw.random() < 0.6:  # Most keys are hidden, so that whole blocks are.
                mask = (mask > 0.8).index_fill(3, torch.tensor(draw.randrange(keys.length), device=mask.device), True)
            given_mask = keys.take_held(mask, 3, group.rank) if kind == "local" else mask

        expected = plain(*tensors, mask, scale)
        actual = parallel(*tensors, queries, keys, given_mask, scale)
        distances.append(distance(actual.detach(), queries.take_held(expected, 1, group.rank).detach()))
        if trains:
            weights = randn(*expected.shape)
            loss = (queries.keep_owned(actual, 1, group.rank) * queries.take_owned(weights, 1, group.rank)).sum()
            gradients = [_sum_over_replica(gradient) for gradient in torch.autograd.grad(loss, tensors)]
            distances.append(distance(gradients, torch.autograd.grad((expected * weights).sum(), tensors)))
    return distances


def _sum_over_replica(tensor):
    from xfuser.core.distributed.parallel_state import get_model_replica_group

    return all_reduce(tensor, get_model_replica_group().device_group)


@pytest.mark.parametrize("layout", ["R3"])
def test_ring_merges_blocks_of_very_different_weight(ranks, layout):
    ranks.exchange = "overlapped"
    for fp32, bf16, stock_bf16 in ranks.run(layout, _one_loud_block):
        assert fp32 < TOLERANCE and bf16 <= 1.5 * stock_bf16


def _one_loud_block():
    torch.manual_seed(0)
    tokens, rank = Tokens([Segment(12, Shares.equal(3))]), rank_process.world.rank
    tensors = [randn(2, 12, 4, 8) for _ in range(3)]
    tensors[1][:, 4:8] *= 10
    expected = tokens.take_held(plain(*tensors), 1, rank)
    halves = [tensor.bfloat16() for tensor in tensors]
    stock = scaled_dot_product_attention(*(tensor.transpose(1, 2) for tensor in halves)).transpose(1, 2)
    outputs = parallel(*tensors, tokens, tokens), parallel(*halves, tokens, tokens), tokens.take_held(stock, 1, rank)
    return [distance(output, expected) for output in outputs]


@pytest.mark.parametrize("layout", ["R3", "U2xR2"])
@pytest.mark.parametrize("exchange", SCHEDULES)
def test_a_query_that_sees_no_key_gets_zeros_as_in_torch(ranks, layout, exchange):
    ranks.exchange = exchange
    assert ranks.run(layout, _blind_sample)[0] == (True, True)


def _blind_sample():
    tokens = Tokens([Segment(12, Shares.equal(current_mesh().replica_grid.ranks.size))])
    mask = torch.tensor([False, True], device=rank_process.world.device)[:, None, None, None].expand(2, 1, 1, 12)
    output = parallel(*(randn(2, 12, 4, 8) for _ in range(3)), tokens, tokens, mask)
    return bool((output[0] == 0).all()), bool(output.isfinite().all())


@pytest.mark.parametrize("layout", ["U2"])
def test_a_mask_over_one_ranks_own_square_is_refused(ranks, layout):
    assert all("Pass the whole mask" in message for message in ranks.run(layout, _square_mask))


def _square_mask():
    tokens = Tokens([Segment(12, Shares.equal(2))])
    return error_of(parallel, *(randn(1, 12, 4, 8) for _ in range(3)), tokens, tokens, randn(1, 1, 6, 6))


@pytest.mark.parametrize("layout", ["U3", "R2", "U2xR2"])
def test_fp8_is_close_whatever_a_tokens_size_and_keeps_zeros_finite(ranks, layout):
    for values_only, with_keys in ranks.run(layout, _fp8):
        assert TOLERANCE < values_only < with_keys < 2**-4 * 2  # fp8 rounds each of four tensors by up to 2**-4.


def _fp8():
    torch.manual_seed(0)
    group = current_mesh().replica_grid.ranks
    tokens = Tokens([Segment(61, Shares.equal(group.size))])
    query, key, value = (randn(2, 61, 5, 16) for _ in range(3))
    query[:, 3], value[:, 4], value[0], value[1] = 0, 0, value[0] * 1e6, value[1] * 1e-6
    expected = tokens.take_held(plain(query, key, value), 1, group.rank)
    outputs = [parallel(query, key, value, tokens, tokens, fp8=kinds) for kinds in ("qvo", "qkvo")]
    return [max(distance(output[sample], expected[sample]) for sample in range(2)) for output in outputs]
