"""A request's way through the roles: assigning its jobs, retrying them, and ending it."""

import logging
from collections.abc import Callable

from msgspec.structs import replace

from disagg_transfer.canary.seal import check_whole
from disagg_transfer.controller.balancer import UNSTARTED_BYTES, Balancer
from disagg_transfer.controller.context import Context
from disagg_transfer.controller.ledger import Ledger
from disagg_transfer.controller.records import REMEMBERED_STEPS, Job, Request, Step, Worker
from disagg_transfer.controller.states import TRANSITIONS, State, public_name
from disagg_transfer.logs import about
from disagg_transfer.wire import worker as wire
from disagg_transfer.wire.client import Event
from disagg_transfer.wire.common import Failure, Parcel, Violation
from disagg_transfer.wire.peer import Grant

log = logging.getLogger(__name__)

_FINAL_STATES: dict[str, State] = {"timed_out": "timed_out", "cancelled": "cancelled"}
_PUSHED = ("tcp", "rdma")


class Scheduler:
    on_result: Callable[[Request], None]  # the last role is done
    on_finished: Callable[[Request], None]
    on_start: Callable[[Request], None]
    on_stranded: Callable[[Request], None]  # its deadline passes while its role has no worker for it
    on_strike: Callable[[Worker], None]  # this worker is to blame for a violation
    on_violation: Callable[[Violation], None]

    def __init__(self, context: Context) -> None:
        self._context = context
        self.ledger = Ledger()
        self.balancers = [Balancer(role.policy) for role in context.config.roles]
        self.inputs: dict[bytes, Request] = {}  # held inputs that a job may fetch, by ticket

    def start(self, request: Request) -> None:
        """Queues a request at the first role, for the first time or again."""
        first = request.state != "pending"
        self._withdraw(request)
        self._drop_payload(request)
        if request.hop:
            request.avoid = ()
        request.hop, request.payload, request.previous, request.producer = 0, request.input, 0, None
        self.on_start(request)
        self._enqueue(request, first=first)

    def finish(self, request: Request, failure: Failure | None) -> None:
        self._withdraw(request)
        self._drop_payload(request)
        request.failure = failure
        self._move(request, _FINAL_STATES.get(failure.error, "failed") if failure else "done")
        self.ledger.retire(request)
        if failure and failure.error != "cancelled":
            cause = replace(failure, traceback="").to_error()  # the worker has logged the traceback
            log.warning("%s: %s", request.state, cause, extra=about(request.id))
        self.on_finished(request)
        request.input = request.held_input = request.payload = request.producer = request.client = None
        for worker in request.served_by:
            worker.served.pop(request, None)
        request.params, request.avoid, request.served_by = b"", (), ()

    def expire(self) -> None:
        while request := self.ledger.overdue(self._context.now):
            role = self._context.roles[request.hop]
            message = f"the deadline passed in state {public_name(request.state, role)}"
            if request.job:
                message += f" on {request.job.worker.name}"
            elif not self.balancers[request.hop].staffed:
                message += f": role {role} has no ready worker"
                self.on_stranded(request)
            self.finish(request, Failure("timed_out", message, role=role))

    def dispatch(self, hop: int) -> None:
        balancer = self.balancers[hop]
        while pair := balancer.next_pair():
            self._assign(*pair)
            balancer.rank(pair[1])

    def send_back(self, request: Request, worker: Worker) -> None:
        """Gives a waiting request to a worker that is out of rotation."""
        self.balancers[request.hop].remove(request)
        self._assign(request, worker)

    def on_arrived(self, worker: Worker, message: wire.Arrived) -> None:
        job = worker.jobs.get(message.job)
        if job is None:
            return
        job.path = message.path
        if (request := job.request) and request.source and request.payload:
            self._context.send(request.source, wire.Delivered(request.payload.ticket))
            if message.path in _PUSHED:
                worker.pushers.add(request.source.registration.origin.start_id)
        self._release_flushes(worker)

    def on_started(self, worker: Worker, message: wire.Started) -> None:
        job = worker.jobs.get(message.job)
        if job is None or job.started:
            return
        job.started = True
        was_throttled = worker.unstarted_bytes >= UNSTARTED_BYTES
        worker.unstarted_bytes -= job.message_bytes
        if request := job.request:
            request.attempts[request.hop] += 1
            self._move(request, "role_running")
        if was_throttled:
            self._rank_and_dispatch(worker)

    def flush(self, worker: Worker, message: wire.FlushRunners) -> None:
        """It must not overtake a job that is still in transfer, nor be overtaken by a later one."""
        worker.held_flushes.append(message)
        self.balancers[worker.hop].rank(worker)
        self._release_flushes(worker)

    def on_emitted(self, worker: Worker, message: wire.Emitted) -> None:
        job = worker.jobs.get(message.job)
        if job and (request := job.request) and request.watch and request.client:
            request.emitted = True
            role = self._context.roles[request.hop]
            self._context.send(request.client, Event(request.token, role, job.step.attempt, message.value))

    def on_done(self, worker: Worker, message: wire.Done) -> None:
        context, output = self._context, message.output
        job = worker.jobs.get(message.job)
        if job and not job.started:
            self.on_started(worker, wire.Started(job.id))
        self.balancers[worker.hop].pace(worker, message.timings)
        if job is None or (request := self._close(job, "done")) is None:
            if output.data is None:
                context.send(worker, wire.Drop(output.ticket))
        else:
            worker.jobs_done += 1
            job.step.timings = message.timings
            context.count_job(
                request.hop, message.timings.by_phase(job.step.assigned_at - job.step.queued_at)
            )
            self._advance(request, worker, output)
        self._release_flushes(worker)
        self.dispatch(worker.hop)

    def on_ended(self, worker: Worker, message: wire.Ended) -> None:
        job = worker.jobs.get(message.job)
        failure = message.failure or Failure("failed", "the job was handed back", kind="worker_lost")
        if message.retry == "surplus":
            worker.lookahead = 0
        if job and (request := self._close(job, "returned" if message.retry == "surplus" else failure.kind)):
            self._retry(request, job, message.retry, failure)
        self._release_flushes(worker)
        self.dispatch(worker.hop)

    def on_checked(self, worker: Worker, message: wire.Checked) -> None:
        if request := worker.sources.get(message.ticket):
            suspect, request.suspect = request.suspect, None
            if not message.intact:
                self._lose_source(request)
            elif suspect:
                self.on_strike(suspect)

    def on_bad_result(self, request: Request, violation: Violation) -> None:
        assert request.producer
        hop, producer = request.hop, request.producer
        role = self._context.roles[hop]
        violation.request_id, violation.worker, violation.peer = request.id, "controller", producer.name
        self.on_violation(violation)
        self.on_strike(producer)
        request.charges[hop] += 1
        if request.charges[hop] >= request.max_attempts:
            self.finish(request, Failure("failed", str(violation), "corrupt", role, producer.name))
        else:
            self._context.retries[role, "corrupt"] += 1
            self.start(request)

    def on_worker_gone(self, worker: Worker, reason: str) -> None:
        """Call once the worker is out of rotation."""
        failure = Failure("failed", f"worker {worker.name} {reason}", kind="worker_lost")
        running = sum(job.started and job.request is not None for job in worker.jobs.values())
        for job in reversed(list(worker.jobs.values())):
            if request := self._close(job, "worker_lost"):
                # Word that it started may have died with the worker.
                request.attempts[request.hop] = job.step.attempt
                blame: wire.Retry = "charged" if running == 1 else "alone"
                suspected = job.started and self._context.now >= self._context.excused_until
                self._retry(request, job, blame if suspected else "free", failure)
        for request in list(worker.sources.values()):
            self._lose_source(request)

    def _release_flushes(self, worker: Worker) -> None:
        if worker.held_flushes and all(job.path for job in worker.jobs.values()):
            for message in worker.held_flushes:
                self._context.send(worker, message)
            worker.held_flushes.clear()
            self._rank_and_dispatch(worker)

    def _rank_and_dispatch(self, worker: Worker) -> None:
        self.balancers[worker.hop].rank(worker)
        self.dispatch(worker.hop)

    def _advance(self, request: Request, worker: Worker, output: Parcel) -> None:
        self._move(request, "role_done")
        self._drop_payload(request)
        request.previous = request.payload.seal.digest if request.payload and request.payload.seal else 0
        request.payload, request.producer, request.alone, request.avoid = output, worker, False, ()
        if output.data is None:
            output.origin = worker.registration.origin
            request.source = worker
            worker.sources[output.ticket] = request
        if request.hop + 1 == len(self.balancers):
            self.on_result(request)
        else:
            request.hop += 1
            self._enqueue(request, first=False)

    def _retry(self, request: Request, job: Job, retry: wire.Retry, failure: Failure) -> None:
        context, hop = self._context, request.hop
        role = context.roles[hop]
        request.charges[hop] += retry == "charged"
        # An unchecked copy is blamed on its maker. One that was pushed, on whichever end holds bad bytes.
        corrupt = failure.kind == "corrupt"
        if corrupt and not hop and _input_is_damaged(request):
            request.abandoned = True  # only the client has a good copy; naming no worker asks it for that
            self.finish(request, replace(failure, role=role))
            return
        if corrupt and not request.source:
            self.on_strike(job.worker if job.path in _PUSHED else request.producer or job.worker)
        if request.source and request.payload:
            request.suspect = job.worker if corrupt else None
            context.send(request.source, wire.Keep(request.payload.ticket, check=corrupt))
        if retry == "no" or request.charges[hop] >= request.max_attempts:
            self.finish(request, replace(failure, role=role, worker=job.worker.name))
            return
        if retry != "surplus":
            context.retries[role, failure.kind] += 1
            log.info("retrying role %s: %s", role, failure.message, extra=about(request.id))
        request.alone |= retry == "alone"
        if retry == "charged":
            request.avoid += (job.worker,)
        staged_copy_is_gone = request.payload and request.payload.origin and not request.source
        if retry == "start_over" or staged_copy_is_gone or (corrupt and not request.source):
            self.start(request)
        else:
            self._enqueue(request, first=True)

    def _lose_source(self, request: Request) -> None:
        self._drop_payload(request)
        if not (request.job and (request.job.path or request.job.started)):
            self._context.retries[self._context.roles[request.hop], "start_over"] += 1
            log.info("starting over: a staged payload was lost", extra=about(request.id))
            self.start(request)

    def _enqueue(self, request: Request, *, first: bool) -> None:
        assert request.payload
        self._move(request, "role_waiting")
        balancer, size = self.balancers[request.hop], request.payload.size
        if request.payload.data is None and balancer.limits and size > max(map(max, balancer.limits)):
            role = self._context.roles[request.hop]
            failure = wire.too_large(size, f"role {role}", "receive_pool", *max(balancer.limits, key=max))
            self.finish(request, replace(failure, role=role))
            return
        balancer.enqueue(request, first=first)
        self.dispatch(request.hop)

    def _assign(self, request: Request, worker: Worker) -> None:
        context, payload, hop = self._context, request.payload, request.hop
        assert payload
        step = Step(hop, worker.name, request.attempts[hop] + 1, request.history[-1][2], context.now)
        request.steps.append(step)
        del request.steps[:-REMEMBERED_STEPS]
        job = request.job = Job(context.new_id(), worker, request, payload.size, step)
        assign = wire.Assign(
            job.id,
            request.token,
            request.id,
            hop,
            step.attempt,
            request.previous,
            payload,
            request.deadline - context.now,
            request.params,
            request.alone,
        )
        context.send(worker, assign)
        if payload.data is not None:
            job.path = "inline"
        elif request.source:
            self._grant_ahead(assign, request.source, worker)
        else:
            assign.payload = replace(payload, ticket=job.id.to_bytes(8))
            self.inputs[assign.payload.ticket] = request
        if payload.data is None:
            worker.lookahead = 0
        worker.jobs[job.id] = job
        if request not in worker.served:
            worker.served[request] = None
            request.served_by += (worker,)
        worker.assigned_bytes += job.size
        job.message_bytes = len(request.params) + len(payload.data or b"")
        worker.unstarted_bytes += job.message_bytes
        self._move(request, "role_transferring")

    def _grant_ahead(self, assign: wire.Assign, source: Worker, worker: Worker) -> None:
        """Hands the source a slot that the worker offered, which saves the two a message."""
        payload = assign.payload
        if not worker.offers or payload.size > worker.offers[-1].size:
            return
        if source.registration.origin.start_id not in worker.pushers:
            return  # they may share a host
        if sum(not job.path for job in worker.jobs.values()) < worker.registration.max_receives:
            offer = worker.offers.pop()
            assign.offer = offer.grant
            self._context.send(source, Grant(payload.ticket, replace(offer, size=payload.size)))

    def _close(self, job: Job, outcome: str) -> Request | None:
        """Takes a job off its worker's books, and returns the request if that still wants it."""
        worker = job.worker
        del worker.jobs[job.id]
        worker.assigned_bytes -= job.size
        worker.unstarted_bytes -= 0 if job.started else job.message_bytes
        self.balancers[worker.hop].rank(worker)
        return self._detach(job, outcome)

    def _detach(self, job: Job, outcome: str) -> Request | None:
        request, job.request = job.request, None
        if request:
            request.job = None
            job.step.ended_at, job.step.outcome = self._context.now, outcome
            if request.held_input:
                self.inputs.pop(job.id.to_bytes(8), None)
        return request

    def _withdraw(self, request: Request) -> None:
        """Takes a request out of whichever queue, job or download it is in."""
        if job := request.job:
            self._detach(job, "aborted")
            self._context.send(job.worker, wire.Abort(job.id))
        elif request.state == "role_waiting":
            self.balancers[request.hop].remove(request)
        if request.download:
            downloads, download = request.download
            downloads.cancel(download)
            request.download = None

    def _drop_payload(self, request: Request) -> None:
        if request.source and request.payload:
            del request.source.sources[request.payload.ticket]
            if not request.source.gone:
                self._context.send(request.source, wire.Drop(request.payload.ticket))
            request.source = request.suspect = None

    def _move(self, request: Request, state: State) -> None:
        history, census = request.history, self.ledger.census
        if state not in TRANSITIONS[request.state]:
            raise AssertionError(f"request {request.id!r} cannot become {state} after {history}")
        census[request.state, history[-1][1]] -= 1
        census[state, request.hop] += 1
        request.state = state
        history.append((state, request.hop, self._context.now))
        if len(history) > REMEMBERED_STEPS:
            del history[1]


def _input_is_damaged(request: Request) -> bool:
    assert request.input
    data = request.held_input.memory if request.held_input else request.input.data or b""
    return check_whole(request.input.seal, data, request.token, 0) is not None
