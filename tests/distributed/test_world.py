"""The ways to start: wrapper.initialize, and xfuser's own two."""

import os

import pytest
import torch
import torch.distributed as dist

import wrapper
from harness import ranks as rank_process
from tests.parity import assert_exact, build, call, error_of, outcome
from tests.tiny import CASES
from wrapper.distributed.mesh import current_mesh


@pytest.mark.parametrize("layout", ["D2xU2"])
def test_the_world_of_each_rank(ranks, layout):
    assert ranks.run(layout, _world) == [(0, True, 0, 2), (1, False, 0, 2), (2, True, 1, 2), (3, False, 1, 2)]


def _world():
    world = rank_process.world
    assert wrapper.initialize(data_parallel_degree=2, timeout=300) == world
    assert "wrapper.shutdown()" in error_of(wrapper.initialize, ring_degree=4)
    return world.rank, world.should_save, world.replica, world.replicas


def test_with_no_degrees_all_ranks_divide_the_sequence(ranks):
    assert [degrees.ulysses_degree for degrees in ranks.run_uninitialised(3, _default_degrees)] == [3, 3, 3]


def _default_degrees():
    wrapper.initialize()
    return current_mesh().degrees


def test_without_torchrun_nothing_is_patched(ranks):
    assert ranks.run_uninitialised(1, _alone) == [(0, True, 1, True)]


def _alone():
    del os.environ["WORLD_SIZE"]
    world = wrapper.initialize()
    pipe = wrapper.enable_fp8_transfers(wrapper.parallelize(CASES["flux"].build()))
    is_stock = type(pipe) is CASES["flux"].pipeline_class and "forward" not in vars(pipe.transformer)
    return world.rank, world.should_save, world.replicas, is_stock


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"ulysses_degree": 3}, "multiply to 3 (ulysses_degree=3 x ring_degree=1"),
        ({"ring_degree": 2}, "the world size is 4"),
        ({"data_parallel_degree": 3}, "the world size is 4"),
        ({"cfg_degree": 4}, "only two branches"),
        ({"ulysses_degree": -2, "ring_degree": -2}, "ulysses_degree must be a whole number"),
        ({"cfg_degree": "2"}, "cfg_degree must be a whole number"),
        ({"exchange": "fast"}, 'exchange must be "packed", "overlapped" or None'),
        ({"timeout": 0}, "timeout must be a positive number"),
    ],
)
def test_bad_degrees_are_refused_before_anything_starts(monkeypatch, arguments, expected):
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert expected in error_of(wrapper.initialize, **arguments)
    assert not dist.is_initialized()


def test_a_torch_below_the_floor_is_refused(monkeypatch):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.8.0+cu128"))
    assert "needs torch 2.9 or later, and this is 2.8.0+cu128" in error_of(wrapper.initialize)


def test_wrapping_before_initialising_is_refused():
    pipe = CASES["wan"].build()
    assert "wrapper.initialize()" in error_of(wrapper.parallelize, pipe)
    assert type(pipe) is CASES["wan"].pipeline_class and "forward" not in vars(pipe.transformer)


def test_the_timeout_holds_on_the_subgroups(ranks):
    messages = ranks.run_uninitialised(4, _wait_for_absent_ranks)[0]
    assert len(messages) == 3 and all("Timed out waiting 2000ms" in message for message in messages)


def _wait_for_absent_ranks():
    from xfuser.core.distributed.parallel_state import get_model_replica_group, get_sp_group

    wrapper.initialize(ulysses_degree=2, ring_degree=2)
    # Only now: how long it takes four ranks to start on two cores is not under test.
    dist.barrier()
    if wrapper.initialize(ulysses_degree=2, ring_degree=2, timeout=2).rank > 0:
        return None
    groups = get_sp_group().ulysses_group, get_sp_group().ring_group, get_model_replica_group().cpu_group
    return [error_of(dist.all_reduce, torch.zeros(1), group=group) for group in groups]


@pytest.mark.parametrize("start", ["by hand", "through arguments"])
def test_scripts_that_set_xfuser_up_themselves(ranks, start):
    assert_exact(ranks.run_uninitialised(4, _xdit_script, start), "C2xU2")


def _xdit_script(start):
    from xfuser import xFuserArgs
    from xfuser.core import distributed as xdit

    from wrapper.flux.flux_xfuser import parallelize_transformer

    rank_process.world = wrapper.World(int(os.environ["RANK"]), torch.device("cpu"), False, 0, 1)
    pipe = build("flux")
    stock = call("flux", pipe)
    if start == "by hand":
        dist.init_process_group("gloo")
        xdit.init_distributed_environment(rank=dist.get_rank(), world_size=dist.get_world_size())
        xdit.initialize_model_parallel(ring_degree=2, classifier_free_guidance_degree=2)
    else:
        config, _ = xFuserArgs(model="tiny", ulysses_degree=2, use_cfg_parallel=True).create_config()
        xdit.initialize_runtime_state(pipe, config)
    parallelize_transformer(pipe)
    return [outcome(call("flux", pipe), stock)]


@pytest.mark.parametrize(
    ("degrees", "expected"),
    [({"classifier_free_guidance_degree": 3}, "only two branches"), ({"tensor_parallel_degree": 3}, "not supported")],
)
def test_xfuser_groups_that_we_cannot_use_are_refused(ranks, degrees, expected):
    assert all(expected in message for message in ranks.run_uninitialised(3, _unusable_groups, degrees))


def _unusable_groups(degrees):
    from xfuser.core import distributed as xdit

    xdit.init_distributed_environment()
    xdit.initialize_model_parallel(**degrees)
    return error_of(current_mesh)


def test_the_ranks_agree_on_the_link_and_a_second_call_sets_the_exchange(ranks):
    results = ranks.run_uninitialised(4, _links)
    (whole, branch), exchanges = results[0]
    assert results == [results[0]] * 4 and min(*whole, *branch) > 0 and whole != branch
    assert exchanges == [None, "packed", None]


def _links():
    exchanges = []
    for arguments in ({}, {"exchange": "packed"}, {}):
        wrapper.initialize(cfg_degree=2, **arguments)
        exchanges.append(current_mesh().branch.exchange)
    return (current_mesh().whole.link, current_mesh().branch.link), exchanges
