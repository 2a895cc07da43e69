"""Gets a payload here and checks it: inline, from the controller, lent, copied or pushed by a peer."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from msgspec.structs import replace

from disagg_transfer.canary.seal import check_identity
from disagg_transfer.daemon.borrowing import Borrowing
from disagg_transfer.daemon.checks import check_inline, check_slots
from disagg_transfer.daemon.context import Context
from disagg_transfer.daemon.grants import Grants, OpenGrant
from disagg_transfer.daemon.pools import Pool
from disagg_transfer.daemon.slots import Slot, Waiter, drop, hold
from disagg_transfer.daemon.staged import PAYLOAD_MISSING
from disagg_transfer.limits import MIB
from disagg_transfer.wire.common import Failure, Parcel, Violation
from disagg_transfer.wire.downloads import Download, Downloads
from disagg_transfer.wire.local import Refusal
from disagg_transfer.wire.peer import Outcome
from disagg_transfer.wire.worker import Retry

# Mooncake can fail one good write after it has refused bad ones, so a quick failure gets one free retry.
QUICK_FAILURE_S = 2.0
PAUSE_AFTER_FAILURE_S = 0.75
# A payload that has waited is checked again before use, but not so often that checking takes over 1%.
FRESH_FOR_S = 0.1
FRESH_BYTES_PER_S = 200 * MIB


@dataclass(eq=False, slots=True)
class Arrival:
    """One payload on its way in. Its owner hears `on_ready` after each check, or `on_failed` once."""

    payload: Parcel
    request_id: str
    token: bytes
    hop: int
    previous: int | None
    on_ready: Callable[[], None]
    on_failed: Callable[[Retry, Failure], None]
    is_probe: bool = False
    to_copy: bool = False  # out of the sender's pool, which is on this host
    slots: list[Slot] = field(default_factory=list)
    path: str = ""
    waiter: Waiter | None = None
    grant: OpenGrant | None = None
    download: Download | None = None
    granted_at: float = 0.0
    checked_at: float = 0.0
    checking: bool = False
    retried: bool = False
    closed: bool = False


class Inbound:
    def __init__(self, context: Context, pool: Pool, grants: Grants, borrowing: Borrowing) -> None:
        self._context, self._pool, self._grants, self._borrowing = context, pool, grants, borrowing
        self.downloads = Downloads(context.tell_controller)
        self.under_way: dict[Arrival, None] = {}
        self.waiting: dict[Arrival, None] = {}  # checked, in a slot, and not yet handed to a runner
        self._line: dict[Arrival, None] = {}
        self._paused: dict[Arrival, tuple[float, Callable[[], None]]] = {}
        self._admitting = False

    def start(self, arrival: Arrival, offer: int = 0) -> None:
        payload = arrival.payload
        if payload.data is not None:
            self._landed(arrival, "inline")
        elif offer and (grant := self._grants.claim(offer, payload)):
            self.under_way[arrival] = None
            arrival.slots, arrival.grant, arrival.granted_at = hold([grant.slot]), grant, self._context.now
            self._grants.follow(grant, partial(self._on_pushed, arrival))
        elif refusal := self._pool.refusal(payload.size):
            self._fail(arrival, "no", refusal)
        elif payload.origin and self._borrowing.may_reach(payload.origin):
            self._borrow(arrival)
        else:
            self._queue(arrival)

    def start_in(self, arrival: Arrival, slot: Slot) -> None:
        """Brings the payload to a slot of the caller's, whose hold passes to the arrival."""
        assert arrival.payload.origin
        arrival.retried, arrival.to_copy = True, self._borrowing.may_reach(arrival.payload.origin)
        self._on_slot(arrival, slot)

    def decline(self, payload: Parcel, offer: int) -> None:
        """The sender may be writing to the offered slot all the same."""
        if offer and (grant := self._grants.claim(offer, payload)):
            self._grants.follow(grant, None)

    def is_fresh(self, arrival: Arrival) -> bool:
        if not (arrival.slots and arrival.payload.seal):
            return True
        fresh_for_s = max(FRESH_FOR_S, arrival.payload.size / FRESH_BYTES_PER_S)
        return not arrival.checking and self._context.now <= arrival.checked_at + fresh_for_s

    def check_again(self, arrival: Arrival) -> None:
        if not arrival.checking and arrival.payload.seal:
            arrival.checking = True
            check_slots(
                self._context, arrival.payload.seal, arrival.slots, partial(self._on_checked, arrival)
            )

    def close(self, arrival: Arrival) -> None:
        """Its owner is done with it, at whatever stage it is."""
        arrival.closed = True
        if arrival.payload.data is not None:
            return
        for stage in (self._line, self._paused, self.waiting):
            stage.pop(arrival, None)
        if arrival.grant:
            self._grants.follow(arrival.grant, None)
        if arrival.download:
            self.downloads.cancel(arrival.download)
        if arrival.waiter:
            arrival.waiter.cancel()
        self._drop_slots(arrival)
        self._end_turn(arrival)

    def on_controller_lost(self) -> None:
        self.downloads = Downloads(self._context.tell_controller)

    def tick(self) -> None:
        for arrival, (until, resume) in list(self._paused.items()):
            if until <= self._context.now and arrival in self._paused:
                del self._paused[arrival]
                resume()

    def _borrow(self, arrival: Arrival) -> None:
        payload, then = arrival.payload, partial(self._on_borrowed, arrival)
        assert payload.origin
        self._borrowing.borrow(payload.origin, payload.ticket, then, to_copy=arrival.to_copy)

    def _on_borrowed(self, arrival: Arrival, lent: list[Slot] | Refusal) -> None:
        if not isinstance(lent, str):
            if arrival.closed:
                drop(lent)
            elif arrival.to_copy:
                self._context.copy(lent, arrival.slots[0], partial(self._on_copied, arrival))
                drop(lent)
            else:
                arrival.slots = lent
                self._landed(arrival, "same_host")
        elif arrival.closed:
            return
        elif lent == "missing":
            assert arrival.payload.origin
            reason = f"the loan from {arrival.payload.origin.worker} failed: {PAYLOAD_MISSING}"
            self._fail(arrival, "start_over", Failure("failed", reason, kind="transfer"))
        else:
            arrival.to_copy = lent == "crowded"
            if arrival.slots:
                self._on_slot(arrival, arrival.slots[0])
            else:
                self._queue(arrival)

    def _on_copied(self, arrival: Arrival) -> None:
        if not arrival.closed:
            self._landed(arrival, "same_host")

    def _queue(self, arrival: Arrival) -> None:
        self._line[arrival] = None
        self._admit()

    def _admit(self) -> None:
        if self._admitting:
            return
        self._admitting = True
        while self._line and len(self.under_way) < self._context.config.transfer.max_receives:
            arrival = next(iter(self._line))
            del self._line[arrival]
            self.under_way[arrival] = None
            arrival.waiter = Waiter(arrival.payload.size, partial(self._on_slot, arrival))
            self._pool.reserve(arrival.waiter)
        self._admitting = False

    def _end_turn(self, arrival: Arrival) -> None:
        self.under_way.pop(arrival, None)
        self._admit()

    def _on_slot(self, arrival: Arrival, slot: Slot | Failure) -> None:
        context, payload = self._context, arrival.payload
        arrival.waiter = None
        if isinstance(slot, Failure):
            self._fail(arrival, "charged", Failure("failed", slot.message, kind="transfer"))
            return
        arrival.slots = [slot]
        if arrival.to_copy:
            self._borrow(arrival)
            return
        if payload.origin:
            decoy = self._decoy(arrival)
            arrival.granted_at = context.now
            arrival.grant = self._grants.ask(payload, decoy or slot, partial(self._on_pushed, arrival))
            drop([decoy] if decoy else [])
            return

        def write(offset: int, data: bytes) -> None:
            context.memory[slot.segment].write(slot.offset + offset, data)

        arrival.download = Download(
            payload.ticket, payload.size, write, partial(self._on_downloaded, arrival)
        )
        self.downloads.start(arrival.download)

    def _decoy(self, arrival: Arrival) -> Slot | None:
        perturber = self._context.perturber
        if "wrong_slot" not in perturber.kinds or arrival.is_probe:
            return None
        decoy = self._pool.reserve_now(arrival.payload.size)
        if decoy and not perturber.strikes("wrong_slot", arrival.request_id):
            drop([decoy])
            return None
        return decoy

    def _on_downloaded(self, arrival: Arrival, whole: bool) -> None:
        arrival.download = None
        if whole:
            self._landed(arrival, "controller")
        else:
            self._fail(
                arrival, "free", Failure("failed", "the controller no longer has the input", "transfer")
            )

    def _on_pushed(self, arrival: Arrival, outcome: Outcome, reason: str) -> None:
        context, origin = self._context, arrival.payload.origin
        assert origin
        arrival.grant = None
        if outcome == "written":
            self._landed(arrival, context.transport)
            return
        failure = Failure("failed", f"the push from {origin.worker} failed: {reason}", kind="transfer")
        if outcome == "missing":
            self._fail(arrival, "start_over", failure)
            return
        # The pause also lets the controller be first to act if the sender has died.
        free_retry = not arrival.retried and context.now < arrival.granted_at + QUICK_FAILURE_S
        arrival.retried = True
        resume = (
            partial(self._queue, arrival) if free_retry else partial(self._fail, arrival, "charged", failure)
        )
        self._paused[arrival] = context.now + PAUSE_AFTER_FAILURE_S, resume
        self._drop_slots(arrival)
        self._end_turn(arrival)

    def _landed(self, arrival: Arrival, path: str) -> None:
        context, payload, seal = self._context, arrival.payload, arrival.payload.seal
        counters, arrival.path = context.counters, path
        counters.arrivals += 1
        counters.received_bytes[path] = counters.received_bytes.get(path, 0) + payload.size
        violation = None
        if arrival.slots:
            slot = arrival.slots[0]
            if not arrival.is_probe and context.perturber.strikes("after_arrival", arrival.request_id):
                context.perturber.flip_byte(context.memory[slot.segment], slot.offset, slot.size)
            violation = context.check_guards(slot)
        if seal:
            violation = violation or check_identity(
                seal, payload.size, arrival.token, arrival.hop, arrival.previous
            )
        elif context.canary_on and arrival.hop:  # only a client may leave its payload unsealed
            violation = Violation("seal", expected="a seal", found="none")
        if violation or not seal:
            self._on_checked(arrival, violation)
        elif payload.data is not None:
            self._on_checked(arrival, check_inline(context, seal, payload.data))
        else:
            self.check_again(arrival)
        if payload.data is None:
            self._end_turn(arrival)

    def _on_checked(self, arrival: Arrival, violation: Violation | None) -> None:
        context, origin = self._context, arrival.payload.origin
        arrival.checking, arrival.checked_at = False, context.now
        if violation:
            context.record(violation, arrival.request_id, origin.worker if origin else "the controller")
        if arrival.closed:
            return
        if violation and (context.config.canary.mode == "raise" or arrival.is_probe):
            self._fail(arrival, "charged", Failure("failed", str(violation), kind="corrupt"))
            return
        if violation:
            arrival.payload = replace(arrival.payload, seal=None)  # recorded once is enough
        if arrival.slots:
            self.waiting[arrival] = None
        arrival.on_ready()

    def _fail(self, arrival: Arrival, retry: Retry, failure: Failure) -> None:
        self.close(arrival)
        arrival.on_failed(retry, failure)

    def _drop_slots(self, arrival: Arrival) -> None:
        slots, arrival.slots = arrival.slots, []
        drop(slots)
