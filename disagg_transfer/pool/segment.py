"""Segments: memory that a daemon owns or borrows, and that its runners map too."""

import mmap
import os
from collections.abc import Iterator, Sequence
from typing import Protocol

from disagg_transfer import libc
from disagg_transfer.config.values import format_size
from disagg_transfer.errors import ConfigError
from disagg_transfer.payload.format import Buffer


class Segment(Protocol):
    size: int

    def read(self, offset: int, size: int) -> Buffer: ...

    def write(self, offset: int, data: Buffer) -> None: ...


class HostSegment:
    """A memfd: it has no name to leave behind and no /dev/shm limit."""

    def __init__(self, descriptor: int, size: int) -> None:
        self.descriptor, self.size = descriptor, size
        self.view = memoryview(mmap.mmap(descriptor, size))
        self.address = libc.address_of(self.view)

    @classmethod
    def create(cls, name: str, size: int) -> "HostSegment":
        """Allocates all of it now, so that a lack of memory is an error here and not a crash later."""
        descriptor = libc.memory_file(f"disagg-{name}")
        try:
            if size > _available_bytes():
                raise OSError(0, f"only {format_size(_available_bytes())} of memory is available")
            os.posix_fallocate(descriptor, 0, size)
            return cls(descriptor, size)
        except OSError as error:
            os.close(descriptor)
            raise ConfigError(f"cannot allocate {format_size(size)} for {name}: {error.strerror}") from None

    def read(self, offset: int, size: int) -> memoryview:
        return self.view[offset : offset + size]

    def write(self, offset: int, data: Buffer) -> None:
        self.view[offset : offset + len(data)] = data

    def close(self) -> None:
        """The memory goes back once every view, in any process, has gone too."""
        os.close(self.descriptor)
        self.view = memoryview(b"")


def _available_bytes() -> int:
    # The kernel answers an oversized memfd with the out-of-memory killer, not with an error.
    with open("/proc/meminfo") as lines:
        return next(int(line.split()[1]) << 10 for line in lines if line.startswith("MemAvailable:"))


class Span:
    """Ranges of segments that, one after another, hold one payload."""

    def __init__(self, parts: Sequence[tuple[Segment, int, int]]) -> None:
        self._parts = parts
        self.size = sum(size for _, _, size in parts)

    @classmethod
    def of(cls, *buffers: Buffer) -> "Span":
        return cls([(_Plain(buffer), 0, len(buffer)) for buffer in buffers])

    def pieces(self, offset: int, size: int) -> Iterator[Buffer]:
        for segment, start, length in self._parts:
            if offset < length and size > 0:
                taken = min(size, length - offset)
                yield segment.read(start + offset, taken)
                size -= taken
            offset = max(0, offset - length)

    def read(self, offset: int, size: int) -> bytes:
        return b"".join(self.pieces(offset, size))


class _Plain:
    def __init__(self, buffer: Buffer) -> None:
        self._view, self.size = memoryview(buffer), len(buffer)

    def read(self, offset: int, size: int) -> memoryview:
        return self._view[offset : offset + size]

    def write(self, offset: int, data: Buffer) -> None:
        self._view[offset : offset + len(data)] = data
