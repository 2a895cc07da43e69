"""Decides what the runners' next `take` returns: jobs that are ready, a flush, or nothing."""

from collections.abc import Callable
from dataclasses import dataclass, field

from disagg_transfer.daemon.context import Context
from disagg_transfer.daemon.inbound import Inbound
from disagg_transfer.daemon.job import Job
from disagg_transfer.daemon.ranks import RANK_GRACE_S, OpenTake, Ranks
from disagg_transfer.limits import PREFETCHED_JOBS
from disagg_transfer.wire.common import Failure
from disagg_transfer.wire.local import Batch, Flushed, JobOffer
from disagg_transfer.wire.worker import FlushRunners, Settled


@dataclass(eq=False, slots=True)
class _Flush:
    """Waits in line with the jobs: those before it end first, and those after it wait."""

    errand: int
    unended: set[int] = field(default_factory=set)  # links
    failure: Failure | None = None
    deadline: float = 0.0  # once it has begun
    due_at: float | None = None  # since when it has waited only for a `take`


class Batches:
    offer: Callable[[Job], JobOffer]

    def __init__(self, context: Context, ranks: Ranks, inbound: Inbound) -> None:
        self._context, self._ranks, self._inbound = context, ranks, inbound
        self.line: dict[Job | _Flush, None] = {}
        self.open: dict[int, Job] = {}
        self.flush: _Flush | None = None
        self.wake_at: float | None = None
        self._flushes_in_line = 0

    def on_flush_runners(self, message: FlushRunners) -> None:
        if self._ranks.ready:
            self.line[_Flush(message.errand)] = None
            self._flushes_in_line += 1
        else:
            self._context.tell_controller(Settled(message.errand))  # new runners have nothing to flush

    def on_flushed(self, link: int, message: Flushed) -> None:
        if flush := self.flush:
            flush.unended.discard(link)
            if message.failure and not flush.failure:  # the others may be waiting for it in a collective
                flush.failure, flush.deadline = message.failure, self._context.now + RANK_GRACE_S
            if not flush.unended:
                self.flush = None
                self._context.tell_controller(Settled(flush.errand, flush.failure))

    def on_runners_lost(self, failure: Failure) -> None:
        if self.flush:
            self._context.tell_controller(Settled(self.flush.errand, self.flush.failure or failure))
            self.flush = None
        for flush in [entry for entry in self.line if isinstance(entry, _Flush)]:
            self._remove(flush)
            self._context.tell_controller(Settled(flush.errand))

    def form(self) -> None:
        """Call after every event."""
        self.wake_at = None
        if self._flushes_in_line and not self.open:
            self._settle_flushes_without_take()
        take = self._ranks.open_take
        if take is None or self._ranks.breaking_up or (self.open and self._ranks_disagree()):
            return
        if self.line and self._ranks.ready and not self.flush:
            first = next(iter(self.line))
            if isinstance(first, _Flush) and not self.open:
                self._begin_flush(first)
                return
            if jobs := self._next_jobs(take):
                if self._all_checked(jobs, take):
                    self._ranks.answer_take(Batch([self.offer(job) for job in jobs]))
                elif any(job not in self.line for job in jobs):
                    self.form()  # one failed its check
                return
        if take.deadline is not None and take.deadline <= self._context.now:
            self._ranks.answer_take(Batch())
        else:
            self.wake_at = take.deadline

    def _settle_flushes_without_take(self) -> None:
        """A runner that only sends and receives never calls it."""
        context = self._context
        while isinstance(flush := next(iter(self.line), None), _Flush) and not self.flush:
            failure, grace_s = None, context.role.hang_grace_s
            if any(rank.flushes for rank in self._ranks.by_link.values()):
                flush.due_at = context.now if flush.due_at is None else flush.due_at
                if context.now <= flush.due_at + grace_s:
                    return
                reason = f"its runner did not call `take`, where `on_flush` runs, within {grace_s:g} s"
                failure = Failure("failed", reason, kind="handler")
            self._remove(flush)
            context.tell_controller(Settled(flush.errand, failure))

    def _remove(self, flush: _Flush) -> None:
        del self.line[flush]
        self._flushes_in_line -= 1

    def _begin_flush(self, flush: _Flush) -> None:
        context = self._context
        self._remove(flush)
        self.flush, flush.unended = flush, set(self._ranks.by_link)
        flush.deadline = context.now + context.config.controller.request_timeout_s + context.role.hang_grace_s
        self._ranks.answer_take(Batch(flush=True))

    def _ranks_disagree(self) -> bool:
        """A rank that raised must not enter the next job's collectives while others are in this one's."""
        return self._ranks.count > 1 and any(job.verdict for job in self.open.values())

    def _next_jobs(self, take: OpenTake) -> list[Job]:
        room = min(take.max_jobs, self._context.concurrency - len(self.open))
        if room and self._goes_in_a_row():
            room = take.max_jobs
        if len(self.open) == 1 and next(iter(self.open.values())).assign.alone:
            return []
        jobs: list[Job] = []
        for entry in self.line:
            if len(jobs) >= room or isinstance(entry, _Flush):
                break
            if entry.assign.alone:
                return jobs if jobs or self.open else [entry]
            jobs.append(entry)
        return jobs

    def _goes_in_a_row(self) -> bool:
        """A handler's runner gets the jobs that were sent ahead in one batch, and runs them in order."""
        if not self._context.role.handler or len(self.line) <= 1 + PREFETCHED_JOBS or self._ranks.count > 1:
            return False
        return all(isinstance(entry, Job) and entry.timings.path == "inline" for entry in self.line)

    def _all_checked(self, jobs: list[Job], take: OpenTake) -> bool:
        """Checks again the inputs that have waited a while."""
        for job in jobs:
            if job.arrival and job.checked_for is not take and not self._inbound.is_fresh(job.arrival):
                job.checked_for = take
                self._inbound.check_again(job.arrival)
        return all(job.arrival and not job.arrival.checking for job in jobs)
