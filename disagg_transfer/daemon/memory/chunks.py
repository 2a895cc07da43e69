"""The chunks that wait in the send pool for their followers, and then stay as a cache."""

from disagg_transfer.daemon.memory.slots import Payload, drop
from disagg_transfer.daemon.outbox import Event, Outbox
from disagg_transfer.wire.worker import Checked


class Chunk(Payload):
    ticket: bytes  # secret: knowing it is the right to have the chunk
    in_doubt: bool = False  # it is not sent again before a check has ended
    dropped: bool = False


class Chunks:
    def __init__(self, outbox: Outbox) -> None:
        self._outbox = outbox
        self.by_ticket: dict[bytes, Chunk] = {}
        self.cached: dict[bytes, Chunk] = {}  # those that may be evicted, oldest first

    @property
    def all_delivered(self) -> bool:
        return len(self.by_ticket) == len(self.cached)

    def remove(self, ticket: bytes) -> None:
        if chunk := self.by_ticket.pop(ticket, None):
            self.cached.pop(ticket, None)
            chunk.dropped = True
            self._outbox.post(Event("changed", chunk))
            drop(chunk.slots)

    def lose(self, ticket: bytes) -> None:
        """Removes one that the controller counts as a copy."""
        self._outbox.tell_controller(Checked(ticket, intact=False))
        self.remove(ticket)

    def clear(self) -> None:
        for ticket in list(self.by_ticket):
            self.remove(ticket)

    def evict(self) -> bool:
        """Drops one whose room that frees, if there is one."""
        for chunk in self.cached.values():
            if any(slot.holds == 1 for slot in chunk.slots):
                self.lose(chunk.ticket)
                return True
        return False
