"""Page-locking the blocks that are streamed, which doubles the rate of their copies.

Only shared memory is locked, so that all ranks of a machine lock the same pages. A block that is mapped from a file
first moves there. The model keeps a copy-on-write view of it, and a weight that is edited is no longer copied from
the locked pages.
"""

import mmap
import os
import weakref
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from ..devices.current import platform_of
from ..devices.host import Platform
from ..reports import note_fallback
from .blocks import Slot
from .machine import usable_ram
from .pages import Mappings, Origin, drop_pages
from .shared import common_bytes, is_shared, shared_tensors
from .tensors import plain_parts, rebuilt

_SPARED = 0.6  # of the RAM that this process may use, for blocks that leave their files


class _LockedBlock:
    def __init__(self, origins: Sequence[Origin], platform: Platform) -> None:
        self.origins, self.bytes_at = origins, dict[Origin, Tensor]()
        locked: list[Tensor] = []
        self.unlock = weakref.finalize(self, _unlock, locked, platform)
        self.unlock.atexit = False
        for inode in {origin.inode for origin in origins}:
            own = [origin for origin in origins if origin.inode == inode]
            memory = common_bytes(own[0])  # A mapping of its own, since a page cannot be locked twice in one.
            for start, end in _page_ranges(own):
                if platform.lock_pages(memory[start:end]):
                    locked.append(memory[start:end])
                    self.bytes_at |= {
                        item: memory[item.offset :][: item.size] for item in own if start <= item.offset < end
                    }


class LockedBlocks:
    def __init__(self, card: torch.device) -> None:
        self._platform = platform_of(card)
        self._blocks: dict[nn.Module, _LockedBlock] = {}
        self._sources: dict[nn.Module, dict[int, Tensor]] = {}  # locked bytes, by the address of the weight's own
        self._moved = 0  # bytes that have left their files

    def __reduce__(self) -> tuple[Any, ...]:
        return LockedBlocks, (self._platform.device,)

    def source_of(self, block: nn.Module, part: Tensor) -> Tensor | None:
        """The same numbers in locked pages, if there are any."""
        found = self._sources.get(block, {}).get(part.data_ptr())
        return None if found is None or len(found) != part.nbytes else found.view(part.dtype).view(part.shape)

    @torch.inference_mode(False)
    @torch.no_grad()
    def lock(self, blocks: Mapping[nn.Module, list[Slot]]) -> None:
        """As far as the host can spare it. It must be called again whenever their weights may have changed."""
        if not (self._platform.is_card and blocks):
            return
        mappings = Mappings()
        parts = {block: self._in_shared_memory(slots, mappings) for block, slots in blocks.items()}
        mappings = Mappings()
        for block, own in parts.items():
            found = zip(own, mappings.origins_of(own), strict=True)
            origins = {part.data_ptr(): origin for part, origin in found if origin and is_shared(origin)}
            if block not in self._blocks or not set(origins.values()) <= set(self._blocks[block].origins):
                self.unlock([block])
                self._blocks[block] = _LockedBlock(list(origins.values()), self._platform)
            locked = self._blocks[block].bytes_at
            self._sources[block] = {address: locked[item] for address, item in origins.items() if item in locked}
        if not all(self._sources[block] for block in blocks):
            note_fallback(
                "Some streamed blocks are not page-locked, so they arrive at about half the rate. That needs weights "
                "that are loaded from files, and room for them in RAM."
            )

    def keep_only(self, blocks: Collection[nn.Module]) -> None:
        self.unlock(self._blocks.keys() - set(blocks))

    def unlock(self, blocks: Collection[nn.Module]) -> None:
        for block in self._blocks.keys() & set(blocks):
            self._sources.pop(block, None)
            self._blocks.pop(block).unlock()

    def _in_shared_memory(self, slots: list[Slot], mappings: Mappings) -> list[Tensor]:
        """The plain parts of a block's weights, of which those in files have moved if there is room."""
        parts = [part for slot in slots for part in plain_parts(slot.weight)]
        found = zip(parts, mappings.origins_of(parts), strict=True)
        in_files = {part.data_ptr(): (part, origin) for part, origin in found if origin and not is_shared(origin)}
        size = sum(origin.size for _, origin in in_files.values())
        if not size or self._moved + size > _SPARED * usable_ram():
            return parts
        by_name = {_lasting_name(origin): part for part, origin in in_files.values()}
        made = shared_tensors("", by_name, lambda name: nullcontext(by_name[name]))
        moved = {part.data_ptr(): made[name] for name, part in by_name.items()}
        for holder, name, weight in slots:
            holder[name] = rebuilt(weight, lambda part: moved.get(part.data_ptr(), part))
        for part in by_name.values():
            drop_pages(part)
        self._moved += size
        return [moved.get(part.data_ptr(), part) for part in parts]


def _lasting_name(origin: Origin) -> str:
    """A file that is written over keeps its inode."""
    return f"{origin} {os.stat(origin.path).st_mtime_ns if os.path.exists(origin.path) else os.getpid()}"


def _page_ranges(origins: Sequence[Origin]) -> Iterator[tuple[int, int]]:
    """As few as cover them."""
    spans = sorted((item.offset - item.offset % mmap.PAGESIZE, item.offset + item.size) for item in origins)
    start, end = spans[0]
    for first, last in spans:
        if first > end:
            yield start, end
            start = first
        end = max(end, last)
    yield start, end


def _unlock(ranges: list[Tensor], platform: Platform) -> None:
    for memory in ranges:
        platform.unlock_pages(memory)
