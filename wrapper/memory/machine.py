"""The room on the ranks' cards, and on the host."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

from ..devices.current import platform
from ..distributed.mesh import Mesh
from ..errors import UsageError
from .choice import in_words

_OWN_GROUPS, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_WORKING_SET = 1.2  # times the cast weights. Mapped ones can be read again, but must pass through memory too.


class Limits(NamedTuple):
    """What the ranks may take of their cards."""

    of_each_rank: list[float]
    asked: float | None = None  # by the user. Otherwise they are what was free.

    @property
    def least(self) -> float:
        return min(self.of_each_rank)


def limits_for(mesh: Mesh, asked: float | None, held: int = 0) -> Limits:
    """With none asked for, a rank has what its card has free, and what we have `held` there."""
    return Limits(mesh.all_gather_object(asked or platform().room() + held), asked)


def usable_ram() -> int:
    """What this process and its ranks may still take, without swap. Shared memory counts as free: it may hold the
    very weights that another rank is casting."""
    host = psutil.virtual_memory()
    return int(min(host.available + host.shared, *_room_in_control_groups(), math.inf))


def ram_needed(cast: int, mapped: int) -> int:
    """For weights of these sizes, which are cast or quantised as they load, and mapped from their files."""
    return int(min(cast + mapped, _WORKING_SET * cast))


def check_host_has_room(cast: int, mapped: int) -> None:
    if (needed := ram_needed(cast, mapped)) > (usable := usable_ram()):
        raise UsageError(
            f"This model's weights are not stored in the dtype in which they run, and once cast they need "
            f"{in_words(needed)} of RAM. This process may use {in_words(usable)}. End other programs or raise the "
            "container's limit, quantise the denoisers, or take a checkpoint that is stored in that dtype."
        )


def _room_in_control_groups() -> Iterator[int]:
    """Of this process's group and each above it, such as a container's or a Slurm job's."""
    for line in _OWN_GROUPS.read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers not in ("", "memory"):
            continue
        limit_file, private = ("memory.limit_in_bytes", "total_rss") if controllers else ("memory.max", "anon")
        for group in (Path(path), *Path(path).parents):
            folder = _GROUPS / controllers / group.relative_to("/")
            if (folder / limit_file).exists() and (limit := (folder / limit_file).read_text().strip()) != "max":
                used = re.findall(rf"^{private} (\d+)", (folder / "memory.stat").read_text(), re.MULTILINE)
                yield int(limit) - sum(map(int, used))
