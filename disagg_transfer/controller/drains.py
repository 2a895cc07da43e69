"""When a draining worker may stop, and how a whole pipeline closes.

A worker that drains gets no new request. But one that it has begun may need its role again, after a crash
or a lost payload. If the role has no other worker, this one stays for that until it is dismissed.
"""

from disagg_transfer.controller.balancer import has_room
from disagg_transfer.controller.context import Context
from disagg_transfer.controller.records import Request, Worker
from disagg_transfer.controller.scheduler import Scheduler
from disagg_transfer.wire.common import Failure
from disagg_transfer.wire.worker import Dismissed


class Drains:
    def __init__(self, context: Context, scheduler: Scheduler) -> None:
        self._context, self._scheduler = context, scheduler
        self.given_up = 0  # requests, since the pipeline began to close
        scheduler.on_stranded = self._on_stranded

    def close_pipeline(self) -> None:
        """No request is accepted any more, and every worker stays for those that have been."""
        self._context.closing = True
        for balancer in self._scheduler.balancers:
            balancer.uses_draining = True
            balancer.review_rotation(self._context.now)

    def tick(self, elapsed_s: float) -> None:
        for hop, balancer in enumerate(self._scheduler.balancers):
            for worker in balancer.workers:
                alone = worker.report.state == "draining" and not worker.report.attended
                worker.unattended_s = worker.unattended_s + elapsed_s if alone else 0.0
                self.review(worker)
            if self._context.closing and not any(map(_may_work, balancer.workers)):
                role = self._context.roles[hop]
                reason = f"the pipeline is shutting down, and role {role} has no worker"
                for request in balancer.waiting:
                    self.given_up += 1
                    self._scheduler.finish(request, Failure("unreachable", reason, role=role))

    def review(self, worker: Worker) -> None:
        if worker.report.state != "draining" or worker.dismissed or worker.gone:
            return
        balancer = self._scheduler.balancers[worker.hop]
        served = [] if balancer.staffed or self._context.closing else list(worker.served)
        patience_s = worker.registration.attach_within_s
        if patience_s is not None and worker.unattended_s > patience_s and not worker.jobs:
            needed = False  # its runner may never come back
            worker.given_up += sum(request.hop <= worker.hop for request in served)
        elif self._context.closing:
            needed = self._scheduler.ledger.active > 0
        else:
            needed = sum(self._see_to(request, worker) for request in served) > 0
        if not needed and not worker.jobs:
            worker.dismissed = True
            balancer.review_rotation(self._context.now)
            self._context.send(worker, Dismissed(worker.given_up))

    def _see_to(self, request: Request, worker: Worker) -> bool:
        """Whether the request may still need this worker. It is sent back there if it does now."""
        if request.hop > worker.hop:
            return request.source is worker
        if request.state != "role_waiting":
            return True
        if request.hop == worker.hop:
            if worker.report.attended and has_room(worker):
                self._scheduler.send_back(request, worker)
            return True
        # It has started over.
        earlier = self._scheduler.balancers[request.hop].workers
        if any(
            _may_work(each) and (each.report.state != "draining" or request in each.served)
            for each in earlier
        ):
            return True
        del worker.served[request]
        worker.given_up += 1
        return False

    def _on_stranded(self, request: Request) -> None:
        self.given_up += self._context.closing
        for worker in request.served_by:
            if worker.report.state == "draining" and request in worker.served and request.hop <= worker.hop:
                worker.given_up += 1


def _may_work(worker: Worker) -> bool:
    return not worker.dismissed and worker.report.state != "drained"
