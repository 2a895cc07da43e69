"""Seals. A seal travels on the control links, apart from the bytes that it vouches for.

It names the request, hop and attempt, holds the checksums, and is chained by `previous` to the seal
of the payload that the job was given. The stamp is also written into the payload's last bytes, which
tells another job's payload from a damaged one.
"""

from xxhash import xxh3_64_intdigest

from disagg_transfer.canary.checksums import BLOCK_BYTES, DIGEST_BYTES, checksums_of, matches
from disagg_transfer.payload.format import FOOTER, Buffer
from disagg_transfer.pool.segment import Span
from disagg_transfer.wire.common import Seal, Violation, encode


def signed(seal: Seal, size: int) -> Seal:
    seal.digest = _digest(seal, size)
    return seal


def _digest(seal: Seal, size: int) -> int:
    return xxh3_64_intdigest(
        encode((seal.token, seal.hop, seal.attempt, seal.previous, seal.stamp, size, seal.checksums))
    )


def check_identity(seal: Seal, size: int, token: bytes, hop: int, previous: int | None) -> Violation | None:
    """Is this the seal of the payload that was expected? `previous` is None where it is not known."""
    if seal.token != token or seal.hop != hop:
        expected, found = f"{token[:16].hex()} hop {hop}", f"{seal.token[:16].hex()} hop {seal.hop}"
        return Violation("seal", expected=expected, found=found)
    if previous is not None and seal.previous != previous:
        return Violation("chain", expected=f"{previous:016x}", found=f"{seal.previous:016x}")
    if (digest := _digest(seal, size)) != seal.digest:
        return Violation("seal", expected=f"{seal.digest:016x}", found=f"{digest:016x}")
    return None


def check_whole(
    seal: Seal | None, data: Buffer, token: bytes, hop: int, checksums: bytes | None = None
) -> Violation | None:
    """For a client's input or result, in one piece, and perhaps hashed while it came."""
    if seal is None:
        return None
    if violation := check_identity(seal, len(data), token, hop, None):
        return violation
    span = Span.of(data)
    checksums = checksums or checksums_of(span, seal.sampled)
    return None if matches(checksums, seal.checksums) else explain_mismatch(seal, span, checksums)


def explain_mismatch(seal: Seal, span: Span, checksums: bytes) -> Violation:
    """What is wrong with a payload whose checksums are not its seal's."""
    if span.size >= FOOTER.size:
        _, stamp = FOOTER.unpack(span.read(span.size - FOOTER.size, FOOTER.size))
        if stamp != seal.stamp:
            offset = span.size - FOOTER.size
            return Violation("stale", offset=offset, expected=f"{seal.stamp:016x}", found=f"{stamp:016x}")
    for block, start in enumerate(range(0, max(len(checksums), len(seal.checksums)), DIGEST_BYTES)):
        expected, found = (digests[start : start + DIGEST_BYTES] for digests in (seal.checksums, checksums))
        if expected != found:
            return Violation(
                "checksum",
                offset=block * BLOCK_BYTES,
                expected=expected.hex(),
                found=found.hex() or "nothing",
            )
    raise ValueError("the checksums match")
