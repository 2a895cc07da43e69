"""Pushes staged chunks to the slots that peers have granted, at most `max_sends` at once."""

import logging

from disagg_transfer.basics import Entity
from disagg_transfer.daemon.commands import Write
from disagg_transfer.daemon.identity import Identity
from disagg_transfer.daemon.memory.chunks import Chunk
from disagg_transfer.daemon.memory.pools import Pool
from disagg_transfer.daemon.memory.segments import Segments
from disagg_transfer.daemon.memory.slots import Slot, drop, hold, total_size
from disagg_transfer.daemon.outbox import Event, Outbox
from disagg_transfer.daemon.transfer.data_ports import DataPorts
from disagg_transfer.daemon.transfer.outputs import PAYLOAD_MISSING, Outputs
from disagg_transfer.logs import about
from disagg_transfer.wire.peer import Destination, Grant, Knock, Outcome, Pushed, Pushing

log = logging.getLogger(__name__)


class Push(Entity):
    chunk: Chunk
    destination: Destination
    held: list[Slot] = []


class Pushes:
    def __init__(
        self, me: Identity, pool: Pool, segments: Segments, outputs: Outputs, ports: DataPorts, outbox: Outbox
    ) -> None:
        self._max_sends, self._over_rdma = me.config.transfer.max_sends, me.transport == "rdma"
        self._pool, self._segments, self._outputs, self._ports, self._outbox = (
            pool,
            segments,
            outputs,
            ports,
            outbox,
        )
        self._line: dict[Push, None] = {}
        # A push that nobody waits for any more is not counted, or one frozen peer could take every turn.
        self.counted: dict[Push, None] = {}

    def on_knock(self, knock: Knock, host: str) -> None:
        if self._outputs.find(knock.ticket):
            self._outbox.to_peers.append((knock.reply_to, Pushing(knock.grant)))
            self._ports.open(None)  # while the receiver opens its own
        else:
            self._outbox.to_peers.append((knock.reply_to, Pushed(knock.grant, "missing", PAYLOAD_MISSING)))

    def on_grant(self, grant: Grant, host: str = "") -> None:
        """`host` is where the receiver sent it from, unless it came through the controller."""
        chunk = self._outputs.find(grant.ticket)
        if chunk and host and self._over_rdma:
            self._ports.admit(grant.destination.start_id, host)  # the receiver asks who is connecting
        if chunk is None or total_size(chunk.slots) != grant.destination.size:
            self._answer(grant.destination, "missing", PAYLOAD_MISSING)
        else:
            self._line[Push(chunk, grant.destination)] = None
            self._start_next()

    def on_changed(self, chunk: Chunk) -> None:
        if self._line or self.counted:
            self.give_up(chunk.ticket if chunk.dropped else b"")

    def give_up(self, ticket: bytes) -> None:
        self.counted = {push: None for push in self.counted if push.chunk.ticket != ticket}
        self._start_next()

    def tick(self) -> None:
        for push in (*self._line, *self.counted):
            self._outbox.to_peers.append((push.destination.reply_to, Pushing(push.destination.grant)))

    def on_ports_open(self, push: Push, why_not: str) -> None:
        if why_not:
            self.on_written(push, ("not_started", why_not))
            return
        ranges, address = [], push.destination.address
        for slot in push.held:
            ranges.append((self._segments.windows[slot.segment] + slot.offset, address, slot.size))
            address += slot.size
        self._outbox.start(Write(push.destination, ranges), Event("pushed", push))

    def on_written(self, push: Push, result: tuple[Outcome, str]) -> None:
        self.counted.pop(push, None)
        if result[0] != "written":
            log.warning("%s", result[1], extra=about(push.chunk.request_id))
        for slot in push.held:
            slot.unconfirmed |= result[0] == "failed"
        self._answer(push.destination, *result)
        drop(push.held)
        self._pool.serve()  # a cached chunk may have become evictable
        self._start_next()

    def _start_next(self) -> None:
        for push in list(self._line):
            if push.chunk.dropped:
                del self._line[push]
                self._answer(push.destination, "missing", PAYLOAD_MISSING)
            elif len(self.counted) < self._max_sends and not push.chunk.in_doubt:
                del self._line[push]
                push.held, self.counted[push] = hold(push.chunk.slots), None
                self._ports.open(push)

    def _answer(self, destination: Destination, outcome: Outcome, reason: str) -> None:
        self._outbox.to_peers.append((destination.reply_to, Pushed(destination.grant, outcome, reason)))
