"""What must be true of a daemon after every step, and once all work is over."""


def check(daemon):
    core, transfer = daemon.core, daemon.config.transfer
    assert not core.context.counters.violations
    assert len(core.pushes.counted) <= transfer.max_sends
    assert len(core.inbound.under_way) <= transfer.max_receives + len(core.context.layout.advance_offsets)
    assert len(core.jobs.open) <= daemon.role.concurrency
    assert 0 <= core.overflow.used_bytes <= daemon.role.overflow_bytes
    for pool in (core.send_pool, core.receive_pool):
        assert pool.audit() is None
    granted = {grant.window + grant.slot.offset for grant in core.grants.open.values() if grant.window}
    assert daemon.memory.exposed.keys() == granted, "peers can reach other than what is granted"
    in_use = [
        *(slot for staged in core.stage.payloads.values() for slot in staged.slots),
        *(slot for held in core.leases.held.values() for slot in held.slots),
        *(slot for slots in core.lending.loans.values() for slot in slots),
        *(slot for arrival in (*core.inbound.under_way, *core.inbound.waiting) for slot in arrival.slots),
        *(grant.slot for grant in (*core.grants.open.values(), *core.grants.quarantined)),
    ]
    for slot in in_use:
        assert slot.holds >= in_use.count(slot), "a slot has fewer holds than users"


def check_empty(daemon):
    core, usage = daemon.core, daemon.core.report().usage
    assert not usage.used_bytes and not usage.quarantined_bytes, f"{daemon.name} leaked: {usage}"
    assert not usage.kept_bytes and not usage.lent_bytes, f"{daemon.name} leaked: {usage}"
    leftovers = {
        "jobs": core.jobs.by_id or core.jobs.stale_count or core.batches.line or core.batches.flush,
        "arrivals": core.inbound.under_way or core.inbound.waiting or core.context.hashing,
        "pushes": core.pushes.running or core.stage.payloads,
        "leases": core.leases.held or core.lending.loans,
        "direct transfers": core.sends.open or core.deliveries.open or core.deliveries.receives,
        "waiters": core.send_pool.line or core.receive_pool.line or core.outputs.jobless,
    }
    assert not [name for name, left in leftovers.items() if left], f"{daemon.name} leaked: {leftovers}"
    assert len(daemon.memory.windows) == 2
    assert len(core.grants.open) in (0, len(core.context.layout.advance_offsets)), "advance slots were lost"
