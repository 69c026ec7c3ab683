"""Runs the parity tests and the benchmark on this machine's GPUs, and prints a report to paste into an issue."""

import subprocess
import sys
from importlib.metadata import version

import torch

from benchmarks.contenders import CONTENDERS
from benchmarks.report import speed_table
from benchmarks.speed import CASES, measure_all

TESTS = [
    "tests/attention/test_parallel.py",
    "tests/flux",
    "tests/qwen",
    "tests/wan",
    "tests/zimage",
    "tests/test_pipelines.py",
]
# bf16 keeps 8 bits, and a guided call multiplies the rounding by its scale.
LARGEST_BF16_DISTANCE = 2**-4


def check(tests=TESTS, cases=CASES, contenders=CONTENDERS, size="full", rounds=9):
    """The report, and whether everything passed."""
    cards = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    rank_count = max(2, len(cards) // 2 * 2)  # Even, for CFG parallelism.
    tested = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--gpu", "--tb=short", *tests], capture_output=True, text=True
    )
    results = measure_all(cases, contenders, rounds, rank_count=rank_count, size=size)
    is_close = all(items["dit-wrapper"]["distance"] < LARGEST_BF16_DISTANCE for items in results.values())
    lines = [
        f"- GPUs: {', '.join(cards) or 'none'}",
        f"- {rank_count} ranks, "
        + ("over NCCL" if len(cards) > 1 else "sharing one device over gloo, so speeds say little"),
        "- " + ", ".join(f"{name} {version(name)}" for name in ("dit-wrapper", "torch", "diffusers", "xfuser")),
        f"- Benchmark results {'match' if is_close else 'DIFFER FROM'} the stock ones",
        "",
        "```",
        *tested.stdout.splitlines()[-40 if tested.returncode else -1 :],
        "```",
        "",
        speed_table(results),
    ]
    return "\n".join(lines), tested.returncode == 0 and is_close


def main():
    if not torch.cuda.is_available():
        sys.exit("No GPU was found, so there is nothing to check. `make test` and `make bench` run on the CPU.")
    report, passed = check()
    print("\n## gpu-check\n", report, sep="\n")
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
