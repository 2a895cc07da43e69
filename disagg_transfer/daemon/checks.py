"""Sealing a payload that a runner has written, and checking one against its seal."""

from collections.abc import Callable

from disagg_transfer.canary.checksums import bytes_read, inline_checksum, is_sampled, matches
from disagg_transfer.canary.seal import explain_mismatch, signed
from disagg_transfer.daemon.context import Context
from disagg_transfer.daemon.slots import Slot, total_size
from disagg_transfer.pool.segment import Span
from disagg_transfer.wire.common import Seal, Violation
from disagg_transfer.wire.local import Output


def seal_output(
    context: Context, output: Output, slots: list[Slot], blank: Seal, then: Callable[[Seal | None], None]
) -> None:
    """Fills in a seal that so far says only whose the payload is."""
    if not context.canary_on:
        then(None)
        return
    size = total_size(slots) if output.data is None else len(output.data)
    blank.stamp, blank.sampled = output.stamp, is_sampled(context.config.canary.checksum, size)

    def hashed(checksums: bytes) -> None:
        blank.checksums = checksums
        then(signed(blank, size))

    if output.checksums is not None:
        hashed(output.checksums)
    elif output.data is not None:
        hashed(inline_checksum(output.data))
    else:
        context.hash(slots, blank.sampled, hashed)


def check_inline(context: Context, seal: Seal, data: bytes) -> Violation | None:
    _count(context, len(data))
    checksums = inline_checksum(data)
    return None if checksums == seal.checksums else explain_mismatch(seal, Span.of(data), checksums)


def check_slots(
    context: Context, seal: Seal, slots: list[Slot], then: Callable[[Violation | None], None]
) -> None:
    def hashed(checksums: bytes) -> None:
        span, intact = context.span(slots), matches(checksums, seal.checksums)
        _count(context, bytes_read(span, seal.sampled) if intact else 0)
        then(None if intact else explain_mismatch(seal, span, checksums))

    context.hash(slots, seal.sampled, hashed)


def _count(context: Context, size: int) -> None:
    context.counters.checks += 1
    context.counters.verified_bytes += size
