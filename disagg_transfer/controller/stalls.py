"""Keeps joins from deadlocking on send pools.

An output that waits for a join holds its pool until another branch has caught up. That is wanted: a fast
branch then waits. But two branches that took requests in different orders would wait for each other, and the
parts of one request for themselves. So the oldest request that a worker has work for never waits behind its
own outputs or younger ones. It goes through overflow, or else the youngest starts over.
"""

import logging

from disagg_transfer.basics import Clock
from disagg_transfer.config.graph import Graph
from disagg_transfer.controller.outcomes import Totals
from disagg_transfer.controller.placement import Placement
from disagg_transfer.controller.requests import Request
from disagg_transfer.controller.scheduler import Scheduler
from disagg_transfer.controller.tasks import Task
from disagg_transfer.controller.workers import Outbox, Worker
from disagg_transfer.logs import about
from disagg_transfer.wire.common import Failure
from disagg_transfer.wire.worker import Spill

log = logging.getLogger(__name__)

_SPILL_AFTER_S = 0.5
_START_OVER_AFTER_S = 2.0


class Stalls:
    def __init__(
        self,
        graph: Graph,
        placements: list[Placement],
        scheduler: Scheduler,
        totals: list[Totals],
        clock: Clock,
        outbox: Outbox,
    ) -> None:
        self._has_join, self._placements, self._scheduler = graph.has_join, placements, scheduler
        self._totals, self._clock, self._outbox = totals, clock, outbox

    def review(self, worker: Worker) -> None:
        """Call with each report that names starved jobs."""
        now, first = self._clock.now, worker.jobs.get(worker.report.starved_jobs[0])
        held = [chunk.output.task for chunk in worker.staged.values() if chunk.output.task]
        if not (
            first and first.task and held and (self._has_join or any(task.part is not None for task in held))
        ):
            return
        if worker.starved[0] != first.id:
            worker.starved = first.id, now
        waiting = [job.task for job in worker.jobs.values() if job.task]
        waiting += self._placements[worker.role.index].heads
        oldest, holders = min(task.request.number for task in waiting), {task.request for task in held}
        if any(request.number < oldest for request in holders):
            return  # they will move on
        waited_s = now - worker.starved[1]
        if worker.report.may_spill:
            if first.task.request in holders or waited_s >= _SPILL_AFTER_S:
                self._outbox.append((worker.peer, Spill(first.id)))
        elif waited_s >= _START_OVER_AFTER_S:
            worker.starved = first.id, now
            self._make_room(worker, first.task, holders, oldest)

    def _make_room(self, worker: Worker, starved: Task, holders: set[Request], oldest: int) -> None:
        younger = [request for request in (*holders, starved.request) if request.number > oldest]
        if stuck := [request for request in younger if not _is_computing(request)]:
            request = max(stuck, key=lambda request: request.number)
            log.info(
                "starting over: an older request needs its room on %s", worker.name, extra=about(request.id)
            )
            self._totals[worker.role.index].retries["start_over"] += 1
            self._scheduler.start_over(request)
        elif younger or worker.report.usage.lent_bytes:
            return
        elif worker not in starved.avoid:
            starved.avoid += (worker,)
            self._scheduler.run_again(starved)
        else:
            reason = (
                f"the outputs of its parts do not fit together on {worker.name}; raise send_pool or overflow"
            )
            failure = Failure("failed", reason, "transfer", worker.role.name, worker.name, "PayloadError")
            self._scheduler.finish(starved.request, failure)


def _is_computing(request: Request) -> bool:
    jobs = (task.assignment for tasks in request.tasks for task in tasks if task.state == "running")
    return any(job and job.id not in job.worker.report.starved_jobs for job in jobs)
