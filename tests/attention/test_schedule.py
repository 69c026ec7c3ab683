"""Schedules are pure functions, so all ranks' can be checked against each other in one process."""

import random

import pytest

import wrapper
from wrapper.attention.schedule import choose_schedule, make_schedule
from wrapper.costs import ASSUMED, EXCHANGES, SCHEDULES, ForwardCost, Link, estimate_forward
from wrapper.distributed.collectives import Group
from wrapper.distributed.mesh import Grid
from wrapper.distributed.segments import Segment, Shares, Tokens


def grid_of(rank, ulysses, ring, **settings):
    ranks = Group("all", ulysses * ring, tuple(range(ulysses * ring)), rank)
    return Grid(ranks, ranks.neighbours(ulysses), ranks.every(ulysses), **settings)


@pytest.mark.parametrize("exchange", SCHEDULES)
@pytest.mark.parametrize("ranks", range(1, 13))
def test_each_head_of_each_ranks_queries_is_computed_once_and_all_ranks_work_alike(ranks, exchange):
    tokens = Tokens([Segment(ranks, Shares.equal(ranks))])  # Token i is rank i's.
    for heads in range(1, 41):
        work = [
            [
                (head, token)
                for round_ in make_schedule(grid_of(rank, ranks, 1), tokens, tokens, heads, exchange).rounds
                for head in range(heads)[round_.own_block]
                for batch in round_.batches
                for token in range(ranks)[batch.span]
            ]
            for rank in range(ranks)
        ]
        assert {len(units) for units in work} == {heads}
        assert {unit for units in work for unit in units} == {(h, r) for h in range(heads) for r in range(ranks)}


@pytest.mark.parametrize("exchange", SCHEDULES)
def test_what_one_rank_sends_another_expects(exchange):
    draw = random.Random(0)
    for _ in range(100):
        ulysses, ring, heads = draw.randint(1, 6), draw.randint(1, 3), draw.randint(1, 30)
        count = ulysses * ring
        weights = tuple(draw.randint(1, draw.choice([1, 5])) for _ in range(count))
        grids = [grid_of(rank, ulysses, ring, weights=weights, lane=count % 2 or None) for rank in range(count)]
        tokens = Tokens([Segment(length, grids[0].shares) for length in (draw.randint(1, 9), draw.randint(count, 299))])
        schedules = [make_schedule(grid, tokens, tokens, heads, exchange) for grid in grids]
        for routes in zip(*map(_routes, schedules), strict=True):
            sent = [route.send or [0] * count for route in routes]
            assert [list(column) for column in zip(*sent, strict=True)] == [
                route.receive or [0] * count for route in routes
            ]


def _routes(schedule):
    routes = [step.onward for step in schedule.ring_steps[:-1]]
    for round_ in schedule.rounds:
        routes += [round_.key_route, *(route for batch in round_.batches for route in (batch.there, batch.back))]
    return routes


NVLINK, PCIE = ASSUMED["H100, NVLink"].link, ASSUMED["4090, PCIe 4 x16"].link
GIGABIT = Link(latency=100e-6, bandwidth=62.5e6)


@pytest.mark.parametrize(
    ("link", "tokens", "insisted", "expected"),
    [
        (NVLINK, 4608, None, "packed"),  # FLUX at 1024 px
        (NVLINK, 75600, None, "overlapped"),  # a 720p video
        (PCIE, 4608, None, "overlapped"),
        (PCIE, 512, None, "packed"),
        (GIGABIT, 512, None, "overlapped"),
        (GIGABIT, 4608, "packed", "packed"),
        (NVLINK, 512, "overlapped", "overlapped"),
    ],
)
def test_the_link_and_the_size_decide_unless_the_user_has(link, tokens, insisted, expected):
    numbers = Tokens([Segment(tokens, Shares.equal(8))]).numbers
    grids = [grid_of(rank, 8, 1, link=link, exchange=insisted) for rank in range(8)]
    schedules = [choose_schedule(grid, numbers, numbers, 24, 256) for grid in grids]
    assert {schedule.exchange for schedule in schedules} == {expected}
    assert choose_schedule(grids[0], numbers, numbers, 24, 256) is schedules[0]


def test_a_projected_forward_takes_the_longer_of_the_cards_time_and_the_hosts():
    link, host = Link(latency=1e-5, bandwidth=1e11), dict.fromkeys(SCHEDULES, 0.02)
    # 100 ms of kernels, 1 ms on the wire, and 2 transfers in each of 50 attentions.
    assert ForwardCost(4e13, 1e13, 1e8, 50, host).seconds(link, 400e12) == pytest.approx(0.102)
    assert ForwardCost(4e11, 1e11, 1e8, 50, host).seconds(link, 400e12) == pytest.approx(0.021)
    # Overlapping hides five sixths of 40 ms on the wire.
    assert ForwardCost(8e13, 4e13, 4e9, 50, host).seconds(link, 400e12) == pytest.approx(0.201 + 0.04 / 6)


@pytest.mark.parametrize(
    ("machine", "tokens", "expected"),
    [
        ("4090, PCIe 4 x16", 4608, "lanes"),
        ("H100, NVLink", 4608, "packed"),
        ("4090, PCIe 4 x16", 768, "overlapped"),  # The host would be the limit.
        ("4090, PCIe 4 x16", 75600, "overlapped"),  # Attention covers the transfers.
    ],
)
def test_lanes_are_only_for_where_the_link_is_the_limit(machine, tokens, expected):
    cost, hardware = wrapper.Workload(24, tokens, blocks=57).forward_cost(2, 1), ASSUMED[machine]
    assert cost.exchange(hardware.link, hardware.speeds[0]) == expected in EXCHANGES


def test_the_estimate_from_a_configuration_is_near_fluxs_counted_flops():
    assert estimate_forward(57, 3072, 4608, ranks=1, sent=0).flops == pytest.approx(74.4e12, rel=0.02)
