"""The measurements behind the report. They are committed, so that one part can be measured again alone."""

import json
from pathlib import Path

FOLDER = Path(__file__).parent / "measurements"
LINKS = {"loopback": "Loopback", "slow": "1 Gbit/s"}
SPEEDS = {**LINKS, "tight": "Real proportions, on a tight link"}


def read(name):
    path = FOLDER / f"{name}.json"
    return json.loads(path.read_text()) if path.exists() else {}


def update(name, results):
    """Replace the cases that were run, and keep the others."""
    (FOLDER / f"{name}.json").write_text(json.dumps(read(name) | results))
