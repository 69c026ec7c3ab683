import pytest

import wrapper
from harness.ranks import degrees
from tests.attention.test_traffic import _last_block
from tests.parity import error_of
from wrapper.degrees import Degrees
from wrapper.distributed.mesh import current_mesh


@pytest.mark.parametrize(
    ("workload", "ranks", "expected"),
    [
        (wrapper.Workload(heads=24, tokens=4608), 8, "Ulysses 8"),
        (wrapper.Workload(heads=24, tokens=4608), 1, "one rank"),
        (wrapper.Workload(heads=24, tokens=4608, guided=True), 2, "CFG 2"),
        (wrapper.Workload(heads=24, tokens=4608, guided=True), 3, "Ulysses 3"),
        (wrapper.Workload(heads=12, tokens=32760, guided=True, prompts=100), 8, "Ulysses 4 x CFG 2"),
        (wrapper.Workload(heads=24, tokens=1024, prompts=100), 8, "Ulysses 4 x data 2"),
    ],
)
def test_the_choice(workload, ranks, expected):
    layouts = workload.layouts(ranks)
    assert str(layouts[0]) == expected and {layout.ranks for layout in layouts} == {ranks}


@pytest.mark.parametrize("layout", ["U2", "R2", "U3", "U2xR2"])
@pytest.mark.parametrize("exchange", ["packed", "overlapped"])
def test_the_predicted_traffic_is_what_a_block_sends(ranks, layout, exchange):
    ranks.exchange = exchange
    predicted = wrapper.Workload(heads=4, tokens=48).traffic(Degrees(**degrees(layout))) * 8 * 4
    assert {sum(sent) for sent, _ in ranks.run(layout, _last_block, "wan")} == {predicted}


def test_initialize_makes_the_same_choice_unless_it_is_given_a_degree(ranks):
    assert set(ranks.run_uninitialised(2, _chosen, {})) == {Degrees(cfg_degree=2)}
    assert set(ranks.run_uninitialised(2, _chosen, {"ring_degree": 2})) == {Degrees(ring_degree=2)}
    assert "heads must be" in error_of(wrapper.Workload, heads=0, tokens=1)


def _chosen(given):
    wrapper.initialize(workload=wrapper.Workload(heads=4, tokens=4096, guided=True), **given)
    return current_mesh().degrees
