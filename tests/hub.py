"""Models under hub ids, in the tests' own cache of the hub."""

import os
import shutil
from pathlib import Path


def publish(folder, hub_id, commit="a" * 40):
    """As if `folder` had been downloaded from the main branch."""
    home = Path(os.environ["HF_HUB_CACHE"], f"models--{hub_id.replace('/', '--')}")
    shutil.copytree(folder, home / "snapshots" / commit, dirs_exist_ok=True)
    (home / "refs").mkdir(exist_ok=True)
    (home / "refs/main").write_text(commit)
    return hub_id
