"""Writes a payload with values on a GPU into host memory, and hashes those values on the GPU.

A checksum covers a block of the payload, whichever values lie in it. So blocks that have any of the GPU's
bytes are put together on the GPU, a window of several at a time. Each window is hashed there while one copy
takes it to the host, and the next is put together meanwhile. The host's own bytes in such a block, such as
the manifest, are written to the slot first and uploaded from there. Other blocks never leave the host.
"""

import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import TYPE_CHECKING, Any

from disagg_transfer.payload import checksums, gpu
from disagg_transfer.payload.copying import pieces_within
from disagg_transfer.payload.kernels.first_use import kernels_on
from disagg_transfer.payload.page_copies import copy_all
from disagg_transfer.payload.selection import whole_of
from disagg_transfer.payload.sources import Source, overlapping
from disagg_transfer.payload.span import Span
from disagg_transfer.payload.staging import Tail, is_on_gpu, stage_on_host, zero_padding
from disagg_transfer.payload.threaded_checksums import block_checksums_on_threads
from disagg_transfer.payload.views import tensor_view
from disagg_transfer.system.entities import Entity

if TYPE_CHECKING:
    from disagg_transfer.payload.kernels.launching import Checksums

_WINDOW_BLOCKS = 8  # their copy takes about twice as long as the host needs to queue the next window
_WINDOWS_IN_FLIGHT = 2


class _Window(Entity):
    blocks: range
    buffer: Any  # it must outlast the copy, which runs on another stream than the one that allocated it
    copy: gpu.SideCopies


class Download:
    """`sources` are in order, none is a shard's window, and one at least has bytes on a GPU."""

    def __init__(
        self,
        target: memoryview,
        origin: int,
        sources: Sequence[Source],
        tail: Tail,
        *,
        hashed: bool,
        on_written: Callable[[int], None],  # takes the number of a block that is final
    ) -> None:
        self._target = target
        self._slot = sys.modules["torch"].frombuffer(target, dtype=sys.modules["torch"].uint8)
        self._origin = origin
        self._sources = sources
        self._on_gpu = list(filter(is_on_gpu, sources))
        self._tail = tail
        self._tail_at = len(target) - tail.size
        self._on_written = on_written
        self._device = whole_of(self._on_gpu[0].data).device
        self._hashed = hashed
        self._kernels = kernels_on(self._device) if hashed else None
        self._work = gpu.SideCopies("assembly")
        self._in_flight: deque[_Window] = deque()
        self._from_host: dict[int, bytes] = {}  # checksums, by the first of their blocks
        self._from_gpu: dict[int, Checksums] = {}

    def run(self) -> bytes:
        """Returns the checksums of the blocks, if `hashed`."""
        try:
            for blocks, has_gpu_bytes in self._stretches():
                if has_gpu_bytes:
                    self._start_window(blocks)
                else:
                    self._write_on_host(blocks)
            from_gpu = self._read_gpu_checksums()  # they are ready while the last copies still run
            while self._in_flight:
                self._await_oldest()
            by_first_block = self._from_host | from_gpu
            return b"".join(by_first_block[first] for first in sorted(by_first_block))
        finally:  # even after an error, the caller will free the slot
            for window in self._in_flight:
                window.copy.wait()
            self._work.wait()

    def _stretches(self) -> Iterator[tuple[range, bool]]:
        with_gpu_bytes: set[int] = set()
        for source in self._on_gpu:
            start = source.offset - self._origin
            first = start // checksums.BLOCK_BYTES
            with_gpu_bytes.update(range(first, checksums.block_count(start + source.size)))
        all_blocks = range(checksums.block_count(len(self._target)))
        for has_gpu_bytes, group in groupby(all_blocks, with_gpu_bytes.__contains__):
            alike = list(group)
            end = alike[-1] + 1
            for first in alike[::_WINDOW_BLOCKS]:
                yield range(first, min(first + _WINDOW_BLOCKS, end)), has_gpu_bytes

    def _bytes_of(self, blocks: range) -> range:
        stop = min(blocks.stop * checksums.BLOCK_BYTES, len(self._target))
        return range(blocks.start * checksums.BLOCK_BYTES, stop)

    def _write_on_host(self, blocks: range) -> None:
        share = self._bytes_of(blocks)
        self._write_host_values(share)
        self._tail.write(self._target, share)
        self._finish(blocks)

    def _write_host_values(self, share: range) -> None:
        sources = overlapping(self._sources, self._origin + share.start, self._origin + share.stop)
        zero_padding(self._target, self._origin, sources)
        on_host = [source for source in sources if not is_on_gpu(source)]
        stage_on_host(self._target, self._origin, on_host, digest=None, share=share)

    def _start_window(self, blocks: range) -> None:
        if len(self._in_flight) == _WINDOWS_IN_FLIGHT:
            self._await_oldest()
        torch = sys.modules["torch"]
        share = self._bytes_of(blocks)
        data = range(share.start, min(share.stop, self._tail_at))
        self._write_host_values(share)
        with self._work.on(self._device, after_caller=True, before_caller=False):
            buffer = torch.empty(len(share), dtype=torch.uint8, device=self._device)
            window = _Window(blocks, buffer, gpu.SideCopies("out"))
            self._in_flight.append(window)
            copy_all(self._parts(buffer, data), self._device)
            with window.copy.on(self._device, after_caller=True, before_caller=False):
                gpu.copy(self._slot[data.start : data.stop], buffer[: len(data)])
        # The tail may wait for a watched cache's digests, so it comes once the copy is on its way.
        self._tail.write(self._target, share)
        if self._kernels:
            with self._work.on(self._device, after_caller=False, before_caller=False):
                if data.stop < share.stop:
                    gpu.copy(buffer[len(data) :], self._slot[data.stop : share.stop])
                self._from_gpu[blocks.start] = self._kernels.hash(buffer, checksums.BLOCK_BYTES)

    def _parts(self, buffer: Any, data: range) -> Iterator[tuple[Any, Any]]:
        """Each part of the buffer, with what goes there: the GPU's values, and the slot's bytes between."""
        reached = data.start
        for source in overlapping(self._on_gpu, self._origin + data.start, self._origin + data.stop):
            dtype = whole_of(source.data).dtype
            for start, piece in pieces_within(source.data, source.offset - self._origin, data):
                if reached < start:
                    yield buffer[reached - data.start : start - data.start], self._slot[reached:start]
                reached = start + piece.nbytes
                yield (
                    tensor_view(buffer[start - data.start : reached - data.start], piece.shape, dtype),
                    piece,
                )
        if reached < data.stop:
            yield buffer[reached - data.start : len(data)], self._slot[reached : data.stop]

    def _await_oldest(self) -> None:
        self._in_flight[0].copy.wait()
        self._finish(self._in_flight.popleft().blocks)

    def _finish(self, blocks: range) -> None:
        for block in blocks:
            self._on_written(block)
        if self._hashed and blocks.start not in self._from_gpu:
            self._from_host[blocks.start] = block_checksums_on_threads(Span.of(self._target), blocks)

    def _read_gpu_checksums(self) -> dict[int, bytes]:
        if not self._kernels:
            return {}
        with self._work.on(self._device, after_caller=False, before_caller=False):
            results = self._kernels.read(list(self._from_gpu.values()))
        return dict(zip(self._from_gpu, results, strict=True))
