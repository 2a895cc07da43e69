"""A runner's `send`. This daemon alone decides whether the payload counts as delivered.

The receiver holds a checked copy back until it hears the Verdict. So a `send` that has timed out never
answers a `receive`, and one that has returned has been kept.
"""

from dataclasses import dataclass

from xxhash import xxh3_128_digest

from disagg_transfer.config.values import format_size
from disagg_transfer.daemon.checks import seal_output
from disagg_transfer.daemon.context import Context
from disagg_transfer.daemon.layout import footprint
from disagg_transfer.daemon.leases import Leases
from disagg_transfer.daemon.slots import Slot, total_size
from disagg_transfer.daemon.staged import Stage
from disagg_transfer.errors import ProtocolError
from disagg_transfer.wire.common import Failure, Seal
from disagg_transfer.wire.local import Abandon, Answer, Send
from disagg_transfer.wire.worker import Forward, Landed, Settled, Verdict

_ABANDONED = Failure("cancelled", "nobody waits for this transfer")


def token_of(key: str | None) -> bytes:
    return b"probe" if key is None else xxh3_128_digest(key.encode())


@dataclass(eq=False, slots=True)
class _Send:
    link: int
    call: int
    deadline: float | None  # None once the receiver has been told to keep it
    ticket: bytes = b""


class DirectSends:
    def __init__(self, context: Context, leases: Leases, stage: Stage) -> None:
        self._context, self._leases, self._stage = context, leases, stage
        self.open: dict[int, _Send] = {}  # by errand

    @property
    def deadlines(self) -> list[float]:
        return [send.deadline for send in self.open.values() if send.deadline is not None]

    def on_send(self, link: int, send: Send) -> None:
        context, output, errand = self._context, send.output, self._context.new_id()
        if (output.data is None) != bool(output.leases):
            raise ProtocolError("a direct transfer has no payload")
        slots = self._leases.written(link, output.leases)
        if send.worker == context.origin.worker and not self._fits_twice(slots):
            budget = format_size(context.role.overflow_bytes)
            reason = f"a payload that a worker sends to itself must fit overflow ({budget}) twice"
            context.to_links.append((link, Answer(send.call, failure=Failure("payload", reason))))
            return
        record = self.open[errand] = _Send(link, send.call, context.now + send.timeout_s)

        def sealed(seal: Seal | None) -> None:
            if not context.registered:
                self.on_settled(Settled(errand, Failure("unreachable", "the controller is not connected")))
            elif errand in self.open:
                payload = self._stage.add(slots, output.data, seal, send.key)
                record.ticket = payload.ticket
                context.tell_controller(Forward(errand, send.worker, send.key, payload, send.timeout_s))

        seal_output(context, output, slots, Seal(token_of(send.key), 0, 1, 0), sealed)

    def on_landed(self, landed: Landed) -> None:
        self.expire()
        if send := self.open.get(landed.errand):
            send.deadline = None
            self._context.tell_controller(Verdict(landed.errand, keep=True))

    def on_settled(self, settled: Settled) -> None:
        if send := self.open.pop(settled.errand, None):
            self._stage.remove(send.ticket)
            self._context.to_links.append((send.link, Answer(send.call, failure=settled.failure)))

    def on_abandon(self, link: int, abandon: Abandon) -> None:
        for errand, send in list(self.open.items()):
            if (send.link, send.call) == (link, abandon.call):
                self._withdraw(errand, _ABANDONED)

    def on_closed(self, link: int) -> None:
        for errand, send in list(self.open.items()):
            if send.link == link:
                self._withdraw(errand, _ABANDONED)

    def on_controller_lost(self) -> None:
        for errand in list(self.open):
            self._withdraw(errand, Failure("unreachable", "the connection to the controller was lost"))

    def expire(self) -> None:
        for errand, send in list(self.open.items()):
            if send.deadline is not None and send.deadline <= self._context.now:
                self._withdraw(errand, Failure("timed_out", "the payload was not delivered in time"))

    def _withdraw(self, errand: int, failure: Failure) -> None:
        self._context.tell_controller(Verdict(errand, keep=False))
        self.on_settled(Settled(errand, failure))

    def _fits_twice(self, slots: list[Slot]) -> bool:
        """Otherwise the copy would wait for the budget that its own source holds."""
        size, role = total_size(slots), self._context.role
        overflows_both = any(slot.temporary for slot in slots) and footprint(size) > role.receive_pool_bytes
        return not overflows_both or 2 * size <= role.overflow_bytes
