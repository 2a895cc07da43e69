"""Payloads that wait in the send pool for the next worker, and then stay as a cache."""

from collections.abc import Callable
from dataclasses import dataclass

from disagg_transfer.daemon.checks import check_slots
from disagg_transfer.daemon.context import Context
from disagg_transfer.daemon.pools import Pool
from disagg_transfer.daemon.slots import Slot, drop, hold, total_size
from disagg_transfer.wire.common import Chunk, Fetch, Parcel, Seal, Violation
from disagg_transfer.wire.worker import Checked, Delivered, Keep

PAYLOAD_MISSING = "it no longer has the payload"


@dataclass(eq=False, slots=True)
class Staged:
    ticket: bytes  # secret: knowing it is the right to have the payload
    slots: list[Slot]
    seal: Seal | None
    request_id: str
    checked_at: float
    doubts: int = 0  # checks that must end before it is sent again


class Stage:
    def __init__(self, context: Context, pool: Pool, sample: Staged) -> None:
        self._context, self._pool, self.sample = context, pool, sample
        self.watchers: list[Callable[[Staged], None]] = []  # told when one is dropped, or no longer in doubt
        self.payloads: dict[bytes, Staged] = {}
        self.cached: dict[bytes, Staged] = {}  # those that may be evicted, oldest first
        pool.evict = self._evict

    @property
    def all_delivered(self) -> bool:
        return len(self.payloads) == len(self.cached)

    def find(self, ticket: bytes) -> Staged | None:
        return self.sample if ticket == self.sample.ticket else self.payloads.get(ticket)

    def add(self, slots: list[Slot], data: bytes | None, seal: Seal | None, request_id: str) -> Parcel:
        if data is not None:
            return Parcel(len(data), seal, data)
        context = self._context
        staged = Staged(context.random.randbytes(16), hold(slots), seal, request_id, context.now)
        self.payloads[staged.ticket] = staged
        if context.perturber.strikes("after_seal", request_id):
            context.perturber.flip_byte(context.memory[slots[0].segment], slots[0].offset, slots[0].size)
        return Parcel(total_size(slots), seal, ticket=staged.ticket)

    def remove(self, ticket: bytes) -> None:
        if staged := self.payloads.pop(ticket, None):
            self.cached.pop(ticket, None)
            self._tell_watchers(staged)
            drop(staged.slots)

    def clear(self) -> None:
        for ticket in list(self.payloads):
            self.remove(ticket)

    def on_delivered(self, message: Delivered) -> None:
        if staged := self.payloads.get(message.ticket):
            if any(slot.temporary for slot in staged.slots):
                self.remove(staged.ticket)
            else:
                self.cached[staged.ticket] = staged
                self._pool.serve()

    def on_keep(self, message: Keep) -> None:
        self.cached.pop(message.ticket, None)
        staged = self.payloads.get(message.ticket)
        if staged is None:
            self._context.tell_controller(Checked(message.ticket, intact=False))
        elif message.check:
            self.check(staged, in_doubt=True)

    def on_fetch(self, fetch: Fetch) -> None:
        staged = self.payloads.get(fetch.ticket)
        data = self._context.span(staged.slots).read(fetch.offset, fetch.size) if staged else b""
        self._context.tell_controller(Chunk(data))

    def check(self, staged: Staged, *, in_doubt: bool) -> None:
        context = self._context

        def checked(violation: Violation | None) -> None:
            staged.doubts -= in_doubt
            context.record(violation, staged.request_id)
            if violation and context.config.canary.mode == "raise":
                context.tell_controller(Checked(staged.ticket, intact=False))
                self.remove(staged.ticket)
            elif violation:
                staged.seal = None  # recorded once is enough
            elif in_doubt:
                context.tell_controller(Checked(staged.ticket, intact=True))
                self._tell_watchers(staged)

        if staged.seal:
            staged.doubts += in_doubt
            staged.checked_at = context.now
            check_slots(context, staged.seal, staged.slots, checked)

    def _tell_watchers(self, staged: Staged) -> None:
        for watcher in self.watchers:
            watcher(staged)

    def _evict(self) -> bool:
        for staged in self.cached.values():
            if any(slot.holds == 1 for slot in staged.slots):
                self.remove(staged.ticket)
                return True
        return False
