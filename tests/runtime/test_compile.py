"""torch.compile on blocks and on the whole transformer, with no graph break."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import wrapper
from harness.ranks import untraced
from harness.tensors import distance
from tests.parity import TOLERANCE, build, on_device
from tests.tiny import CASES
from tests.tiny.qwen import embeddings


def _blocks(pipe, backend):
    pipe.transformer.compile_repeated_blocks(fullgraph=True, backend=backend)


def _whole(pipe, backend):
    pipe.transformer.compile(fullgraph=True, backend=backend)


def _replaced(pipe, backend):
    pipe.transformer = torch.compile(pipe.transformer, fullgraph=True, backend=backend)


@untraced()  # Coverage sees no compiled line, and doubles the time that compiling takes.
def _compiled(name, compile_it, before, calls=({},), backend="aot_eager"):
    """The distances from stock, the graphs compiled after each call, and whether they held our attention."""
    torch._dynamo.reset()
    pipe, counter = build(name), CompileCounterWithBackend(backend)

    def run(changes):
        return pipe(**on_device(CASES[name].call_arguments(pipe, **changes)))[0]

    expected = [run(changes) for changes in calls]
    steps = [lambda pipe: compile_it(pipe, counter), wrapper.parallelize]
    for step in steps if before else reversed(steps):
        step(pipe)
    distances, graphs = [], []
    for changes, stock in zip(calls, expected, strict=True):
        distances.append(distance(run(changes), stock))
        graphs.append(counter.frame_count)
    return distances, graphs, all("dit_wrapper.attention" in graph.code for graph in counter.graphs)


def check(results):
    for distances, graphs, is_parallel in results:
        assert all(item < TOLERANCE for item in distances) and graphs[0] > 0 and is_parallel
    return [graphs for _, graphs, _ in results]


@pytest.mark.parametrize("layout", ["U2xR2"])
@pytest.mark.parametrize("name", ["flux", "zimage"])
def test_blocks(ranks, layout, name):
    check(ranks.run(layout, _compiled, name, _blocks, before=name == "flux"))


VARIANTS = {"chroma": "R2", "flux2-klein-kv": "U2", "qwen21": "R2", "wan-animate": "U2", "ltx": "U2"}  # usual layouts


@pytest.mark.parametrize(
    ("layout", "name"),
    [
        pytest.param(layout, name, marks=() if layout == usual else pytest.mark.exhaustive)
        for name, usual in VARIANTS.items()
        for layout in ("U2", "R2", "C2xU2")
    ],
)
def test_blocks_of_the_variants(ranks, layout, name):
    check(ranks.run(layout, _compiled, name, _blocks, before=False))


@pytest.mark.parametrize(
    ("layout", "name", "compile_it", "before"),
    [
        ("U2", "flux", _whole, True),
        ("R2", "wan", _whole, False),
        ("U2", "qwen", _replaced, False),
        ("R2", "flux", _replaced, True),
    ],
)
def test_the_whole_transformer(ranks, layout, name, compile_it, before):
    check(ranks.run(layout, _compiled, name, compile_it, before))


@pytest.mark.parametrize("layout", ["U2"])
def test_inductor(ranks, layout):
    assert check(ranks.run(layout, _compiled, "wan", _blocks, False, backend="inductor")) == [[1], [1]]


@pytest.mark.parametrize("layout", ["U2"])
@pytest.mark.parametrize("compile_it", [_blocks, _whole])
def test_a_repeated_size_and_new_prompt_lengths_stop_recompiling(ranks, layout, compile_it):
    calls = [embeddings([length], [length]) for length in (6, 6, 7, 8, 9, 12, 15, 20, 21, 30, 33)]
    for graphs in check(ranks.run(layout, _compiled, "qwen", compile_it, False, calls, backend="eager")):
        # The whole length and this rank's share may each turn variable on a call of its own.
        assert graphs[:2] == [1, 1] and graphs[3] == graphs[-1] <= 3
