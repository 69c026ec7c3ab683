"""What the ranks try and measure as they start."""

import os
import time
from unittest.mock import patch

import pytest
import torch

import wrapper
from tests.parity import error_of
from wrapper.distributed import first_transfer, measuring
from wrapper.distributed.collectives import Route
from wrapper.distributed.mesh import current_mesh


@pytest.mark.parametrize(
    ("fault", "expected"), [("stalls", "did not end within 1 s"), ("flips a bit", "arrived damaged")]
)
def test_a_first_transfer_that_goes_wrong_ends_the_start_on_every_rank(ranks, fault, expected):
    for message in ranks.run_uninitialised(2, _start_with, fault):
        assert expected in message and "SOCKET_IFNAME" in message


def _start_with(fault):
    stock = Route.run

    def run(route, tensor):
        if tensor.dtype != torch.int32 or os.environ["RANK"] == "0":
            return stock(route, tensor)
        if fault == "stalls":
            time.sleep(3)
            raise RuntimeError("It was aborted.")
        arrived = stock(route, tensor)
        arrived[0, -1] ^= 1
        return arrived

    with patch.object(Route, "run", run), patch.object(first_transfer, "_LONGEST_SECONDS", 1):
        return error_of(wrapper.initialize)


def test_a_slower_rank_gets_a_smaller_share_unless_the_user_states_them(ranks):
    for measured, stated, refusal in ranks.run_uninitialised(2, _with_a_slow_second_rank):
        assert measured[0] > 2 * measured[1] and stated == (1, 2) and "must be 2 whole numbers" in refusal


def _with_a_slow_second_rank():
    rank = int(os.environ["RANK"])
    with (
        patch.object(os, "sched_getaffinity", return_value={rank}),
        patch.object(measuring.torch, "mm", side_effect=lambda *_: time.sleep(0.002 + 0.02 * rank)),
    ):
        wrapper.initialize()
    measured = current_mesh().replica_grid.weights
    wrapper.initialize(shares=(2, 4))
    return measured, current_mesh().replica_grid.weights, error_of(wrapper.initialize, shares=(1, 0))
