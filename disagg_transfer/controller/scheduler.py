"""Moves tasks: into queues, onto workers and off them, and to the end of their request.

Recovery is two rules, both in `_reset`. When an output that is still needed has no copy left, its task runs
again. When a task runs again, so does every task that used its output, since handlers need not be
deterministic. outcomes.py decides whether a task that has failed may run again.
"""

import logging
import math
from collections.abc import Iterator

from msgspec.structs import replace

from disagg_transfer.basics import Clock
from disagg_transfer.canary.seal import chained
from disagg_transfer.controller.advance_grants import AdvanceGrants
from disagg_transfer.controller.buffer import Buffer
from disagg_transfer.controller.graph import CLIENT, Graph
from disagg_transfer.controller.placement import UNREAD_BYTES, Placement
from disagg_transfer.controller.requests import KEPT_STEPS, Request, Requests
from disagg_transfer.controller.tasks import HAS_INPUTS, MOVES, Assignment, Output, Task, TaskState
from disagg_transfer.controller.workers import Outbox, Worker
from disagg_transfer.logs import about
from disagg_transfer.wire import client as to_client
from disagg_transfer.wire import worker as wire
from disagg_transfer.wire.common import Failure, Parcel

log = logging.getLogger(__name__)

_REVIEW_AFTER_S = 0.005


