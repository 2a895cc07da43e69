"""Writes and hashes a large payload on several threads, since one core keeps up with neither bus."""

import os
from collections.abc import Callable
from concurrent.futures import Future, wait
from queue import SimpleQueue
from threading import Thread
from typing import Any

from disagg_transfer.canary.checksums import BLOCK_BYTES, BlockHasher, block_checksums, block_count
from disagg_transfer.payload import Packer
from disagg_transfer.payload.format import Buffer
from disagg_transfer.pool.segment import Span

_THREADS = min(4, len(os.sched_getaffinity(0)))


def write(packer: Packer, target: Any, stamp: int, *, hashed: bool) -> bytes:
    """Returns the checksums of the blocks, if `hashed`."""

    def write_share(share: range | None) -> bytes:
        hasher = BlockHasher() if hashed else None
        packer.write(target, stamp, hasher.update if hasher else None, share)
        return hasher.checksums() if hasher else b""

    size, whole_blocks = len(target), len(target) // BLOCK_BYTES
    count = min(_THREADS, whole_blocks)
    if count < 2 or type(target) is not memoryview:
        return write_share(None)
    if not packer.can_be_shared():
        return _write_and_hash_behind(packer, target, stamp, count) if hashed else write_share(None)
    starts = [whole_blocks * index // count * BLOCK_BYTES for index in range(count)]
    first, *others = map(range, starts, [*starts[1:], size])
    results = [_beside(write_share, share) for share in others]
    try:
        checksums = write_share(first)
    finally:
        wait(results)
    return checksums + b"".join(result.result() for result in results)


def _write_and_hash_behind(packer: Packer, target: memoryview, stamp: int, count: int) -> bytes:
    """One thread writes, as it must from its own CUDA stream, and others hash each block that is whole."""
    whole, checksums, written = SimpleQueue[int | None](), [b""] * block_count(len(target)), 0

    def note(piece: Buffer) -> None:
        nonlocal written
        first, written = written // BLOCK_BYTES, written + len(piece)
        for block in range(first, written // BLOCK_BYTES if written < len(target) else len(checksums)):
            whole.put(block)

    def hash_blocks() -> None:
        while (block := whole.get()) is not None:
            checksums[block] = block_checksums(Span.of(target), range(block, block + 1))

    results = [_beside(hash_blocks) for _ in range(count)]
    try:
        packer.write(target, stamp, note)
    finally:
        for _ in results:
            whole.put(None)
        wait(results)
    for result in results:
        result.result()
    return b"".join(checksums)


def _beside(work: Callable[..., Any], *arguments: Any) -> Future[Any]:
    """Not in a pool, which refuses work once the main thread has returned. The work's view holds the slot."""
    result = Future[Any]()

    def run() -> None:
        try:
            result.set_result(work(*arguments))
        except Exception as error:
            result.set_exception(error)

    Thread(target=run, name="stage").start()
    return result
