"""Measurements on their way from the benchmarks to the report."""

import json
from pathlib import Path

FOLDER = Path("results/bench")
LINKS = {"loopback": "Loopback", "slow": "1 Gbit/s"}


def read(name):
    path = FOLDER / f"{name}.json"
    return json.loads(path.read_text()) if path.exists() else {}


def update(name, results):
    """Replace the cases that were run, and keep the others."""
    FOLDER.mkdir(parents=True, exist_ok=True)
    (FOLDER / f"{name}.json").write_text(json.dumps(read(name) | results))
