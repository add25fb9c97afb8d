"""Asks Linux which of this process's memory is a private mapping of a file, and whether it has been written to.

The first write to a page of such a mapping takes a page fault, and replaces the file's page with an anonymous copy.
"""

from __future__ import annotations

import functools
import mmap
import os
import resource
import weakref
from dataclasses import dataclass
from pathlib import Path

# /proc/self/pagemap has a little-endian 64-bit entry for each page. These flags are in its last byte.
_ENTRY_BYTES = 8
_PRESENT, _SWAPPED, _FILE = 0x80, 0x40, 0x20
_UNWRITTEN = bytes(flags for flags in range(256) if flags & _FILE or not flags & (_PRESENT | _SWAPPED))


@dataclass(frozen=True)
class FileMapping:
    """A range of addresses that maps the file at `path` privately."""

    start: int
    end: int
    path: Path


def fault_count() -> int:
    """Return how many page faults the process has taken. While that stays the same, no page gets its first write."""
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_minflt + usage.ru_majflt


class AddressSpace:
    """A single look at the process's memory. It reads the list of mappings once, when that is first needed."""

    def mapping_of(self, address: int, length: int) -> FileMapping | None:
        """Return the private mapping of a file that holds all of these bytes, if there is one."""
        holding = (mapping for mapping in self._mappings if mapping.start <= address <= mapping.end - length)
        return next(holding, None)

    @functools.cached_property
    def _mappings(self) -> list[FileMapping]:
        mappings = []
        for line in Path("/proc/self/maps").read_bytes().splitlines():
            addresses, permissions, _offset, _device, inode, *path = line.split(maxsplit=5)
            if permissions.endswith(b"p") and inode != b"0" and path:
                start, end = (int(address, 16) for address in addresses.split(b"-"))
                mappings.append(FileMapping(start, end, Path(os.fsdecode(path[0]))))
        return mappings

    def is_unwritten(self, address: int, length: int) -> bool:
        """Tell whether these bytes of a private mapping are sure to be its file's. Some sandboxes hide that."""
        first, last = address // mmap.PAGESIZE, (address + length - 1) // mmap.PAGESIZE
        wanted = (last - first + 1) * _ENTRY_BYTES
        if self._page_map is None:
            return False
        entries = os.pread(self._page_map, wanted, first * _ENTRY_BYTES)
        return len(entries) == wanted and not entries[_ENTRY_BYTES - 1 :: _ENTRY_BYTES].translate(None, _UNWRITTEN)

    @functools.cached_property
    def _page_map(self) -> int | None:
        try:
            descriptor = os.open("/proc/self/pagemap", os.O_RDONLY)
        except OSError:
            return None
        weakref.finalize(self, os.close, descriptor)
        return descriptor
