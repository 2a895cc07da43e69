"""Reading a payload in place, or copying it, in the pool of a daemon on this host.

The test for "this host" is whether that daemon's socket answers the payload's secret ticket with
its memory. The connection stands for the loans: runners get its descriptor too, so the lender sees
it close only when no process here can read the slots any more.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from disagg_transfer.daemon.commands import Reach, Unmap
from disagg_transfer.daemon.context import Context
from disagg_transfer.daemon.slots import Slot, hold
from disagg_transfer.daemon.staged import Stage
from disagg_transfer.wire.common import Origin
from disagg_transfer.wire.local import Borrow, Lent, Refusal, Return, Shared, Unshared

TRY_AGAIN_AFTER_S = 30.0

Borrowed = Callable[[list[Slot] | Refusal], None]


@dataclass(eq=False)
class _Lender:
    start_id: int
    link: int | None = None
    asked: dict[int, tuple[Borrow, Borrowed]] = field(default_factory=dict)  # by loan
    lasting: dict[int, bool] = field(default_factory=dict)  # its segments that are mapped here
    slots: int = 0
    gone: bool = False


class Borrowing:
    def __init__(self, context: Context, stage: Stage) -> None:
        self._context, self._stage = context, stage
        self._lenders: dict[int, _Lender] = {}  # by start id
        self.by_link: dict[int, _Lender] = {}
        self._out_of_reach: dict[int, float] = {}

    def may_reach(self, origin: Origin) -> bool:
        return self._context.shares_memory and origin.start_id not in self._out_of_reach

    def borrow(self, origin: Origin, ticket: bytes, then: Borrowed, *, to_copy: bool) -> None:
        context = self._context
        if origin.start_id == context.origin.start_id:  # a runner sends to its own worker
            staged = self._stage.find(ticket)
            then("missing" if staged is None else hold(staged.slots) if to_copy else "crowded")
            return
        lender = self._lenders.get(origin.start_id)
        if lender is None:
            lender = self._lenders[origin.start_id] = _Lender(origin.start_id)
            context.commands.append(Reach(origin, partial(self._on_reached, lender)))
        borrow = Borrow(context.new_id(), ticket, origin.start_id, to_copy)
        lender.asked[borrow.loan] = borrow, then
        if lender.link is not None:
            context.to_links.append((lender.link, borrow))

    def on_message(self, link: int, message: Shared | Unshared | Lent) -> None:
        lender = self.by_link[link]
        if isinstance(message, Shared):
            lender.lasting[message.segment] = message.lasting
        elif isinstance(message, Unshared):
            self._unmap(lender, message.segment)
        elif asked := lender.asked.pop(message.loan, None):
            asked[1](message.refusal or self._slots(lender, link, message))

    def on_closed(self, link: int) -> None:
        """The lender has died. Its memory lasts as long as it is mapped, so running jobs carry on."""
        self._give_up(self.by_link.pop(link))

    def tick(self) -> None:
        now = self._context.now
        self._out_of_reach = {start: until for start, until in self._out_of_reach.items() if until > now}

    def _on_reached(self, lender: _Lender, link: int | None) -> None:
        if link is None:
            self._give_up(lender)
            return
        lender.link, self.by_link[link] = link, lender
        self._context.to_links += [(link, borrow) for borrow, _ in lender.asked.values()]

    def _give_up(self, lender: _Lender) -> None:
        lender.gone = True
        del self._lenders[lender.start_id]
        self._out_of_reach[lender.start_id] = self._context.now + TRY_AGAIN_AFTER_S
        for _, then in lender.asked.values():
            then("push")
        self._unmap_if_unused(lender)

    def _slots(self, lender: _Lender, link: int, lent: Lent) -> list[Slot]:
        remaining = len(lent.extents)
        lender.slots += remaining

        def give_back(slot: Slot) -> None:
            nonlocal remaining
            remaining -= 1
            lender.slots -= 1
            if not remaining and not lender.gone:
                self._context.to_links.append((link, Return(lent.loan)))
            self._unmap_if_unused(lender)

        return [
            Slot(part.segment, part.offset, part.size, give_back, temporary=not lender.lasting[part.segment])
            for part in lent.extents
        ]

    def _unmap_if_unused(self, lender: _Lender) -> None:
        if lender.gone and not lender.slots:
            for segment in list(lender.lasting):
                self._unmap(lender, segment)

    def _unmap(self, lender: _Lender, segment: int) -> None:
        del lender.lasting[segment]
        self._context.unshare(segment)
        self._context.commands.append(Unmap(segment))
