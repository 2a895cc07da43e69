"""Launches the kernels on one device, which must be the current one, and on its current stream."""

import io
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from xxhash import xxh3_64_digest

from disagg_transfer.payload import gpu
from disagg_transfer.payload.kernels import rows, xxh3
from disagg_transfer.system.limits import GIB, MIB

# Each launch ends with a walk whose time is the same for any number of blocks. Every index fits 32 bits.
_LAUNCH_BYTES = GIB
_LOAD_BYTES = 16  # the width of the kernel's loads
_UNALIGNED_BYTES = 16 * MIB  # at most so much is copied at a time, to be aligned
_launching = threading.Lock()  # neither Triton's first launch nor its interpreter is made for threads


class Checksums(NamedTuple):
    """The checksums of some blocks, which the device may still be making."""

    digests: list[torch.Tensor]
    short_blocks: list[torch.Tensor]  # the last block, if it is too short for the kernels


class Kernels:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._constants = torch.frombuffer(bytearray(xxh3.CONSTANTS), dtype=torch.uint8).to(device)

    def hash(self, data: torch.Tensor, block_bytes: int) -> Checksums:
        """`data` is contiguous uint8. A last block of 240 bytes or less goes to the host with the digests."""
        assert block_bytes % xxh3.ROUND_BYTES == 0, "a round would straddle two blocks"
        short_blocks = []
        last_bytes = len(data) % block_bytes
        if 0 < last_bytes <= xxh3.LONGEST_SHORT_BYTES:
            short_blocks.append(data[-last_bytes:].clone())
            data = data[:-last_bytes]
        is_aligned = data.data_ptr() % _LOAD_BYTES == 0
        limit_bytes = _LAUNCH_BYTES if is_aligned else _UNALIGNED_BYTES
        step = max(limit_bytes // block_bytes, 1) * block_bytes
        digests = []
        for start in range(0, len(data), step):
            part = data[start : start + step]
            digests.append(self._hash_long_blocks(part if is_aligned else part.clone(), block_bytes))
        return Checksums(digests, short_blocks)

    def read(self, several: Sequence[Checksums]) -> list[bytes]:
        """Waits once for all. The stream that makes them must be current."""
        tensors = [tensor for each in several for tensor in (*each.digests, *each.short_blocks)]
        unread = io.BytesIO(gpu.downloaded(torch.cat(tensors)) if tensors else b"")
        results = []
        for each in several:
            digests = np.frombuffer(unread.read(sum(map(len, each.digests))), "<u8")
            checksums = digests.astype(">u8").tobytes()
            for block in each.short_blocks:
                checksums += xxh3_64_digest(unread.read(len(block)))
            results.append(checksums)
        return results

    def checksums_of(self, data: torch.Tensor, block_bytes: int) -> bytes:
        return self.read([self.hash(data, block_bytes)])[0]

    def copy_rows(self, row_bytes: int, inner: Any, outer: Any, layers: Any) -> None:
        """Each of the three is an int64 array of (target, source) pairs, as `rows` describes them."""
        pairs = np.concatenate([inner, outer, layers]).ravel()
        is_aligned = row_bytes % 8 == 0 and not (pairs & 7).any()
        word_bytes = 8 if is_aligned else 1
        row_words = row_bytes // word_bytes
        programs = _count_of(rows.WORDS_PER_PROGRAM, row_words * len(inner) * len(outer))
        header = np.array([row_words, len(inner), len(outer), programs], np.int64)
        table = gpu.uploaded(np.concatenate([header, pairs]), self.device)
        with _launching:
            rows.copy_rows[(programs * len(layers),)](table, word_bytes)

    def _hash_long_blocks(self, data: torch.Tensor, block_bytes: int) -> torch.Tensor:
        size = len(data)
        rounds = _count_of(xxh3.ROUND_BYTES, size)
        blocks = _count_of(block_bytes, size)
        sums = torch.empty(rounds * xxh3.LANES * 8, dtype=torch.uint8, device=self.device)
        digests = torch.empty(blocks * 8, dtype=torch.uint8, device=self.device)
        programs = _count_of(xxh3.ROUNDS_PER_PROGRAM, rounds)
        with _launching:
            xxh3.sum_rounds[(programs,)](data, self._constants, sums, size, block_bytes)
            xxh3.finish_blocks[(blocks,)](
                data, self._constants, sums, digests, size, block_bytes, num_warps=1
            )
        return digests


def _count_of(unit: int, total: int) -> int:
    return -(-total // unit)
