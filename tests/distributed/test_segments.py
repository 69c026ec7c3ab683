"""Seeded properties of the shard arithmetic."""

import random

import pytest
import torch

from wrapper.costs import LANES
from wrapper.distributed.segments import Segment, Shares, Tokens, share


@pytest.mark.parametrize("parts", range(1, 10))
def test_shares_tile_the_length_and_differ_by_at_most_one(parts):
    for length in range(40):
        shares = [share(length, parts, index) for index in range(parts)]
        assert [item for start, size in shares for item in range(start, start + size)] == list(range(length))
        assert max(size for _, size in shares) - min(size for _, size in shares) <= 1


@pytest.mark.parametrize("seed", range(5))
def test_every_token_is_owned_once_and_no_rank_holds_nothing(seed):
    draw = random.Random(seed)
    for _ in range(40):
        ranks = draw.randint(1, 9)
        rows = [draw.randint(1, 3) for _ in range(draw.randint(1, 3))]
        shares = Shares([draw.randint(1, 1 + seed) for _ in range(ranks)])
        tokens = Tokens([Segment(count * draw.randint(1, 40), shares, count, draw.random() < 0.2) for count in rows])
        whole = torch.arange(tokens.length).expand(2, -1)
        owned = [tokens.take_owned(whole, 1, rank) for rank in range(ranks)]
        assert sorted(torch.cat(owned, 1)[0].tolist()) == list(range(tokens.length))
        for rank in range(ranks):
            held = tokens.take_held(whole, -1, rank)
            assert (held.shape[1], owned[rank].shape[1]) == (tokens.held(rank), tokens.owned(rank))
            assert torch.equal(tokens.keep_owned(held, 1, rank), owned[rank])
            assert all(segment.held(rank) > 0 for segment in tokens.segments)
            assert tokens.whole or 0 < tokens.owned(rank) <= tokens.held(rank) < tokens.length
        for segment in tokens.segments:
            order = torch.arange(segment.length)
            shards = torch.cat([segment.take_owned(order, 0, rank) for rank in range(ranks)])
            assert torch.equal(segment.reorder(shards), order)


def test_lanes_tile_their_ranks_share_and_none_is_empty():
    draw = random.Random(0)
    for _ in range(300):
        weights, length = [draw.randint(1, 12) for _ in range(draw.randint(1, 5))], draw.randint(0, 200)
        lanes = [Shares(weights, LANES, lane) for lane in range(len(LANES))]
        for rank, weight in enumerate(weights):
            start, size = Shares(weights).run(length, rank)
            runs = [lane.run(length, rank) for lane in lanes]
            assert [item for first, count in runs for item in range(first, first + count)] == [
                *range(start, start + size)
            ]
            assert abs(size - length * weight / sum(weights)) < 1
            assert length < lanes[0].fewest or all(count for _, count in runs)
