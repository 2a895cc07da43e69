"""A job's life at a worker, from Assign to the one Done or Ended that answers it."""

import logging
from collections import deque
from functools import partial

from disagg_transfer.daemon.batches import Batches
from disagg_transfer.daemon.checks import seal_output
from disagg_transfer.daemon.commands import ReplaceRunners
from disagg_transfer.daemon.context import Context
from disagg_transfer.daemon.inbound import Arrival, Inbound
from disagg_transfer.daemon.job import Job
from disagg_transfer.daemon.leases import Leases
from disagg_transfer.daemon.outputs import Outputs
from disagg_transfer.daemon.ranks import RANK_GRACE_S, Ranks
from disagg_transfer.daemon.slots import drop, hold
from disagg_transfer.daemon.staged import Stage
from disagg_transfer.errors import ProtocolError
from disagg_transfer.limits import PREFETCHED_JOBS
from disagg_transfer.logs import about
from disagg_transfer.wire import local
from disagg_transfer.wire.common import Failure, Seal, Timings
from disagg_transfer.wire.worker import Abort, Arrived, Assign, Done, Emitted, Ended, Retry, Started

log = logging.getLogger(__name__)

_SURPLUS_WAIT_S = 0.1
_ABORT_GRACE_S = 1.0  # for the controller to abort a job whose deadline has passed


