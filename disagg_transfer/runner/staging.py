"""Writes a payload where the daemon can send it from: into the message if it is small, or else a slot."""

from collections.abc import Sequence

from disagg_transfer.canary.checksums import inline_checksum, is_sampled, sampled_checksum
from disagg_transfer.payload import Packer
from disagg_transfer.pool.segment import Span
from disagg_transfer.runner import shares
from disagg_transfer.runner.mappings import Leased
from disagg_transfer.wire.local import Output


def inline_output(packer: Packer, stamp: int, checksum: str | None) -> Output:
    data = bytes(packer.to_bytes(stamp))
    return Output(stamp, data, checksums=inline_checksum(data) if checksum else None)


def slot_output(
    packer: Packer, stamp: int, checksum: str | None, slots: Sequence[Leased], place: int = 0
) -> Output:
    """`slots` are the adopted ones, then the lease whose slot `place` is to be written.

    Keep them until the message that names their leases is posted. What is not hashed here, the daemon hashes.
    """
    output, buffers = (
        Output(stamp, leases=[slot.lease.id for slot in slots], slot=place),
        [slot.to_write(place if slot is slots[-1] else 0) for slot in slots],
    )
    target = buffers[-1]
    if type(target) is not memoryview:
        checksum = None
    if is_sampled(checksum, sum(map(len, buffers))):
        shares.write(packer, target, stamp, hashed=False)
        output.checksums = sampled_checksum(Span.of(*buffers))
    elif checksum and not packer.adopted:
        output.checksums = shares.write(packer, target, stamp, hashed=True)
    else:
        shares.write(packer, target, stamp, hashed=False)
    return output
