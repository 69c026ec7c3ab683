import random
from dataclasses import replace

import pytest

import wrapper
from harness.ranks import degrees
from tests.attention.test_traffic import _last_block
from tests.parity import error_of
from wrapper.costs import ASSUMED, shares_by
from wrapper.degrees import Degrees, soonest, why_idle
from wrapper.distributed.mesh import current_mesh

NVLINK, X16, X8 = ASSUMED.values()
X4 = X8._replace(link=X8.link._replace(bandwidth=2e9))
FLUX, WAN = wrapper.Workload(heads=24, tokens=4608, blocks=57), wrapper.Workload(heads=40, tokens=32760, guided=True)
GUIDED = replace(FLUX, guided=True)


def unequal(hardware, *speeds):
    return hardware.times(len(speeds))._replace(speeds=tuple(hardware.speeds[0] * speed for speed in speeds))


@pytest.mark.parametrize(
    ("workload", "hardware", "expected"),
    [
        (FLUX, NVLINK.times(4), "Ulysses 4"),
        (FLUX, X16.times(1), "one rank"),
        (FLUX, X16.times(2), "Ulysses 2"),
        (FLUX, X4.times(2), "data 2"),  # Dividing would lose.
        (GUIDED, X4.times(2), "CFG 2"),
        (GUIDED, X4.times(4), "CFG 2 x data 2"),
        (GUIDED, X16.times(3), "Ulysses 3"),
        (WAN, NVLINK.times(8), "Ulysses 4 x CFG 2"),
        (replace(FLUX, prompts=100), X16.times(4), "data 4"),
        (replace(FLUX, prompts=2), X16.times(4), "Ulysses 2 x data 2"),
        (replace(FLUX, prompts=3), NVLINK.times(2), "Ulysses 2"),
        (replace(FLUX, tokens=256), NVLINK.times(2), "data 2"),  # The host is the limit.
        (WAN, unequal(X16, 1, 0.3), "Ulysses 2"),  # The slow card would hold up its branch.
    ],
)
def test_the_choice(workload, hardware, expected):
    assert str(chosen := workload.best_layout(hardware)) == expected
    assert bool(why_idle(workload, chosen, hardware)) == (workload.prompts == 1 and "data" in expected)


def test_one_result_is_never_later_than_on_the_fastest_card():
    draw = random.Random(0)
    for _ in range(200):
        hardware = unequal(
            draw.choice([NVLINK, X16, X4]), *(draw.choice([1, 0.5, 0.2]) for _ in range(draw.randint(2, 8)))
        )
        workload = wrapper.Workload(draw.randint(1, 40), 2 ** draw.randint(6, 16), draw.random() < 0.5)
        alone = workload.seconds(Degrees(), hardware._replace(speeds=(max(hardware.speeds),)))
        assert workload.seconds(workload.best_layout(hardware), hardware) <= alone


def test_a_little_more_speed_is_not_worth_the_transfers_of_unequal_shares():
    speeds = unequal(X16, 1, 1, 1, 0.8).speeds
    assert [FLUX.best_shares(4, 1, speeds, hardware.link) for hardware in (X16, NVLINK)] == [(1,) * 4, (6, 6, 6, 5)]


def test_weights_that_only_a_divided_model_keeps_on_the_card_count():
    many = replace(FLUX, prompts=100)
    seconds = {
        each: many.seconds(each, X16.times(2), lambda degrees, _: 1.0 if degrees.replica_ranks == 1 else 0)
        for each in many.layouts(2)
    }
    assert (str(many.best_layout(X16.times(2))), str(soonest(seconds))) == ("data 2", "Ulysses 2")


@pytest.mark.parametrize(
    ("speeds", "shares"),
    [([100, 91], (1, 1)), ([51, 100], (1, 2)), ([100, 93, 49, 46], (2, 2, 1, 1)), ([100, 1], (12, 1))],
)
def test_shares_follow_the_speeds_unless_those_are_within_a_tenth(speeds, shares):
    assert shares_by(speeds) == shares


@pytest.mark.parametrize("layout", ["U2", "R2", "U3", "U2xR2"])
@pytest.mark.parametrize("exchange", ["packed", "overlapped"])
def test_the_predicted_traffic_is_what_a_block_sends(ranks, layout, exchange):
    ranks.exchange = exchange
    predicted = wrapper.Workload(heads=4, tokens=48, width=32, blocks=1, itemsize=4).traffic(Degrees(**degrees(layout)))
    assert {sum(sent) for sent, _ in ranks.run(layout, _last_block, "wan")} == {predicted}


def test_initialize_makes_the_same_choice_unless_it_is_given_a_degree(ranks):
    assert ranks.run_uninitialised(2, _chosen, GUIDED) == [("CFG 2", True), ("CFG 2", False)]
    assert ranks.run_uninitialised(2, _chosen, GUIDED, ring_degree=2) == [("Ring 2", True), ("Ring 2", False)]
    assert ranks.run_uninitialised(2, _chosen, wrapper.Workload(1, 4)) == [("data 2", True), ("data 2", False)]
    assert ranks.run_uninitialised(2, _chosen, replace(FLUX, prompts=2)) == [("data 2", True)] * 2
    assert "heads must be" in error_of(wrapper.Workload, heads=0, tokens=1)


def _chosen(workload, **given):
    world = wrapper.initialize(workload=workload, **given)
    return str(current_mesh().degrees), world.should_save