class Jobs:
    def __init__(
        self,
        context: Context,
        ranks: Ranks,
        batches: Batches,
        inbound: Inbound,
        leases: Leases,
        outputs: Outputs,
        stage: Stage,
    ) -> None:
        self._context, self._ranks, self._batches, self._inbound = context, ranks, batches, inbound
        self._leases, self._outputs, self._stage = leases, outputs, stage
        self.by_id: dict[int, Job] = {}
        self.open = batches.open
        self.in_a_row: deque[Job] = deque()  # at the runner, behind its open job
        self.stale_count = 0
        self.done_count = 0
        batches.offer = self._offer

    def on_assign(self, assign: Assign) -> None:
        context = self._context
        if not self._ranks.ready:
            self._inbound.decline(assign.payload, assign.offer)
            context.tell_controller(Ended(assign.job))
            return
        job = self.by_id[assign.job] = Job(assign, context.now, context.now + assign.timeout_s, Timings())
        job.arrival = Arrival(
            assign.payload,
            assign.request_id,
            assign.token,
            assign.hop,
            assign.previous,
            partial(self._on_ready, job),
            partial(self._end, job),
        )
        self._inbound.start(job.arrival, assign.offer)

    def on_abort(self, abort: Abort) -> None:
        if job := self.by_id.get(abort.job):
            self._cancel(job)

    def on_controller_lost(self) -> None:
        for job in list(self.by_id.values()):
            self._mark_stale(job)
        self._cancel_all(list(self.by_id.values()))

    def on_emit(self, link: int, emit: local.Emit) -> None:
        job = self.open.get(emit.job)
        if job and not job.cancelled and self._ranks.by_link[link].number == 0:
            self._context.tell_controller(Emitted(emit.job, emit.value))

    def on_finish(self, link: int, finish: local.Finish) -> None:
        job, rank = self.open.get(finish.job), self._ranks.by_link[link].number
        if job is None or rank not in job.unended:
            return
        if rank == 0 and not job.doomed:
            if finish.output is None or (finish.output.data is None) != bool(finish.output.leases):
                raise ProtocolError("rank 0 finished a job without an output")
            job.output, timings = finish.output, job.timings
            if finish.output.leases:
                job.output_slots = hold(self._leases.written(link, finish.output.leases))
            timings.load_s, timings.compute_s, timings.stage_s = (
                finish.load_s,
                finish.compute_s,
                finish.stage_s,
            )
        if self._ranks.count > 1:
            self._outputs.add_pieces(job, rank, b"")
        self._rank_ended(job, rank)

    def on_fail(self, link: int, fail: local.Fail) -> None:
        job, rank = self.open.get(fail.job), self._ranks.by_link[link].number
        if fail.broken:
            self.lose_runners(f"its CUDA context broke: {fail.failure.message}", cause=fail.failure)
        elif job and rank in job.unended:
            if job.verdict is None and not (job.cancelled and fail.failure.error == "cancelled"):
                job.verdict = "charged" if fail.retry else "no", fail.failure
                job.verdict_at = self._context.now
                self._outputs.deny(job)
                self._ranks.tell_all(local.Cancelled(fail.job))
            self._rank_ended(job, rank)

    def on_runner_left(self, link: int, how: str) -> None:
        """A rank that has done its share lets the others finish theirs."""
        rank = self._ranks.by_link[link]
        reason = f"the runner of rank {rank.number} (pid {rank.pid}) {how}"
        if not self.open or any(rank.number in job.unended for job in self.open.values()):
            self.lose_runners(reason)
        else:
            self._ranks.break_up()
            self._cancel_all([job for job in self.by_id.values() if job.arrival])

    def lose_runners(self, reason: str, *, blame: bool = True, cause: Failure | None = None) -> None:
        """Dismisses every rank, since the others may be waiting for the lost one in a collective."""
        context = self._context
        log.warning("%s", reason)
        failure = Failure("failed", reason, kind="worker_lost")
        if cause:
            failure.error_type, failure.traceback = cause.error_type, cause.traceback
        # Of several open jobs any may be the killer, so each is tried alone and none is charged yet.
        retry: Retry = "free" if not blame else "charged" if len(self.open) == 1 else "alone"
        # Another rank's error may be only the echo of this loss, from a collective that it broke.
        verdicts_stand = not blame or self._ranks.breaking_up
        self._ranks.dismiss(reason)
        self._batches.on_runners_lost(failure)
        self._cancel_all([job for job in self.by_id.values() if job.arrival])
        while self.in_a_row:
            self._end(self.in_a_row.pop(), "surplus", None)
        for job in reversed(list(self.open.values())):
            self._close(job)
            self._end(job, *(job.verdict if job.verdict and verdicts_stand else (retry, failure)))
        if context.role.handler:
            context.commands.append(ReplaceRunners())

    def tick(self) -> None:
        now, grace_s = self._context.now, self._context.role.hang_grace_s
        for job in list(self.by_id.values()):
            if now > job.deadline + _ABORT_GRACE_S:
                self._cancel(job)
        self._hand_back_surplus()
        if (flush := self._batches.flush) and now > flush.deadline:
            self.lose_runners("a runner did not end a flush in time", blame=False)
        for job in self.open.values():
            request = f"request {job.assign.request_id!r}"
            if now > job.deadline + grace_s:
                self.lose_runners(
                    f"a runner was still busy {grace_s:g} s past the deadline of {request}", blame=False
                )
                return
            if job.verdict and now > job.verdict_at + RANK_GRACE_S:
                self.lose_runners(f"one rank failed {request}, and the others did not end it", blame=False)
                return

    def _on_ready(self, job: Job) -> None:
        if job.ready_at is None and job.arrival:
            context, timings = self._context, job.timings
            job.ready_at = context.now
            timings.path, timings.transfer_s = job.arrival.path, context.now - job.assigned_at
            self._batches.line[job] = None
            if job.arrival.slots:
                context.tell_controller(Arrived(job.assign.job, timings.path))

    def _hand_back_surplus(self) -> None:
        """Jobs were sent ahead because the last ones were quick. They must not wait behind a slow one."""
        context = self._context
        for job in reversed(list(self.by_id.values())[context.concurrency + PREFETCHED_JOBS :]):
            unstarted = job.arrival or job in self.in_a_row
            if unstarted and not job.stale and context.now > job.assigned_at + _SURPLUS_WAIT_S:
                context.tell_controller(Ended(job.assign.job, "surplus"))
                self._mark_stale(job)
                self._cancel(job)

    def _mark_stale(self, job: Job) -> None:
        self.stale_count += not job.stale
        job.stale = True

    def _offer(self, job: Job) -> local.JobOffer:
        context, assign, arrival = self._context, job.assign, job.arrival
        assert arrival
        del self._batches.line[job]
        job.unended, job.arrival = set(range(self._ranks.count)), None
        inputs = self._leases.to_read(arrival, self._ranks.by_link)
        if inputs.id:
            job.leases.append(inputs.id)
        self._inbound.close(arrival)
        if len(self.open) < context.concurrency:
            self._open(job)
        else:
            self.in_a_row.append(job)
        return local.JobOffer(assign.job, assign.request_id, assign.attempt, inputs, assign.params)

    def _open(self, job: Job) -> None:
        assert job.ready_at is not None
        self.open[job.assign.job] = job
        job.timings.wait_s = self._context.now - job.ready_at
        job.deadline = max(job.deadline, self._context.now)  # one that expired in a row gets its grace too
        if not job.cancelled:
            self._context.tell_controller(Started(job.assign.job))

    def _cancel_all(self, jobs: list[Job]) -> None:
        # Last first, so that ending one does not hand its room to the next.
        for job in reversed(jobs):
            self._cancel(job)

    def _cancel(self, job: Job) -> None:
        if job.cancelled or job.assign.job not in self.by_id:
            return
        job.cancelled = True
        if job.arrival:
            self._inbound.close(job.arrival)
            self._end(job, "free", None)
        elif job.assign.job in self.open or job in self.in_a_row:
            self._ranks.tell_all(local.Cancelled(job.assign.job))
            self._outputs.deny(job)

    def _rank_ended(self, job: Job, rank: int) -> None:
        job.unended.remove(rank)
        if job.unended:
            return
        self._close(job)
        if job.doomed or job.output is None:
            self._end(job, *(job.verdict or ("free", None)))
        else:
            assign, received = job.assign, job.assign.payload.seal
            blank = Seal(assign.token, assign.hop + 1, assign.attempt, received.digest if received else 0)
            seal_output(self._context, job.output, job.output_slots, blank, partial(self._on_sealed, job))
        if self.in_a_row:
            self._open(self.in_a_row.popleft())
        if self._ranks.breaking_up and not self.open:
            self.lose_runners("another rank has left")

    def _close(self, job: Job) -> None:
        del self.open[job.assign.job]
        if job.calls or job.piece_calls or job.waiter:
            self._outputs.deny(job)
        for lease in job.leases:
            self._leases.mark_kept(lease)

    def _on_sealed(self, job: Job, seal: Seal | None) -> None:
        context, assign = self._context, job.assign
        assert job.output
        if job.cancelled:
            self._end(job, "free", None)
            return
        payload = self._stage.add(job.output_slots, job.output.data, seal, assign.request_id)
        context.tell_controller(Done(assign.job, payload, job.timings))
        self.done_count += 1
        if context.on_job_done:
            context.on_job_done(context.role.name, job.timings.by_phase())
        if log.isEnabledFor(logging.DEBUG):
            log.debug("done: %s", job.timings, extra=about(assign.request_id))
        self._forget(job)

    def _end(self, job: Job, retry: Retry, failure: Failure | None) -> None:
        if not job.stale:
            self._context.tell_controller(Ended(job.assign.job, retry, failure))
        self._batches.line.pop(job, None)
        job.arrival = None
        self._forget(job)

    def _forget(self, job: Job) -> None:
        del self.by_id[job.assign.job]
        self.stale_count -= job.stale
        drop(job.output_slots)
