"""The host's RAM is checked against what this process may use, before any weight is downloaded."""

from types import SimpleNamespace
from unittest.mock import patch

import psutil
import pytest

from tests.parity import error_of
from wrapper.memory import machine

GB = 10**9


@pytest.fixture
def host(tmp_path):
    """It has 64 GB, of which 60 are free, and much swap. The function writes the files of control groups."""

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    write({"own": "0::/\n"})
    with (
        patch.multiple(machine, _OWN_GROUPS=tmp_path / "own", _GROUPS=tmp_path),
        patch.object(
            psutil, "virtual_memory", return_value=SimpleNamespace(total=64 * GB, available=60 * GB, shared=0)
        ),
        patch.object(psutil, "swap_memory", return_value=SimpleNamespace(total=64 * GB, free=64 * GB)),
    ):
        yield write


def test_wans_two_experts_do_not_pass_on_64_gb(host):
    assert "need 68.6 GB of RAM. This process may use 60.0 GB" in error_of(machine.check_host_has_room, 57.2e9, 11.9e9)
    machine.check_host_has_room(cast=0, mapped=200 * GB)


@pytest.mark.parametrize(
    "files",
    [
        {"own": "0::/job/step\n", "job/step/memory.max": "max", "job/memory.max": f"{32 * GB}",
         "job/memory.stat": f"anon {2 * GB}\nfile {20 * GB}\n"},
        {"own": "5:cpu:/x\n4:memory:/docker/x\n", "memory/memory.limit_in_bytes": f"{32 * GB}",
         "memory/memory.stat": f"total_cache {20 * GB}\ntotal_rss {2 * GB}\n"},
    ],
)  # fmt: skip
def test_a_containers_limit_counts_and_its_cached_files_do_not(host, files):
    host(files)
    assert machine.usable_ram() == 30 * GB
