"""`make gpu-check`, through the same code on the CPU."""

from unittest.mock import patch

import pytest
import torch

from benchmarks import gpu_check, speed


def test_with_no_gpu_it_says_so_and_fails():
    with patch.object(torch.cuda, "is_available", return_value=False), pytest.raises(SystemExit, match="No GPU"):
        gpu_check.main()


def test_the_report(ranks):
    tests = ["tests/distributed/test_segments.py::test_shares_tile_the_length_and_differ_by_at_most_one"]
    with patch.object(speed.ranks, "Ranks", return_value=ranks), patch.object(ranks, "close"):  # Reuse the processes.
        report, passed = gpu_check.check(tests, ["flux forward, Ring", "wan guided call"], ["dit-wrapper"], "smoke", 2)
    assert passed and "9 passed" in report and "results match" in report
    assert "| flux forward, Ring | 2 |" in report and "| wan guided call | 2 |" in report
