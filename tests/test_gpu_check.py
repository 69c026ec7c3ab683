"""`make gpu-check`, through the same code on the CPU."""

import re
from unittest.mock import patch

import pytest

from benchmarks import gpu_check, speed


def test_with_no_gpu_it_says_so_and_fails():
    with (
        patch("sys.argv", ["gpu_check"]),
        pytest.raises(SystemExit, match="No GPU"),
    ):
        gpu_check.main()


def test_the_report_outlives_a_failed_step(ranks, tmp_path):
    tests = {"nothing": ["--noconftest", "tests/missing.py"]}
    with (  # Reuse the processes.
        patch.object(speed.ranks, "Ranks", return_value=ranks),
        patch.object(ranks, "close"),
    ):
        assert not gpu_check.check(tmp_path / "report.md", tests, ["no such case", "flux forward, Ring"], "smoke", 2)
    report = (tmp_path / "report.md").read_text()
    assert "Tests of nothing: **FAILED**" in report and "KeyError" in report
    assert re.search(r"flux forward, Ring on 2 ranks: [\d.]+ of the limit", report) and "Some steps failed" in report


@pytest.mark.exhaustive
def test_every_step_passes_on_cpu_ranks(tmp_path):
    assert gpu_check.check(tmp_path / "report.md", size="smoke", rounds=2), (tmp_path / "report.md").read_text()
