"""Finds runners the slots that they write to, and lets ranks agree on one for their Shards."""

import math

from disagg_transfer.basics import Clock, Entity
from disagg_transfer.config import RoleConfig
from disagg_transfer.daemon.jobs.ranks import Ranks
from disagg_transfer.daemon.jobs.states import JobRecord
from disagg_transfer.daemon.memory.layout import joint_size
from disagg_transfer.daemon.memory.leases import Leases
from disagg_transfer.daemon.memory.pools import Pool
from disagg_transfer.daemon.memory.slots import Slot, Waiter, drop
from disagg_transfer.daemon.outbox import Outbox
from disagg_transfer.errors import ProtocolError
from disagg_transfer.wire.common import Failure
from disagg_transfer.wire.local import Answer, Pieces, Reserve
from disagg_transfer.wire.worker import Spill

_OVER = Failure("cancelled", "the job is over")


class Reservation(Entity):
    """One runner's call for a slot that is not a job's output: for `job.empty`, or for a direct transfer."""

    link: int
    call: int
    job: JobRecord | None
    deadline: float = math.inf


class Reservations:
    def __init__(
        self,
        role: RoleConfig,
        open_jobs: dict[int, JobRecord],
        pool: Pool,
        ranks: Ranks,
        leases: Leases,
        clock: Clock,
        outbox: Outbox,
    ) -> None:
        # An output may need the room that `job.empty` takes, and then only overflow can save it.
        self._gives_empties = role.overflow_bytes >= role.send_pool_bytes and role.pool_device == "cpu"
        self._open_jobs, self._pool, self._ranks, self._leases = open_jobs, pool, ranks, leases
        self._clock, self._outbox = clock, outbox
        self.waiting: dict[Reservation, Waiter] = {}

    def on_reserve(self, link: int, reserve: Reserve) -> None:
        if not reserve.sizes:
            raise ProtocolError("a runner asked for no slot")
        job = None if reserve.job is None else self._open_jobs.get(reserve.job)
        if reserve.job is None:
            reservation = Reservation(link, reserve.call, None, self._clock.now + (reserve.timeout_s or 0))
            self.waiting[reservation] = Waiter(reserve.sizes[0], reservation)
            self._pool.reserve(self.waiting[reservation])
        elif job is None or job.doomed:
            self._hand_out({link: reserve.call}, _OVER)
        elif reserve.wait:
            job.calls[link] = reserve.call
            if self._ranks.by_link[link].number == 0:
                job.output_sizes = reserve.sizes
            writers = sum(map(bool, job.pieces.values())) if reserve.all_ranks else 1
            if job.output_sizes and len(job.calls) >= writers and job.waiter is None:
                job.waiter = Waiter(joint_size(job.output_sizes), job)
                self._pool.reserve(job.waiter)
        elif self._gives_empties:
            reservation = Reservation(link, reserve.call, job)
            self.waiting[reservation] = Waiter(reserve.sizes[0], reservation)
            self._pool.reserve_zeros(self.waiting[reservation])
        else:
            self._hand_out({link: reserve.call}, None)

    def on_output_reserved(self, job: JobRecord, waiter: Waiter) -> None:
        if job.waiter is waiter:
            calls, job.calls, job.waiter = job.calls, {}, None
            job.leases += self._hand_out(calls, waiter.result, job.output_sizes)

    def on_reserved(self, reservation: Reservation, waiter: Waiter) -> None:
        if self.waiting.pop(reservation, None):
            leases = self._hand_out({reservation.link: reservation.call}, waiter.result)
            if reservation.job:
                reservation.job.leases += leases

    def on_spill(self, spill: Spill) -> None:
        if (job := self._open_jobs.get(spill.job)) and job.waiter and self._pool.may_spill(job.waiter):
            self._pool.spill(job.waiter)

    def refused_bytes(self, job: JobRecord) -> int:
        size = joint_size(job.output_sizes or [0])
        return size if size > self._pool.largest_bytes else 0

    def on_pieces(self, link: int, message: Pieces) -> None:
        job = self._open_jobs.get(message.job)
        if job is None or job.doomed:
            self._hand_out({link: message.call}, _OVER)
        else:
            job.piece_calls[link] = message.call
            self.add_pieces(job, self._ranks.by_link[link].number, message.pieces)

    def add_pieces(self, job: JobRecord, rank: int, pieces: bytes) -> None:
        """A rank that finishes without any counts as having none."""
        job.pieces.setdefault(rank, pieces)
        if len(job.pieces) == self._ranks.count:
            by_rank, calls, job.piece_calls = (
                [job.pieces[rank] for rank in sorted(job.pieces)],
                job.piece_calls,
                {},
            )
            self._outbox.to_links += [(link, Answer(call, pieces=by_rank)) for link, call in calls.items()]

    def deny(self, job: JobRecord) -> None:
        """Wakes whichever ranks wait on behalf of a job that will have no output."""
        waiter, job.waiter = job.waiter, None
        calls, job.calls, job.piece_calls = job.calls | job.piece_calls, {}, {}
        self._hand_out(calls, _OVER)
        if waiter:
            self._pool.cancel(waiter)

    def expire(self) -> None:
        for each in list(self.waiting):
            if each.deadline <= self._clock.now or each.link not in self._ranks.by_link:
                self._hand_out({each.link: each.call}, Failure("overloaded", "send_pool had no room in time"))
                self._pool.cancel(self.waiting.pop(each))

    def _hand_out(
        self, calls: dict[int, int], slot: Slot | Failure | None, sizes: list[int] | None = None
    ) -> list[int]:
        """Answers each link's call, and returns the lease if one was made."""
        lease, failure, links = None, None, [link for link in calls if link in self._ranks.by_link]
        if isinstance(slot, Slot):
            slots = self._pool.cut(slot, sizes or [slot.size])
            lease = self._leases.to_write(slots, links) if links else None
            drop(slots)
        elif slot:
            failure = Failure("payload", slot.message) if slot.error == "failed" else slot
        self._outbox.to_links += [(link, Answer(calls[link], lease, failure=failure)) for link in links]
        return [lease.id] if lease else []
