"""Pushes staged payloads to the slots that peers have granted, at most `max_sends` at once."""

import logging
from dataclasses import dataclass

from disagg_transfer.daemon.commands import Write
from disagg_transfer.daemon.context import Context
from disagg_transfer.daemon.data_ports import DataPorts
from disagg_transfer.daemon.pools import Pool
from disagg_transfer.daemon.slots import Slot, drop, hold, total_size
from disagg_transfer.daemon.staged import PAYLOAD_MISSING, Stage, Staged
from disagg_transfer.logs import about
from disagg_transfer.wire.peer import Destination, Grant, Knock, Outcome, Pushed, Pushing

log = logging.getLogger(__name__)

_OVERRUN_BYTES = 8


@dataclass(eq=False, slots=True)
class _Push:
    staged: Staged
    destination: Destination


class Pushes:
    def __init__(self, context: Context, pool: Pool, stage: Stage, ports: DataPorts) -> None:
        self._context, self._pool, self._stage, self._ports = context, pool, stage, ports
        self._line: dict[_Push, None] = {}
        self.running: dict[_Push, None] = {}
        # A push that nobody waits for any more is not counted, or one frozen peer could take every turn.
        self.counted: dict[_Push, None] = {}
        stage.watchers.append(self._on_change)

    def on_knock(self, knock: Knock) -> None:
        if self._stage.find(knock.ticket):
            self._context.to_peers.append((knock.reply_to, Pushing(knock.grant)))
            self._ports.open(lambda why_not: None)  # while the receiver opens its own
        else:
            self._context.to_peers.append((knock.reply_to, Pushed(knock.grant, "missing", PAYLOAD_MISSING)))

    def on_grant(self, grant: Grant, host: str = "") -> None:
        """`host` is where the receiver sent it from, unless it came through the controller."""
        staged = self._stage.find(grant.ticket)
        if staged and host and self._context.transport == "rdma":
            self._ports.admit(grant.destination.start_id, host)  # the receiver asks who is connecting
        if staged is None or total_size(staged.slots) != grant.destination.size:
            self._answer(grant.destination, "missing", PAYLOAD_MISSING)
        else:
            self._line[_Push(staged, grant.destination)] = None
            self._start_next()

    def give_up(self, ticket: bytes) -> None:
        self.counted = {push: None for push in self.counted if push.staged.ticket != ticket}
        self._start_next()

    def tick(self) -> None:
        for push in (*self._line, *self.counted):
            self._context.to_peers.append((push.destination.reply_to, Pushing(push.destination.grant)))

    def _on_change(self, staged: Staged) -> None:
        if staged.ticket in self._stage.payloads:
            self._start_next()
        elif self._line or self.counted:
            for push in [push for push in self._line if push.staged is staged]:
                del self._line[push]
                self._answer(push.destination, "missing", PAYLOAD_MISSING)
            self.give_up(staged.ticket)

    def _start_next(self) -> None:
        for push in list(self._line):
            if len(self.counted) >= self._context.config.transfer.max_sends:
                return
            if not push.staged.doubts:
                del self._line[push]
                self._start(push)

    def _start(self, push: _Push) -> None:
        context = self._context
        slots, size = self._what_to_write(push.staged)
        slots = hold(slots)
        ranges, written = [], 0
        for slot in slots:
            length = min(slot.size, size - written)
            ranges.append(
                (context.windows[slot.segment] + slot.offset, push.destination.address + written, length)
            )
            written += length
        if written < size:  # an overrun; what follows the slot is a guard too, which would hide it
            ranges.append((ranges[0][0], push.destination.address + written, size - written))

        def ended(result: tuple[Outcome, str]) -> None:
            del self.running[push]
            self.counted.pop(push, None)
            if result[0] != "written":
                log.warning("%s", result[1], extra=about(push.staged.request_id))
            for slot in slots:
                slot.unconfirmed |= result[0] == "failed"
            self._answer(push.destination, *result)
            drop(slots)
            self._pool.serve()  # a cached payload may have become evictable
            self._start_next()

        def write(why_not: str) -> None:
            if why_not:
                ended(("not_started", why_not))
            else:
                context.commands.append(Write(push.destination, ranges, ended))

        self.running[push] = self.counted[push] = None
        self._ports.open(write)

    def _what_to_write(self, staged: Staged) -> tuple[list[Slot], int]:
        """The payload's own slots and size, unless a perturbation strikes."""
        size, strikes = total_size(staged.slots), self._context.perturber.strikes
        if self._context.perturber.kinds and staged is not self._stage.sample:
            other = next((other for other in self._stage.payloads.values() if other is not staged), None)
            if other and strikes("swap", staged.request_id):
                return other.slots, min(size, total_size(other.slots))
            for kind, wrong_size in (
                ("drop", 0),
                ("truncate", size // 2),
                ("overrun", size + _OVERRUN_BYTES),
            ):
                if strikes(kind, staged.request_id):
                    return staged.slots, wrong_size
        return staged.slots, size

    def _answer(self, destination: Destination, outcome: Outcome, reason: str) -> None:
        self._context.to_peers.append((destination.reply_to, Pushed(destination.grant, outcome, reason)))