class Scheduler:
    def __init__(
        self,
        graph: Graph,
        requests: Requests,
        placements: list[Placement],
        buffer: Buffer,
        grants: AdvanceGrants,
        clock: Clock,
        ids: Iterator[int],
        outbox: Outbox,
    ) -> None:
        self._graph, self._requests, self._placements, self._buffer = graph, requests, placements, buffer
        self._grants, self._clock, self._ids, self._outbox = grants, clock, ids, outbox
        self.review_at = math.inf  # set while tasks wait, for shedding and recalls

    def advance(self, request: Request, *, first: bool = False) -> None:
        """Queues each task whose sources are done."""
        outputs = request.outputs
        if request.client and request in request.client.suspended:
            return
        for task in request.tasks:
            if task.state == "blocked" and not request.outcome:
                for source in task.role.sources:
                    if not ((output := outputs[source]) and output.closed):
                        break
                else:
                    self._enqueue(task, first)

    def run_again(self, task: Task, worker: Worker | None = None) -> None:
        """On `worker`, if one is given and the task's inputs are still there."""
        self._reset(task)
        if worker and all(task.request.outputs[source] for source in task.role.sources):
            task.queued_at = self._clock.now
            self._move(task, "queued")
            self.assign(task, worker)
        self.advance(task.request, first=True)

    def start_over(self, request: Request) -> None:
        for index in self._graph.followers[CLIENT]:
            self._reset(request.tasks[index])
        self.advance(request, first=True)

    def lose_copy(self, request: Request, index: int) -> bool:
        """Whether a task had yet to get that role's output, so that the role runs again."""
        self.drop_copy(request.outputs[index])
        followers = [request.tasks[each] for each in self._graph.followers[index]]
        if followers and all(follower.state in HAS_INPUTS for follower in followers):
            return False
        self.run_again(request.tasks[index])
        return True

    def drop_copy(self, output: Output | None) -> None:
        if output:
            if holder := output.holder:
                for chunk in output.chunks:
                    if holder.staged.pop(chunk.ticket, None) and holder.gone_at is None:
                        self._outbox.append((holder.peer, wire.Drop(chunk.ticket)))
            output.chunks, output.holder, output.suspect = [], None, None

    def finish(self, request: Request, failure: Failure | None) -> None:
        """Ends a request, and answers its client."""
        if failure:
            request.failure = failure
            request.outcome = failure.error if failure.error in ("timed_out", "cancelled") else "failed"
            if failure.error != "cancelled":
                cause = replace(failure, traceback="").to_error()  # the worker has logged the traceback
                log.warning("%s: %s", request.outcome, cause, extra=about(request.id))
            for task in request.tasks:
                self._withdraw(task)
        else:
            request.outcome = "done"
        self._answer(request)
        for output in request.outputs:
            if output and output.holder:
                self.drop_copy(output)
        if request.held_input:
            self._buffer.free(request.held_input)
        self._buffer.forget_result(request)
        self._buffer.input_bytes -= request.charged_bytes
        request.history.append(("", request.outcome, self._clock.now))
        request.tasks, request.outputs, request.params, request.held_input = [], [], b"", None
        self._requests.retire(request)

    def dispatch(self, placement: Placement) -> None:
        while (placement.queue or placement.lanes) and (pair := placement.next_pair()):
            self.assign(*pair)

    def assign(self, task: Task, worker: Worker) -> None:
        """The task must be out of its queue."""
        request, now, placement = task.request, self._clock.now, self._placements[task.role.index]
        behind = len(worker.jobs) + worker.report.stale_jobs >= worker.registration.concurrency
        attempt = request.attempts[task.role.index] + 1
        job = task.assignment = Assignment(
            next(self._ids), worker, task, attempt, task.queued_at, now, behind
        )
        worker.jobs[job.id], placement.unstarted[job], worker.isolating = job, None, task.group_limit == 1
        request.assignments.append(job)
        del request.assignments[:-KEPT_STEPS]
        inputs: list[wire.Input] = []
        assign = wire.Assign(
            job.id, request.token, request.id, attempt, inputs, request.deadline - now, request.params
        )
        self._outbox.append((worker.peer, assign))
        job.unread_bytes = len(request.params)
        for source in task.role.sources:
            output = request.outputs[source]
            assert output and output.chunks
            # From the outputs as they stand, so that a seal from a replaced attempt fails the check.
            previous = 0 if source == CLIENT else self._chain(request, source)
            for sequence, chunk in enumerate(output.chunks):
                job.input_bytes += chunk.size
                offer = 0
                if chunk.data is not None:
                    job.unread_bytes += chunk.size
                elif output.holder:
                    offer = self._grants.hand_out(chunk, output.holder, worker)
                inputs.append(wire.Input(source + 1, previous, chunk, sequence, offer))
        worker.input_bytes += job.input_bytes
        worker.unread_bytes += job.unread_bytes
        self._move(task, "transferring")
        if task.input_bytes:
            worker.lookahead = 0
        else:
            job.arrived_at = now
            self._move(task, "ready", shown=len(worker.jobs) > 1)
        placement.rank(worker)
        if len(worker.jobs) > 1 and self.review_at == math.inf:
            self.review_at = now + _REVIEW_AFTER_S

    def on_arrived(self, worker: Worker, message: wire.Arrived) -> None:
        job = worker.jobs.get(message.job)
        if job is None or job.arrived_at is not None:
            return
        job.arrived_at, job.path = self._clock.now, message.path
        if (task := job.task) and task.state == "transferring":
            self._move(task, "ready", shown=len(worker.jobs) > 1)
            for source in task.role.sources:
                self._on_delivered(task.request, source, job)

    def on_started(self, worker: Worker, message: wire.Started | wire.Done) -> None:
        job = worker.jobs.get(message.job)
        if job is None or job.started_at is not None:
            return
        job.started_at, placement = self._clock.now, self._placements[worker.role.index]
        was_throttled = worker.unread_bytes >= UNREAD_BYTES
        worker.unread_bytes, job.unread_bytes = worker.unread_bytes - job.unread_bytes, 0
        if task := job.task:
            del placement.unstarted[job]
            task.request.attempts[task.role.index] += 1
            self._move(task, "running")
        if was_throttled:
            placement.rank(worker)
            self.dispatch(placement)

    def on_emitted(self, worker: Worker, message: wire.Emitted) -> None:
        job = worker.jobs.get(message.job)
        if job and job.task and (request := job.task.request).watch and request.client:
            request.emitted = True
            event = to_client.Event(request.token, worker.role.name, job.attempt, message.value)
            self._outbox.append((request.client.peer, event))

    def complete(self, task: Task, worker: Worker, chunks: list[Parcel]) -> None:
        """Its assignment must have been closed."""
        request, followers = task.request, self._graph.followers
        self._move(task, "done")
        task.avoid, task.group_limit = (), 0
        output = request.outputs[task.role.index] = Output(chunks, maker=worker)
        for chunk in chunks:
            if chunk.seal:
                output.digest = chained(output.digest, chunk.seal.digest)
            if chunk.data is None:
                chunk.origin, output.holder, output.staged = worker.registration.origin, worker, True
                worker.staged[chunk.ticket] = request
        for source in task.role.sources:
            for follower in followers[source]:
                if request.tasks[follower].state != "done":
                    break
            else:
                self.drop_copy(None if source == CLIENT else request.outputs[source])
        if followers[task.role.index]:
            self.advance(request)
        elif chunks[-1].data is not None:
            self.finish(request, None)
        elif failure := self._buffer.too_large("a result", chunks[-1].size):
            self.finish(request, failure)
        else:
            self._buffer.collect(request)

    def close(self, job: Assignment, outcome: str) -> Task | None:
        """Takes a job off its worker's books, and returns the task if that still wants it."""
        worker = job.worker
        del worker.jobs[job.id]
        worker.input_bytes -= job.input_bytes
        worker.unread_bytes -= job.unread_bytes
        worker.isolating = False
        self._placements[worker.role.index].rank(worker)
        return self._detach(job, outcome)

    def refuse_if_too_large(self, task: Task) -> bool:
        if workers := self._placements[task.role.index].too_small(task):
            role, limits = (
                task.role.name,
                max((each.registration for each in workers), key=lambda each: each.largest_input_bytes),
            )
            sizes = limits.receive_pool_bytes, limits.overflow_bytes
            failure = wire.too_large(task.input_bytes, f"role {role}", "receive_pool", *sizes)
            if task.input_bytes <= limits.largest_input_bytes:
                failure.message = f"no worker of role {role} is large enough for this request any more"
            self.finish(task.request, replace(failure, role=role))
        return bool(workers)

    def _enqueue(self, task: Task, first: bool) -> None:
        placement, task.queued_at, task.input_bytes = self._placements[task.role.index], self._clock.now, 0
        self._move(task, "queued")
        for source in task.role.sources:
            if (output := task.request.outputs[source]) and output.staged:
                sizes = (chunk.size for chunk in output.chunks if chunk.data is None)
                task.input_bytes = max(task.input_bytes, *sizes)
        if task.input_bytes and self.refuse_if_too_large(task):
            return
        placement.queue[task] = None
        if first:
            placement.queue.move_to_end(task, last=False)
        while pair := placement.next_pair():
            self.assign(*pair)
            if not placement.queue and not placement.lanes:
                return
        if self.review_at == math.inf:
            self.review_at = task.queued_at + _REVIEW_AFTER_S

    def _reset(self, task: Task) -> None:
        request, index, was = task.request, task.role.index, task.state
        if was == "blocked":
            return
        self._withdraw(task)
        self._move(task, "blocked", shown=False)
        self.drop_copy(request.outputs[index])
        request.outputs[index] = None
        if not self._graph.followers[index]:
            self._buffer.forget_result(request)
        for follower in self._graph.followers[index]:
            self._reset(request.tasks[follower])
        for source in task.role.sources:
            if (output := request.outputs[source]) and not output.chunks:
                self._reset(request.tasks[source])
            elif output and output.holder and was != "queued":
                for chunk in output.chunks:
                    if chunk.data is None:
                        self._outbox.append(
                            (output.holder.peer, wire.Keep(chunk.ticket, bool(output.suspect)))
                        )

    def _withdraw(self, task: Task) -> None:
        if job := task.assignment:
            self._detach(job, "aborted")
            self._outbox.append((job.worker.peer, wire.Abort(job.id)))
        elif task.state == "queued":
            self._placements[task.role.index].remove(task)

    def _detach(self, job: Assignment, outcome: str) -> Task | None:
        task, job.task = job.task, None
        if task:
            task.assignment, job.ended_at, job.outcome = None, self._clock.now, outcome
            if job.started_at is None:
                del self._placements[task.role.index].unstarted[job]
        return task

    def _on_delivered(self, request: Request, source: int, job: Assignment) -> None:
        output = request.outputs[source]
        if not (output and output.holder):
            return
        if job.path in wire.PUSHED:
            self._grants.on_pushed(output.holder, job.worker)
        if all(request.tasks[follower].state in HAS_INPUTS for follower in self._graph.followers[source]):
            peer = output.holder.peer
            self._outbox += [
                (peer, wire.Delivered(each.ticket)) for each in output.chunks if each.data is None
            ]

    def _chain(self, request: Request, index: int) -> int:
        digest = 0
        for source in self._graph.roles[index].sources:
            output = request.outputs[source]
            assert output
            digest = chained(digest, output.digest)
        return digest

    def _answer(self, request: Request) -> None:
        client, request.client = request.client, None
        if client is None:
            return
        del client.requests[request.token]
        client.suspended.pop(request, None)
        client.input_bytes -= request.charged_bytes
        if request.failure:
            self._outbox.append((client.peer, to_client.Failed(request.token, request.failure)))
            return
        output = request.outputs[len(request.tasks) - 1]
        assert output and output.maker
        payload, held, request.held_result = output.chunks[-1], request.held_result, None
        if held:
            if unfetched := client.results.get(request.token):
                self._buffer.free(unfetched)
            client.results[request.token], payload = (
                held,
                Parcel(payload.size, payload.seal, ticket=held.ticket),
            )
        result = to_client.Result(request.token, payload, output.maker.name)
        if max(request.attempts) > 1:
            result.attempts = {
                role: n for role, n in zip(self._graph.names, request.attempts, strict=True) if n > 1
            }
        self._outbox.append((client.peer, result))

    def _move(self, task: Task, state: TaskState, shown: bool = True) -> None:
        history = task.request.history
        if state not in MOVES[task.state]:
            raise AssertionError(
                f"a task of {task.request.id!r} cannot go from {task.state} to {state}: {history}"
            )
        task.state = state
        if shown:
            history.append((task.role.name, state, self._clock.now))
            if len(history) > KEPT_STEPS:
                del history[1]
