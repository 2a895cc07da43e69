"""Turns values into a payload in three steps: check, lay out, write."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from disagg_transfer.errors import PayloadError
from disagg_transfer.payload.adoption import adopt
from disagg_transfer.payload.counting import too_much_structure
from disagg_transfer.payload.downloads import Download
from disagg_transfer.payload.footprints import Footprint
from disagg_transfer.payload.format import ALIGNMENT, FOOTER
from disagg_transfer.payload.page_digests import DigestsOf, PageDigests
from disagg_transfer.payload.runs import encode_manifest
from disagg_transfer.payload.selection import whole_of
from disagg_transfer.payload.shards import describe_shards, place_shards
from disagg_transfer.payload.sources import Source, overlapping, twins_among
from disagg_transfer.payload.staging import (
    Digest,
    Tail,
    can_be_shared,
    is_on_gpu,
    stage_on_device,
    stage_on_host,
    zero_padding,
)
from disagg_transfer.payload.walk import Walk
from disagg_transfer.system.limits import MANIFEST_BYTES, REPEATED_BYTES, SMALL_VALUE_BYTES


class Packer:
    """One rank's view of a payload: the adopted buffers, then its own part.

    `empties` are the (address, size) of buffers in the send pool. `adopted` has the indices of
    those that became parts, in order; their bytes are final once the Packer exists. `pieces`
    describes this rank's Shards to the other ranks. The values must not change before `write`.

    `wrappers` counts the outer levels that are ours: they are no nesting, and errors leave them out.
    `root` is what errors call the payload. `for_pool` says that a pool will vouch for the size, so that
    nothing needs to know where each value lies. `digests_of` is called once, for all Pages. With `tied`,
    tensors that are the very same memory are written once, which only a reader that is told so accepts.
    """

    def __init__(
        self,
        values: Mapping[str, Any] | None,
        *,
        empties: Sequence[tuple[int, int]] = (),
        shards_only: bool = False,
        wrappers: int = 0,
        root: str = "payload",
        for_pool: bool = False,
        digests_of: DigestsOf | None = None,
        tied: bool = False,
    ) -> None:
        walk = Walk(wrappers, gathers=for_pool and not empties)
        self._tree = walk.run(values, shards_only, root)
        self._digests = PageDigests(walk, digests_of) if digests_of else None
        self._root = root
        self._shards_only = shards_only
        self._shards = walk.shards
        self._unplaced = walk.sources
        self._twins: dict[Source, Source] = {}  # each with the source whose bytes it shares
        if tied:
            self._twins = twins_among(walk.sources)
            self._unplaced = [source for source in walk.sources if source not in self._twins]
        self.pieces = describe_shards(walk.shards) if walk.shards else b""
        self.adopted: list[int] = []
        self._in_place: list[Source] = []
        self._origin = 0
        self._size: int | None = None
        self._has_other_writers = False  # other ranks, which fill their windows of the same slot
        if empties:
            shard_sources = [shard.source for shard in walk.shards]
            self.adopted, self._in_place, self._origin = adopt(walk.sources, shard_sources, empties)
            in_place = set(self._in_place)
            self._unplaced = [source for source in walk.sources if source not in in_place]

    def lay_out(self, pieces_by_rank: Sequence[bytes] | None = None, rank: int = 0) -> int:
        """Returns the size of the own part, or with `shards_only` of the sharded tensors at its start."""
        offset = self._origin
        self._written = self._unplaced
        if self._shards or pieces_by_rank:
            sharded, offset = place_shards(self._shards, pieces_by_rank or [self.pieces], rank, offset)
            self._written = sharded + self._unplaced
        self._has_other_writers = self._shards_only or bool(self._shards and len(pieces_by_rank or ()) > 1)
        if self._shards_only:
            self._size = offset
            return offset
        for source in self._unplaced:
            source.offset = offset
            offset += source.size + -source.size % ALIGNMENT
        for twin, original in self._twins.items():
            twin.offset = original.offset
        self._manifest = encode_manifest(self._tree)
        if len(self._manifest) > MANIFEST_BYTES:
            raise PayloadError(f"{self._root}: {too_much_structure()}")
        self._size = offset - self._origin + len(self._manifest) + FOOTER.size
        return self._size

    def can_be_shared(self) -> bool:
        """Whether several threads may each `write` a share of a memoryview. Ask after `lay_out`."""
        return not self._has_other_writers and can_be_shared(self._written)

    def can_be_downloaded(self) -> bool:
        """Whether it has bytes on a GPU, and is all this rank's to write. Ask after `lay_out`."""
        return not self._has_other_writers and any(map(is_on_gpu, self._written))

    def download(
        self, target: memoryview, stamp: int, *, hashed: bool, on_written: Callable[[int], None]
    ) -> bytes:
        """Fills the own part as `write` does. Returns the checksums of its blocks, if `hashed`."""
        self._size_that_fits(target)
        tail = self._tail(stamp)
        return Download(target, self._origin, self._written, tail, hashed=hashed, on_written=on_written).run()

    def write(
        self, target: Any, stamp: int, digest: Digest | None = None, share: range | None = None
    ) -> None:
        """Fills the own part, a memoryview or a uint8 tensor, and passes its bytes to `digest` in order."""
        size = self._size_that_fits(target)
        if share is not None:
            self._write_share(target, stamp, digest, share)
            return
        tail = None if self._shards_only else self._tail(stamp)
        if type(target) is not memoryview:
            if digest is not None:
                raise ValueError("a part in a tensor cannot be hashed while it is written")
            stage_on_device(target, self._origin, self._written, tail)
        elif size:
            if tail:
                target[size - tail.size :] = tail.make()
                zero_padding(target, self._origin, self._written)
            stage_on_host(target, self._origin, self._written, digest)

    def size_without_pool(self) -> int:
        """Lays it out for memory that has yet to be allocated, and refuses a size that would swamp that."""
        size = self.lay_out() if self._size is None else self._size
        # No pool has vouched for this size, and a client learns the controller's limit only later.
        if size > REPEATED_BYTES and size > REPEATED_BYTES + _memory_behind(self._written):
            raise PayloadError(
                f"{self._root}: it takes {size} bytes, more than {REPEATED_BYTES} of which "
                "repeat the same memory: send each tensor or string once, and unexpanded"
            )
        return size

    def to_bytes(self, stamp: int) -> bytearray | memoryview:
        """The whole payload of a single rank, with copies of any adopted buffers."""
        size = self.size_without_pool()
        tail = self._tail(stamp).make()
        payload: bytearray | memoryview
        if self._origin + size <= SMALL_VALUE_BYTES:
            payload = bytearray(self._origin + size)
            payload[-len(tail) :] = tail
        else:  # a bytearray would hold the GIL while it touches every page
            array = np.zeros(self._origin + size, np.uint8)
            array[-len(tail) :] = np.frombuffer(tail, np.uint8)
            payload = array.data
        stage_on_host(memoryview(payload), origin=0, sources=self._in_place + self._written, digest=None)
        return payload

    def _size_that_fits(self, target: Any) -> int:
        size = self.lay_out() if self._size is None else self._size
        if len(target) < size or (len(target) > size and not self._shards_only):
            raise ValueError(f"the part takes {size} bytes, and its target has {len(target)}")
        return size

    def _write_share(self, target: memoryview, stamp: int, digest: Digest | None, share: range) -> None:
        origin = self._origin
        sources = overlapping(self._written, origin + share.start, origin + share.stop)
        zero_padding(target, origin, sources)
        self._tail(stamp).write(target, share)
        stage_on_host(target, origin, sources, digest, share)

    def _tail(self, stamp: int) -> Tail:
        return Tail(len(self._manifest) + FOOTER.size, partial(self._make_tail, stamp))

    def _make_tail(self, stamp: int) -> bytes:
        manifest = self._manifest
        if self._digests:
            self._digests.fill_in()
            manifest = encode_manifest(self._tree)
            assert len(manifest) == len(self._manifest), "digests are not as long as was said"
        return b"".join((manifest, FOOTER.pack(len(manifest), stamp)))  # `+` holds the GIL


def _memory_behind(sources: Sequence[Source]) -> int:
    """How many distinct bytes of memory the sources span."""
    bounds = {Footprint.of(whole_of(source.data)).bounds() for source in sources if source.size}
    total = 0
    reached = 0
    for start, stop in sorted(bounds):
        total += max(stop - max(start, reached), 0)
        reached = max(reached, stop)
    return total
