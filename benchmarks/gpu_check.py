"""Runs the tests and a benchmark on this machine's GPUs, which `dit-wrapper doctor` has no room for in the wheel.

A card of 12 GB is enough. Each step runs in processes of its own, and the report is written again after each.
"""

import argparse
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import torch

from benchmarks import speed

# For each part, the arguments of pytest.
TESTS = {
    "attention": ["tests/attention/test_parallel.py"],
    "the four families": [
        "tests/flux",
        "tests/qwen",
        "tests/wan",
        "tests/zimage",
        "-k",
        "guidance_on or bf16 or batch",
    ],
    "lanes and unequal shares": ["tests/runtime/test_lanes.py", "tests/distributed/test_starting.py"],
    "UNets": ["tests/sdxl", "-k", "work_is_divided or half_precision or stale"],
    "caches": ["tests/cache/test_layouts.py", "-k", "U2"],
    "loading, placement and the parallel VAE": ["tests/loading", "tests/memory"],
    "compiling": ["tests/runtime/test_compile.py"],
    "faults": ["tests/distributed/test_faults.py", "tests/runtime/test_lockstep.py"],
}
CASES = [case for case in speed.CASES if "forward" in case and case != speed.COMPILED]
LARGEST_BF16_DISTANCE = 2**-4  # bf16 keeps 8 bits.
_LONGEST_STEP_SECONDS = 3600


class Report:
    def __init__(self, path):
        self.path, self.lines, self.has_passed = path, [], True

    def add(self, *lines):
        print(*lines, sep="\n", flush=True)
        self.lines += lines
        self.path.write_text("\n".join(self.lines) + "\n")

    def step(self, title, function, *args):
        """`function` returns whether it passed, and what to say."""
        try:
            has_passed, text = function(*args)
        except Exception as error:
            has_passed, text = False, f"{type(error).__name__}: {error}"
        self.has_passed &= has_passed
        if has_passed:
            self.add(f"- {title}: {text}")
        else:
            self.add(f"- {title}: **FAILED**", "", "```", *text.splitlines()[-40:], "```", "")


def _test(arguments):
    on_cards = ["--cards"] if torch.cuda.is_available() else []
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--maxfail=5", *on_cards, *arguments]
    run = subprocess.run(command, capture_output=True, text=True, timeout=_LONGEST_STEP_SECONDS)
    return run.returncode == 0, run.stdout + run.stderr if run.returncode else run.stdout.splitlines()[-1]


def _time(case, rank_count, size, rounds):
    with speed.rank_pools() as pools:
        result = speed.measure_case(pools, case, ["dit-wrapper"], rounds, rank_count=rank_count, size=size)[
            "dit-wrapper"
        ]
    return result["distance"] < LARGEST_BF16_DISTANCE, speed.describe(result)


def check(path, tests=TESTS, cases=CASES, size="full", rounds=9):
    """Write the report, and return whether everything passed."""
    report = Report(path)
    cards = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    rank_count = max(2, len(cards))
    versions = ", ".join(f"{name} {version(name)}" for name in ("torch", "diffusers", "xfuser"))
    report.add("## gpu-check", "", f"- GPUs: {', '.join(cards) or 'none'}", f"- {versions}")
    for title, arguments in tests.items():
        report.step(f"Tests of {title}", _test, arguments)
    for case in cases:
        report.step(f"Speed of {case} on {rank_count} ranks", _time, case, rank_count, size, rounds)
    report.add("", "Everything passed." if report.has_passed else "Some steps failed.")
    return report.has_passed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--report", type=Path, default=Path("gpu-check.md"))
    path = parser.parse_args().report
    if not torch.cuda.is_available():
        sys.exit("No GPU was found, so there is nothing to check. `make test` and `make bench` run on the CPU.")
    sys.exit(0 if check(path) else 1)


if __name__ == "__main__":
    main()
