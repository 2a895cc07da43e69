"""Lends staged payloads to daemons on this host. A loan ends by Return or with its link, never by time."""

from disagg_transfer.daemon.context import Context
from disagg_transfer.daemon.pools import Pool
from disagg_transfer.daemon.slots import Slot, drop, hold, pin, total_size, unpin
from disagg_transfer.daemon.staged import Stage, Staged
from disagg_transfer.wire.local import Borrow, Lent, Refusal, Return


class Lending:
    def __init__(self, context: Context, pool: Pool, stage: Stage) -> None:
        self._context, self._pool, self._stage = context, pool, stage
        self.loans: dict[tuple[int, int], list[Slot]] = {}  # by link and loan
        self.lent_bytes = self._lent_of_pool_bytes = 0
        self._copies: set[tuple[int, int]] = set()  # loans that end by themselves, and so are not counted
        self._deferred: list[tuple[int, Borrow]] = []  # until their payload is no longer in doubt
        stage.watchers.append(self._on_change)

    def on_borrow(self, link: int, borrow: Borrow) -> None:
        context, staged, loan = self._context, self._stage.find(borrow.ticket), (link, borrow.loan)
        refusal: Refusal | None = None
        if not context.shares_memory or borrow.start_id != context.origin.start_id or loan in self.loans:
            refusal = "push"
        elif staged and staged.doubts:
            self._deferred.append((link, borrow))
            return
        elif staged and not borrow.to_copy and self._would_crowd(staged):
            refusal = "crowded"
        if refusal or staged is None:
            context.to_links.append((link, Lent(borrow.loan, refusal=refusal or "missing")))
            return
        slots = self.loans[loan] = hold(staged.slots)
        pin(slots, context.now)
        if borrow.to_copy:
            self._copies.add(loan)
        else:
            self._count(slots, 1)
        for slot in slots:
            context.share(link, slot.segment, not slot.temporary)
        context.to_links.append((link, Lent(borrow.loan, [slot.extent for slot in slots])))

    def on_return(self, link: int, message: Return) -> None:
        loan = link, message.loan
        if slots := self.loans.pop(loan, None):
            if loan in self._copies:
                self._copies.remove(loan)
            else:
                self._count(slots, -1)
            unpin(slots)
            drop(slots)
            self._pool.serve()  # a cached payload may have become evictable

    def on_closed(self, link: int) -> None:
        self._deferred = [asked for asked in self._deferred if asked[0] != link]
        for borrower, loan in list(self.loans):
            if borrower == link:
                self.on_return(link, Return(loan))

    def _on_change(self, staged: Staged) -> None:
        deferred, self._deferred = self._deferred, []
        for link, borrow in deferred:
            self.on_borrow(link, borrow)

    def _count(self, slots: list[Slot], sign: int) -> None:
        self.lent_bytes += sign * total_size(slots)
        self._lent_of_pool_bytes += sign * _of_pool(slots)

    def _would_crowd(self, staged: Staged) -> bool:
        """Half of the pool, and half of the overflow, stay out of runners' hands."""
        role = self._context.role
        of_pool = self._lent_of_pool_bytes + _of_pool(staged.slots)
        of_overflow = self.lent_bytes + total_size(staged.slots) - of_pool
        return of_pool > role.send_pool_bytes // 2 or of_overflow > role.overflow_bytes // 2


def _of_pool(slots: list[Slot]) -> int:
    return sum(slot.size for slot in slots if not slot.temporary)
