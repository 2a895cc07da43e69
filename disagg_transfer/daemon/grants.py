"""Grants of receive slots, and the fence that takes back those whose push was never confirmed.

A write that has failed can still land, however much later, and cannot be cancelled. So its slot is
quarantined. Mooncake knows the pool only by a window, a second mapping. The fence opens a new window,
lets the healthy pushes to the old one end, and retires it. Nothing can write the slot after that.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from disagg_transfer.canary.patterns import GUARD_BYTES
from disagg_transfer.daemon.commands import Conceal, Exit, Expose, OpenWindow, RetireWindow
from disagg_transfer.daemon.context import Context
from disagg_transfer.daemon.data_ports import DataPorts
from disagg_transfer.daemon.slots import Slot, drop, hold, pin
from disagg_transfer.limits import MIB
from disagg_transfer.wire.common import Parcel
from disagg_transfer.wire.peer import Destination, Grant, Knock, Outcome, Pushed, Pushing
from disagg_transfer.wire.worker import Offer, Rescind

log = logging.getLogger(__name__)

ABANDONED_SILENCE_S = 1.5
RETIRE_AFTER_S = 2.0
SLOWEST_HEALTHY_BYTES_PER_S = 200 * MIB

PushEnded = Callable[[Outcome, str], None]


@dataclass(eq=False, slots=True)
class OpenGrant:
    """Holds its slot until the push is known to be over, whether or not anyone still wants it."""

    slot: Slot
    payload: Parcel | None = None  # None while it is an offer that no job has claimed
    then: PushEnded | None = None
    id: int = 0
    window: int = 0  # 0 while there is none to grant, or its sender has not been let in
    knocking: bool = False
    heard_at: float = 0.0
    early: Pushed | None = None  # a push can end before its Assign has come


class Grants:
    def __init__(self, context: Context, ports: DataPorts) -> None:
        self._context, self._ports, self._segment = context, ports, context.receive_segment
        self.open: dict[int, OpenGrant] = {}
        self.quarantined: list[OpenGrant] = []
        self._fencing = False  # a window is being opened or retired
        self._old_window = 0
        self._retire_by = 0.0
        self._idle_offsets = list(context.layout.advance_offsets)
        self._offering = False
        self.claimed: set[Slot] = set()

    @property
    def quarantined_bytes(self) -> int:
        return sum(grant.slot.size for grant in self.quarantined)

    def ask(self, payload: Parcel, slot: Slot, then: PushEnded) -> OpenGrant:
        grant = OpenGrant(hold([slot])[0], payload, then)
        self._issue(grant)
        return grant

    def claim(self, offer: int, payload: Parcel) -> OpenGrant | None:
        """The offer that the controller gave this payload's sender, unless a fence has voided it."""
        grant = self.open.get(offer)
        if grant is None or grant.payload:
            return None
        context = self._context
        grant.payload, grant.heard_at, grant.slot.size = payload, context.now, payload.size
        context.guard(grant.slot)
        context.counters.advance_grants_used += 1
        self.claimed.add(grant.slot)
        return grant

    def follow(self, grant: OpenGrant, then: PushEnded | None) -> None:
        """Says who wants to know how a grant ends, if anyone does."""
        grant.then = then
        if grant.early:
            early, grant.early = grant.early, None
            self.on_pushed(early)

    def on_pushing(self, message: Pushing, host: str) -> None:
        if grant := self.open.get(message.grant):
            grant.heard_at = self._context.now
            if grant.knocking and grant.then and grant.payload and grant.payload.origin:
                grant.knocking = False
                self._ports.admit(grant.payload.origin.start_id, host)
                self._ports.open(partial(self._on_ports_open, grant, grant.id))

    def on_pushed(self, message: Pushed) -> None:
        grant = self.open.get(message.grant)
        if grant is None or (self._fencing and grant.window and grant.window == self._old_window):
            return  # it is granted again once the window is retired, at no cost to the request
        if grant.payload is None:
            grant.early = message
            return
        self._offering |= message.outcome == "written"
        self._end(grant, message.outcome, message.reason)
        self.offer()

    def offer(self) -> None:
        """Starts once a push has come this way, since a worker that only borrows has no use for it."""
        context = self._context
        while self._idle_offsets and self._offering and context.registered and context.windows[self._segment]:
            slot = Slot(
                self._segment, self._idle_offsets.pop(), context.layout.advance_bytes, self._offer_again
            )
            self._issue(OpenGrant(slot))

    def on_controller_lost(self) -> None:
        """It may have handed out any offer without our hearing of it."""
        for grant in list(self.open.values()):
            if grant.payload is None and grant.id in self.open:
                self._end(grant, "failed", "")

    def tick(self) -> None:
        context = self._context
        for grant in list(self.open.values()):
            if self._ports.opening:
                grant.heard_at = context.now
            # Longer than the controller waits, so that a dead sender costs the request no attempt.
            patience_s = context.worker_timeout_s + 1 if grant.then else ABANDONED_SILENCE_S
            if grant.payload and grant.id in self.open and context.now > grant.heard_at + patience_s:
                origin = grant.payload.origin
                self._end(grant, "failed", f"{origin and origin.address} did not confirm the push")
        self._advance_fence()

    def _issue(self, grant: OpenGrant) -> None:
        context, slot, origin = self._context, grant.slot, self._context.origin
        grant.id, grant.window, grant.heard_at = context.new_id(), context.windows[slot.segment], context.now
        self.open[grant.id] = grant
        payload, sender = grant.payload, grant.payload and grant.payload.origin
        grant.knocking = bool(sender and not self._ports.are_open_to(sender.start_id))
        if payload and sender and grant.knocking:
            grant.window = 0
            context.to_peers.append((sender.address, Knock(payload.ticket, grant.id, origin.address)))
        if not grant.window:
            return
        address = grant.window + slot.offset
        # With the guard behind it, so that an overrun is reported as what it is.
        size = min(slot.size + GUARD_BYTES, context.memory[slot.segment].size - slot.offset)
        context.access.append(Expose(address, size))
        destination = Destination(
            grant.id, origin.address, context.session, origin.start_id, address, slot.size
        )
        if payload and sender:
            context.to_peers.append((sender.address, Grant(payload.ticket, destination)))
        else:
            context.tell_controller(Offer(destination))

    def _on_ports_open(self, grant: OpenGrant, id: int, why_not: str) -> None:
        if id not in self.open:
            return
        if why_not or not grant.then:
            self._end(grant, "not_started", why_not)
        else:
            self._close(grant)
            self._issue(grant)

    def _close(self, grant: OpenGrant) -> None:
        del self.open[grant.id]
        if grant.window:
            self._context.access.append(Conceal(grant.window + grant.slot.offset))

    def _end(self, grant: OpenGrant, outcome: Outcome, reason: str) -> None:
        self._close(grant)
        unconfirmed = outcome == "failed" and bool(grant.window)
        grant.slot.unconfirmed |= unconfirmed
        if unconfirmed and not grant.slot.temporary:
            self.quarantined.append(grant)
            if self._context.role.pool_device != "cpu":
                pin([grant.slot], self._context.now)  # it cannot be fenced, so nobody should wait for it
        else:
            drop([grant.slot])
        if grant.then:
            grant.then(outcome, reason)
        self._advance_fence()

    def _offer_again(self, slot: Slot) -> None:
        """An offer can be read for as long as it stands, so it must hold nothing of its last request."""

        def cleared() -> None:
            self._idle_offsets.append(slot.offset)
            self.claimed.discard(slot)
            self.offer()

        self._context.record(self._context.check_guards(slot))
        self._context.clear(slot.segment, [(slot.offset, slot.offset + slot.size)], cleared)

    def _advance_fence(self) -> None:
        context = self._context
        if self._fencing or context.role.pool_device != "cpu":
            return
        if self._old_window:
            healthy = any(grant.then and grant.window == self._old_window for grant in self.open.values())
            if not healthy or context.now >= self._retire_by:
                self._fencing = True
                context.commands.append(RetireWindow(self._old_window, self._on_retired))
        elif self.quarantined or not context.windows[self._segment]:
            self._fencing = True
            context.commands.append(OpenWindow(self._segment, self._on_opened))

    def _on_opened(self, window: int | str) -> None:
        context, old = self._context, self._context.windows[self._segment]
        if isinstance(window, str):
            if not old:
                context.commands.append(Exit(f"the receive pool cannot be registered again: {window}"))
                return
            window = 0  # no room for two registrations, so grants pause until the old one is retired
        self._fencing, self._old_window, context.windows[self._segment] = False, old, window
        largest = max((grant.slot.size for grant in self.open.values() if grant.window == old), default=0)
        self._retire_by = context.now + RETIRE_AFTER_S + largest / SLOWEST_HEALTHY_BYTES_PER_S
        context.tell_controller(Rescind())
        if not old:
            self._issue_again(0)
        self._advance_fence()

    def _on_retired(self, _: None) -> None:
        old = self._old_window
        self._fencing, self._old_window = False, 0
        self._context.counters.fences += 1
        freed = [grant.slot for grant in self.quarantined if grant.window == old]
        self.quarantined = [grant for grant in self.quarantined if grant.window != old]
        log.info("fenced the receive pool, which reclaims %d slots", len(freed))
        self._issue_again(old)
        drop(freed)
        self._advance_fence()

    def _issue_again(self, window: int) -> None:
        stale = [grant for grant in self.open.values() if grant.window == window]
        for grant in stale:
            self._close(grant)
        for grant in stale:
            if grant.then:
                self._issue(grant)
            else:
                drop([grant.slot])
        self.offer()
