"""Requests that a job of this same pipeline has submitted, and that need the worker which that job holds.

A job that is blocked in `Client.run` holds its whole runner, so the deadlock is certain, and the request
fails. Any other job may or may not be waiting for what it has submitted, so that is only reported.
"""

from typing import Any

from disagg_transfer.config import Config
from disagg_transfer.controller.placement import Placement, fits
from disagg_transfer.controller.requests import Request
from disagg_transfer.controller.scheduler import Scheduler
from disagg_transfer.controller.tasks import Task
from disagg_transfer.controller.workers import Worker
from disagg_transfer.wire.common import Failure

_NAMED_CALLERS = 3


class Nesting:
    def __init__(self, config: Config, placements: list[Placement], scheduler: Scheduler) -> None:
        self._config = config
        self._placements = placements
        self._scheduler = scheduler
        self._nested: list[Request] = []  # the oldest first
        self._stuck: dict[Request, Task] = {}  # at the last tick, each with the task that waits

    def on_submitted(self, request: Request, caller_job: int, blocks_caller: bool) -> None:
        """The job may be another pipeline's, whose ids are not ours."""
        for placement in self._placements:
            for worker in placement.workers:
                if caller := worker.jobs.get(caller_job):
                    request.caller = caller
                    # A program with several places may have other threads that take jobs.
                    has_one_taker = (
                        self._config.roles[worker.role.index].handler or worker.registration.concurrency == 1
                    )
                    request.blocks_caller = blocks_caller and bool(has_one_taker)
                    self._nested.append(request)
                    return

    def tick(self) -> None:
        self._nested = [each for each in self._nested if not each.outcome and _has_caller(each)]
        suspected = self._stuck
        self._stuck = self._find_stuck(self._nested)
        certain = self._find_stuck([each for each in self._stuck if each.blocks_caller and each in suspected])
        if certain:
            request, task = certain.popitem()
            message = f"a handler called its own pipeline, which would deadlock: {self.explain(request)}"
            self._scheduler.finish(request, Failure("failed", message, "invalid", task.role.name))

    def explain(self, request: Request) -> str | None:
        task = self._stuck.get(request)
        if task is None or request.outcome:
            return None
        callers = (
            each.caller for each in self._stuck if each.caller and each.caller.worker.role is task.role
        )
        holders = dict.fromkeys(
            f"{job.task.request.id!r} on {job.worker.name}" for job in callers if job.task
        )
        names = ", ".join([*holders][:_NAMED_CALLERS]) or "a job that is over"
        return (
            f"request {request.id!r} waits for role {task.role.name}, whose places are all held by jobs that "
            f"wait for requests of their own ({names})"
        )

    def describe(self) -> list[dict[str, Any]]:
        reasons = {request.id: self.explain(request) for request in self._stuck}
        return [{"request_id": id, "reason": reason} for id, reason in reasons.items() if reason]

    def _find_stuck(self, suspects: list[Request]) -> dict[Request, Task]:
        """Those that can move only if one of themselves does."""
        while True:
            by_worker: dict[Worker, list[Request]] = {}
            for request in suspects:
                assert request.caller
                by_worker.setdefault(request.caller.worker, []).append(request)
            stuck = {
                request: task
                for request in suspects
                for tasks in request.tasks
                for task in tasks
                if self._has_no_place(task, by_worker)
            }
            if len(stuck) == len(suspects):
                return stuck
            suspects = list(stuck)

    def _has_no_place(self, task: Task, by_worker: dict[Worker, list[Request]]) -> bool:
        if task.state == "running" and (job := task.assignment):
            # An async handler's runner opens jobs even while its event loop is blocked.
            blockers = (each for each in by_worker.get(job.worker, ()) if each.blocks_caller)
            return any(
                each.history[0][2] <= job.assigned_at and _shares_runners(each, task) for each in blockers
            )
        if task.state not in ("queued", "transferring", "ready"):
            return False
        workers = self._placements[task.role.index].workers
        hopes = [
            each
            for each in workers
            if each.state == "starting" or (each.state != "drained" and fits(task, each))
        ]
        return bool(hopes) and all(_is_held(each, task, by_worker.get(each, [])) for each in hopes)


def _has_caller(request: Request) -> bool:
    return bool(request.caller and request.caller.id in request.caller.worker.jobs)


def _shares_runners(request: Request, task: Task) -> bool:
    assert request.caller
    return request.caller.worker.loaded is None or request.caller.version == task.version


def _is_held(worker: Worker, task: Task, nested: list[Request]) -> bool:
    nested = [each for each in nested if _shares_runners(each, task)]
    callers = {each.caller for each in nested}
    return any(each.blocks_caller for each in nested) or len(callers) >= worker.registration.concurrency
