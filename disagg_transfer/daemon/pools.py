"""The send pool and the receive pool: who gets a slot, and who waits."""

from collections.abc import Callable

from disagg_transfer import libc
from disagg_transfer.canary import patterns
from disagg_transfer.canary.patterns import GUARD_BYTES
from disagg_transfer.daemon.context import Context
from disagg_transfer.daemon.layout import footprint
from disagg_transfer.daemon.overflow import Overflow
from disagg_transfer.daemon.slots import Slot, Waiter
from disagg_transfer.pool.allocator import Allocator, Block
from disagg_transfer.pool.ranges import Ranges
from disagg_transfer.wire.common import Failure, Violation
from disagg_transfer.wire.worker import too_large

PINNED_AFTER_S = 1.0


class Pool:
    def __init__(self, context: Context, overflow: Overflow, setting: str, segment: int, size: int) -> None:
        self._context, self._overflow, self._setting = context, overflow, setting
        self.segment, self.size = segment, size
        self.allocator = Allocator(size)
        self.blocks: dict[Slot, Block] = {}
        self.evict: Callable[[], bool] = lambda: False  # drops one cached payload, if there is one
        self.line: dict[Waiter, None] = {}
        self._serving = False
        self._high_water = 0
        self._watched: tuple[int, int] | None = None
        self._watch_from = 0
        self._books_were_wrong = False
        self._written = Ranges()  # the free space that may hold other than zeros
        self._gives_zeros = False
        self._clearing = 0  # slots that are free as soon as they have been cleared
        self._after_clearing: list[Callable[[], None]] = []

    def refusal(self, size: int) -> Failure | None:
        budget = self._overflow.budget_bytes
        if footprint(size) <= self.allocator.size or size <= budget:
            return None
        return too_large(size, f"worker {self._context.origin.worker}", self._setting, self.size, budget)

    def reserve(self, waiter: Waiter) -> None:
        if refusal := self.refusal(waiter.size):
            waiter.serve(refusal)
        elif footprint(waiter.size) > self.allocator.size:
            self._overflow.reserve(waiter, self._setting, self.size)
        else:
            self.line[waiter] = None
            waiter.leave = self._leave
            self.serve()

    def reserve_now(self, size: int) -> Slot | None:
        """A slot if nobody is waiting and there is room."""
        if self.line or footprint(size) > self.allocator.size:
            return None
        return self._allocate(size)

    def reserve_zeros(self, size: int, then: Callable[[Slot | None], None]) -> None:
        """As `reserve_now`, for a slot that may be handed on unwritten. It waits only for clearing."""
        slot = self.reserve_now(size)
        if slot:
            self._gives_zeros, slot.give_back = True, self._clear_and_give_back
            written = self._written.within(slot.offset, slot.offset + size)
            self._context.clear(self.segment, written, lambda: then(slot))
        elif self._clearing:
            self._after_clearing.append(lambda: self.reserve_zeros(size, then))
        else:
            then(None)

    def serve(self) -> None:
        if self._serving:
            return
        self._serving = True
        while self.line:
            waiter = next(iter(self.line))
            slot = self._allocate(waiter.size)
            if slot is None and not self._is_shut_out(waiter.size):
                break
            del self.line[waiter]
            if slot:
                waiter.serve(slot)
            else:
                self._overflow.reserve(waiter, self._setting, self.size)
        self._serving = False

    def watch_next(self, size: int) -> None:
        """Fills the next piece of free space with a pattern."""
        self.check_watched()
        ranges = self.allocator.free_ranges
        ahead = ((max(start, self._watch_from), end) for start, end in ranges if end > self._watch_from)
        start, end = next(ahead, ranges[0] if ranges else (0, 0))
        size = min(size, end - start, patterns.WATCH_BYTES)
        if size:
            memory = self._context.memory[self.segment]
            patterns.fill(memory, start, size)
            self._written.add(start, start + size)
            self._watched, self._watch_from = (start, size), start + size
            if self._context.perturber.strikes("free_space"):
                self._context.perturber.flip_byte(memory, start, size)

    def check_watched(self) -> None:
        if self._watched:
            memory = self._context.memory[self.segment]
            self._context.record(patterns.check_fill(memory, *self._watched, "free_space"))
            (start, size), self._watched = self._watched, None
            if self._gives_zeros:
                libc.clear(memory.read(start, size))
                self._written.remove(start, start + size)

    def audit(self) -> Violation | None:
        """Books that stay wrong are reported once, or they would push all else out of the ring."""
        held = sum(block.size for slot, block in self.blocks.items() if slot.holds)
        differing = self.allocator.audit() or (held, self.allocator.used_bytes)
        known, self._books_were_wrong = self._books_were_wrong, differing[0] != differing[1]
        if known or not self._books_were_wrong:
            return None
        return Violation("books", expected=str(differing[0]), found=str(differing[1]))

    def _allocate(self, size: int) -> Slot | None:
        while (block := self.allocator.allocate(footprint(size))) is None:
            if self._clearing or not self.evict():
                return None
        end = block.offset + block.size
        if self._watched and block.offset < sum(self._watched) and self._watched[0] < end:
            self.check_watched()
        self._context.counters.slots_reused += block.offset < self._high_water
        self._high_water = max(self._high_water, end)
        slot = Slot(self.segment, block.offset + GUARD_BYTES, size, self._give_back)
        self.blocks[slot] = block
        return self._context.guard(slot)

    def _give_back(self, slot: Slot) -> None:
        self._context.record(self._context.check_guards(slot))
        block = self.blocks.pop(slot)
        self._written.add(block.offset, block.offset + block.size)
        self.allocator.free(block)
        self.serve()

    def _clear_and_give_back(self, slot: Slot) -> None:
        """The next request will most likely want these zeros again, and need not wait for them."""
        self._context.record(self._context.check_guards(slot))
        block = self.blocks[slot]
        extent = block.offset, block.offset + block.size
        slot.holds += 1
        self._clearing += 1

        def cleared() -> None:
            slot.holds -= 1
            self._clearing -= 1
            self._written.remove(*extent)
            self.allocator.free(self.blocks.pop(slot))
            self.serve()
            waiting, self._after_clearing = self._after_clearing, []
            for try_again in waiting:
                try_again()

        self._context.clear(self.segment, [extent], cleared)

    def _leave(self, waiter: Waiter) -> None:
        self.line.pop(waiter, None)
        self.serve()

    def _is_shut_out(self, size: int) -> bool:
        """Would this not fit even if all but the long-pinned slots were freed? Then waiting is no use."""
        if size > self._overflow.budget_bytes:
            return False
        long_ago = self._context.now - PINNED_AFTER_S
        pinned = [block for slot, block in self.blocks.items() if slot.pins and slot.pinned_at <= long_ago]
        position = widest = 0
        for block in sorted(pinned, key=lambda block: block.offset):
            widest, position = max(widest, block.offset - position), block.offset + block.size
        return footprint(size) > max(widest, self.allocator.size - position)
