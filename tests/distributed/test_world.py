"""The ways to start: wrapper.initialize, and xfuser's own two."""

import atexit
import gc
import os
import sys
from types import SimpleNamespace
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
from wrapper.degrees import Degrees
from wrapper.distributed import cards, groups, world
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


@pytest.mark.parametrize("layout", ["U2"])
def test_nccl_is_told_to_wait_longer_than_we_do(ranks, layout):
    assert ranks.run(layout, _nccl_timeouts) == [({360}, 300)] * 2


def _nccl_timeouts():
    with patch.object(dist, "get_backend", return_value="nccl"), patch.object(dist.ProcessGroup, "set_timeout") as told:
        world._set_timeouts(current_mesh(), 300)
    return {item.args[0].total_seconds() for item in told.call_args_list}, current_mesh().monitor.timeout


def test_on_cards_graphs_are_freed_and_finished_before_the_groups_are_destroyed(ranks):
    assert ranks.run_uninitialised(1, _order_of_shutdown) == [["reset", "collect", "synchronize", "destroy"]]


def _order_of_shutdown():
    wrapper.initialize()
    steps = Mock()
    steps.destroy.side_effect = dist.destroy_process_group
    with (
        patch.multiple(torch.cuda, is_initialized=lambda: True, synchronize=steps.synchronize),
        patch.object(torch.compiler, "reset", steps.reset),
        patch.object(gc, "collect", steps.collect),
        patch.object(dist, "destroy_process_group", steps.destroy),
    ):
        wrapper.shutdown()
    return list(dict.fromkeys(name for name, *_ in steps.mock_calls))


def test_cards_that_the_driver_cannot_run_are_not_passed_over():
    with patch.multiple(torch.cuda, device_count=lambda: 2, is_available=lambda: False):
        assert "driver is too old" in error_of(cards.claim_device)


@pytest.mark.parametrize("other", ["GPU-a", "GPU-b"])
def test_ranks_may_each_see_one_card_but_may_not_share_it(monkeypatch, other):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")  # As under torchrun's --virtual-local-rank.
    monkeypatch.setenv("LOCAL_RANK", "0")
    store = dist.HashStore()
    store.set("card/1", other)
    one_card = {"device_count": lambda: 1, "is_available": lambda: True, "set_device": Mock()}
    with patch.multiple(torch.cuda, **one_card, get_device_properties=lambda _: SimpleNamespace(uuid="GPU-a")):
        device = cards.claim_device()
        assert device == torch.device("cuda", 0)
        if other == "GPU-a":
            assert "2 ranks were started on only 1 GPUs" in error_of(cards.refuse_shared_cards, device, store, 0, 2)
        else:
            cards.refuse_shared_cards(device, store, 0, 2)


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


def test_an_exit_with_any_status_aborts_the_groups_on_cards_and_waits_for_nobody(ranks):
    for aborted, own_groups in ranks.run_uninitialised(2, _exit_on_cards):
        assert aborted == own_groups > 0


def _exit_on_cards():
    wrapper.initialize()
    own_groups = len(groups.all_groups())
    dist.barrier()
    with patch.object(dist, "get_backend", return_value="nccl"), patch.object(dist.ProcessGroup, "abort") as abort:
        world._shutdown_at_exit()  # After `sys.exit(1)`, Python leaves no trace of it.
    return len(abort.call_args_list), own_groups


@pytest.mark.parametrize(
    ("degrees", "expected"), [(Degrees(4), 4), (Degrees(2, 2), 5), (Degrees(1, 1, 2, 2), 5), (Degrees(1, 2, 2), 5)]
)
def test_only_the_groups_that_carry_tensors_are_nccls(ranks, degrees, expected):
    assert ranks.run_uninitialised(4, _communicators, degrees) == [(expected, True)] * 4


def _communicators(degrees):
    """gloo stands in for NCCL, which is also the default group's."""
    stock, on_cards = dist.new_group, []

    def new_group(ranks, backend="nccl"):
        group = stock(ranks, backend="gloo")
        on_cards.extend([group] * (backend == "nccl" and dist.get_rank() in ranks))
        return group

    dist.init_process_group("gloo")
    with patch.object(dist, "new_group", new_group):
        groups.create_xfusers_world(0)
        groups.create_xfusers_groups(degrees, "nccl")
    mesh = current_mesh()
    used = (mesh.replica_grid.ranks, mesh.branch.ranks, mesh.branch.ulysses, mesh.branch.ring, mesh.cfg)
    names = {group.name for group in (*used, Group.of(mesh.device_group)) if group.size > 1}
    mesh.connect()
    return 1 + len(on_cards), names <= {group.group_name for group in on_cards}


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
