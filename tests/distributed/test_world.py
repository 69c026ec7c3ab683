"""The ways to start: wrapper.initialize, and xfuser's own two."""

import atexit
import gc
import os
import sys
from unittest.mock import Mock, patch

import psutil
import pytest
import torch
import torch.distributed as dist

import wrapper
from harness import ranks as rank_process
from tests.parity import assert_exact, build, call, error_of, outcome, result_of
from tests.tiny import CASES
from wrapper.compat import collectives_started, process_group_named
from wrapper.distributed import groups, world
from wrapper.distributed.collectives import Group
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
        ({"exchange": "fast"}, 'exchange must be "packed", "overlapped", "lanes" or None'),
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
    return (current_mesh().replica_grid.link, current_mesh().branch.link), exchanges


@pytest.mark.parametrize("rounds", [4, pytest.param(50, marks=pytest.mark.exhaustive)])
def test_starting_again_and_again_leaks_no_descriptor_and_no_thread(ranks, rounds):
    for first, last in ranks.run_uninitialised(2, _restarts, rounds):
        assert last == first


def _restarts(rounds):
    counts = []
    for index in range(1 + rounds):
        rank_process.world = wrapper.initialize(**{"cfg_degree": 2} if index % 2 else {}, timeout=100 + index)
        result_of("wan", wrapper.parallelize(build("wan")), num_inference_steps=1)
        wrapper.shutdown()
        if index in (0, rounds):
            gc.collect()
            # The first rank also serves the store, whose clients may not all have gone yet.
            served = [
                item for item in psutil.Process().net_connections() if item.laddr.port == int(os.environ["MASTER_PORT"])
            ]
            counts.append((psutil.Process().num_fds() - len(served), psutil.Process().num_threads()))
    return counts


def test_every_group_has_been_used_when_initialize_returns(ranks):
    assert all(min(counts) > 0 and len(counts) == 6 for counts in ranks.run_uninitialised(4, _first_collectives))


def _first_collectives():
    counts = []
    for degrees in ({"ulysses_degree": 2, "ring_degree": 2}, {"cfg_degree": 2}):
        wrapper.initialize(**degrees)
        mesh = current_mesh()
        groups = (
            [mesh.branch.ranks, mesh.branch.ulysses, mesh.branch.ring, Group.of(mesh.device_group)]
            if mesh.cfg.size == 1
            else [mesh.cfg, mesh.replica_grid.ranks]
        )
        counts += [collectives_started(process_group_named(group.name)) for group in groups]
        wrapper.shutdown()
    return counts


@pytest.mark.cards
def test_nccl_is_told_to_wait_longer_than_we_do(ranks):
    assert ranks.run_uninitialised(2, _timeouts) == [({("gloo", 300), ("nccl", 360)}, 300)] * 2


def _timeouts():
    told = set()
    with patch.object(dist.ProcessGroup, "set_timeout", lambda group, time: told.add((group.name(), time.seconds))):
        wrapper.initialize(timeout=300)
    return told, current_mesh().monitor.timeout


@pytest.mark.cards
@pytest.mark.parametrize(("has_graphs", "first"), [(True, ["reset", "collect"]), (False, [])])
def test_graphs_are_freed_and_the_card_has_finished_before_the_groups_are_destroyed(ranks, has_graphs, first):
    assert ranks.run_uninitialised(1, _order_of_shutdown, has_graphs) == [[*first, "synchronize", "destroy"]]


def _order_of_shutdown(has_graphs):
    wrapper.initialize()
    steps = Mock()
    steps.destroy.side_effect = dist.destroy_process_group
    with (
        patch.dict(sys.modules, {"torch._inductor.cudagraph_trees": None}),
        patch.object(torch.accelerator, "synchronize", steps.synchronize),
        patch.object(torch.compiler, "reset", steps.reset),
        patch.object(gc, "collect", steps.collect),
        patch.object(dist, "destroy_process_group", steps.destroy),
    ):
        if not has_graphs:
            del sys.modules["torch._inductor.cudagraph_trees"]
        wrapper.shutdown()
    return list(dict.fromkeys(name for name, *_ in steps.mock_calls))


@pytest.mark.parametrize("has_failed", [False, True])
def test_a_script_need_not_call_shutdown(ranks, has_failed):
    assert ranks.run_uninitialised(2, _at_exit, has_failed) == [(True, False)] * 2


def _at_exit(has_failed):
    with patch.object(atexit, "register") as register:
        wrapper.initialize()
    was_initialised = dist.is_initialized()
    dist.barrier()
    with patch.dict(vars(sys), {"last_value": ValueError()} if has_failed else {}):
        for item in reversed(register.call_args_list):
            item.args[0]()
    return was_initialised, dist.is_initialized()


@pytest.mark.cards
def test_an_exit_with_any_status_aborts_the_groups_on_cards_and_waits_for_nobody(ranks):
    for aborted, on_cards in ranks.run_uninitialised(2, _exit_on_cards):
        assert aborted == on_cards != set()


def _exit_on_cards():
    wrapper.initialize()
    on_cards = {group.group_name for group in groups.all_groups() if group.name() == "nccl"}
    current_mesh().barrier()
    aborted, abort = set(), dist.ProcessGroup.abort
    with patch.object(dist.ProcessGroup, "abort", lambda group: (aborted.add(group.group_name), abort(group))):
        world._shutdown_at_exit()  # After `sys.exit(1)`, Python leaves no trace of it.
    return aborted, on_cards


@pytest.mark.simulated
@pytest.mark.parametrize(("layout", "expected"), [("U2", 1), ("R2", 1), ("C2", 1), ("U2xR2", 3), ("C2xU2", 3)])
def test_the_same_ranks_share_one_communicator_and_it_connects_at_the_start(ranks, layout, expected):
    for at_the_start, later in ranks.run_uninitialised(rank_process.world_size(layout), _connections, layout):
        assert [way for _, way in at_the_start] == ["pairs"] * expected and not later


def _connections(layout):
    from harness.card import nccl

    nccl.take_connections()
    rank_process.world = wrapper.initialize(**rank_process.degrees(layout))
    at_the_start = nccl.take_connections()
    pipe = wrapper.shard_weights(wrapper.parallelize_vae(wrapper.parallelize(build("flux"))))
    result_of("flux", pipe, output_type="pt", num_inference_steps=1)
    wrapper.restore(pipe)
    return at_the_start, nccl.take_connections() - at_the_start


@pytest.mark.parametrize(
    ("variables", "expected"),
    [({"LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": "node0"}, "lo"), ({}, "lo"), ({"MASTER_ADDR": "node0"}, None)],
)
def test_on_one_machine_the_backends_keep_to_loopback(monkeypatch, variables, expected):
    def note_interfaces(_):
        raise LookupError(os.environ.get("GLOO_SOCKET_IFNAME"), os.environ.get("NCCL_SOCKET_IFNAME"))

    launched = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", **variables}
    monkeypatch.setattr(world, "_fresh_store", note_interfaces)
    with patch.dict(os.environ, launched, clear=True), pytest.raises(LookupError) as noted:
        wrapper.initialize()
    assert noted.value.args == (expected, expected)
