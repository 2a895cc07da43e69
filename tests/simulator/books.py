"""What must be true of a daemon after every step, and once all work is over."""

from collections import Counter


def check(daemon):
    core, transfer = daemon.core, daemon.config.transfer
    assert daemon.world.damages or not core.counters.violations
    assert len(core.pushes.counted) <= transfer.max_sends
    assert len(core.inbound.under_way) <= transfer.max_receives + daemon.advance_slots
    for runners in core.sets.by_id.values():
        assert len(runners.batches.open) <= max(daemon.role.concurrency, daemon.role.batch or 1)
    assert 0 <= core.overflow.used_bytes <= daemon.role.overflow_bytes
    assert sum(spare.size for spare in core.overflow.spares) <= daemon.role.overflow_bytes
    for pool in (core.send_pool, core.receive_pool):
        assert not (pool.blocks or pool.allocator.used_bytes) or pool.audit() is None
    memory_bytes = daemon.role.send_pool_bytes + daemon.role.overflow_bytes
    assert 0 <= core.streams.unread_inline_bytes + core.streams.kept_bytes <= 3 * memory_bytes
    granted = {grant.window + grant.slot.offset for grant in core.grants.open.values() if grant.window}
    assert daemon.memory.exposed.keys() == granted, "peers can reach other than what is granted"
    in_use = [grant.slot for grant in (*core.grants.open.values(), *core.grants.quarantined)]
    for user in (
        *core.chunks.by_ticket.values(),
        *core.leases.held.values(),
        *core.inbound.under_way,
        *core.inbound.waiting,
        *(each for each in core.inbound.expected.values() if each not in core.inbound.under_way),
    ):
        in_use += user.slots
    for slots in core.lending.loans.values():
        in_use += slots
    for slot, users in Counter(in_use).items() if in_use else ():
        assert slot.holds >= users, "a slot has fewer holds than users"


def check_empty(daemon):
    core, usage = daemon.core, daemon.core.report().usage
    assert not usage.used_bytes and not usage.quarantined_bytes, f"{daemon.name} leaked: {usage}"
    assert not usage.kept_bytes and not usage.lent_bytes, f"{daemon.name} leaked: {usage}"
    leftovers = {
        "jobs": core.jobs.by_id or core.jobs.stale_count or core.has_work,
        "runners": len(core.sets.by_id) != 1,
        "arrivals": core.inbound.under_way or core.inbound.waiting or core.checks.hashing,
        "commands": core.outbox.awaited or core.pushes.open or core.pushes.counted,
        "head starts": core.inbound.expected,
        "chunks": core.chunks.by_ticket,
        "streams": core.streams.by_job or core.streams.by_ticket or core.room.writers or core.room.waiting,
        "streams' memory": core.streams.unread_inline_bytes or core.streams.kept_bytes,
        "readers": core.inflows.open
        or core.inflows.ahead_bytes
        or core.reading.readers
        or core.inbound.unplaced,
        "leases": core.leases.held or core.lending.loans,
        "direct transfers": core.sends.open or core.deliveries.open or core.deliveries.receives,
        "waiters": core.send_pool.line or core.receive_pool.line or core.reservations.waiting,
    }
    assert not [name for name, left in leftovers.items() if left], f"{daemon.name} leaked: {leftovers}"
    assert len(daemon.memory.windows) == 2 + len(core.overflow.spares)
    assert len(core.grants.open) in (0, daemon.advance_slots), "advance slots were lost"
