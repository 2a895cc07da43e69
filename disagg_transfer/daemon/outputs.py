"""Finds runners the slots that they write to, and lets ranks agree on one for their Shards."""

from functools import partial

from disagg_transfer.daemon.context import Context
from disagg_transfer.daemon.job import Job
from disagg_transfer.daemon.leases import Leases
from disagg_transfer.daemon.pools import Pool
from disagg_transfer.daemon.ranks import Ranks
from disagg_transfer.daemon.slots import Slot, Waiter, drop
from disagg_transfer.wire.common import Failure
from disagg_transfer.wire.local import Answer, Pieces, Reserve

_OVER = Failure("cancelled", "the job is over")


class Outputs:
    def __init__(self, context: Context, pool: Pool, ranks: Ranks, leases: Leases) -> None:
        self._context, self._pool, self._ranks, self._leases = context, pool, ranks, leases
        self.jobless: dict[Waiter, tuple[int, int, float]] = {}  # link, call and deadline of direct sends

    def on_reserve(self, link: int, reserve: Reserve, job: Job | None) -> None:
        if reserve.job is None:
            self._reserve_jobless(link, reserve)
        elif job is None or job.doomed:
            self._answer(link, Answer(reserve.call, failure=_OVER))
        elif not reserve.wait:
            self._reserve_empty(link, reserve, job)
        else:
            job.calls[link] = reserve.call
            if self._ranks.by_link[link].number == 0:
                job.shared_size = reserve.size
            writers = sum(map(bool, job.pieces.values())) if reserve.all_ranks else 1
            if job.shared_size is not None and len(job.calls) >= writers and job.waiter is None:
                job.waiter = Waiter(job.shared_size, partial(self._on_slot, job))
                self._pool.reserve(job.waiter)

    def on_pieces(self, link: int, message: Pieces, job: Job | None) -> None:
        if job is None or job.doomed:
            self._answer(link, Answer(message.call, failure=_OVER))
        else:
            job.piece_calls[link] = message.call
            self.add_pieces(job, self._ranks.by_link[link].number, message.pieces)

    def add_pieces(self, job: Job, rank: int, pieces: bytes) -> None:
        """A rank that finishes without any counts as having none."""
        job.pieces.setdefault(rank, pieces)
        if len(job.pieces) == self._ranks.count and not job.gathered:
            job.gathered = True
            by_rank = [job.pieces[rank] for rank in range(self._ranks.count)]
            calls, job.piece_calls = job.piece_calls, {}
            for link, call in calls.items():
                self._answer(link, Answer(call, pieces=by_rank))

    def deny(self, job: Job) -> None:
        """Wakes whichever ranks wait on behalf of a job that will have no output."""
        waiter, job.waiter = job.waiter, None
        calls, job.calls, job.piece_calls = job.calls | job.piece_calls, {}, {}
        self._hand_out(calls, _OVER)
        if waiter:
            waiter.cancel()

    def expire(self) -> None:
        for waiter, (link, call, deadline) in list(self.jobless.items()):
            if (deadline <= self._context.now or link not in self._ranks.by_link) and waiter in self.jobless:
                del self.jobless[waiter]
                self._hand_out({link: call}, Failure("overloaded", "send_pool had no room in time"))
                waiter.cancel()

    def _reserve_empty(self, link: int, reserve: Reserve, job: Job) -> None:
        def served(slot: Slot | None) -> None:
            job.leases += self._hand_out({link: reserve.call}, slot)

        role = self._context.role
        # The output may need the room that this slot takes, and then only overflow can save it.
        if role.overflow_bytes >= role.send_pool_bytes and role.pool_device == "cpu":
            self._pool.reserve_zeros(reserve.size, served)
        else:
            served(None)

    def _reserve_jobless(self, link: int, reserve: Reserve) -> None:
        def served(slot: Slot | Failure) -> None:
            del self.jobless[waiter]
            self._hand_out({link: reserve.call}, slot)

        waiter = Waiter(reserve.size, served)
        self.jobless[waiter] = link, reserve.call, self._context.now + (reserve.timeout_s or 0)
        self._pool.reserve(waiter)

    def _on_slot(self, job: Job, slot: Slot | Failure) -> None:
        calls, job.calls, job.waiter = job.calls, {}, None
        job.leases += self._hand_out(calls, slot)

    def _hand_out(self, calls: dict[int, int], slot: Slot | Failure | None) -> list[int]:
        """Answers each link's call, and returns the lease if one was made."""
        lease, failure = None, None
        if isinstance(slot, Slot):
            if links := [link for link in calls if link in self._ranks.by_link]:
                lease = self._leases.to_write(slot, links)
            drop([slot])
        elif slot:
            failure = Failure("payload", slot.message) if slot.error == "failed" else slot
        for link, call in calls.items():
            if link in self._ranks.by_link:
                self._answer(link, Answer(call, lease, failure=failure))
        return [lease.id] if lease else []

    def _answer(self, link: int, answer: Answer) -> None:
        self._context.to_links.append((link, answer))
