"""The controller's books as `status` and `trace` show them."""

from collections import Counter
from typing import Any

from msgspec import to_builtins

from disagg_transfer.controller.ledger import Ledger
from disagg_transfer.controller.records import Request, Step, Worker
from disagg_transfer.controller.states import public_name

_CUT_SHORT = "whatever was left when it went away"


def describe_requests(ledger: Ledger, roles: list[str]) -> dict[str, Any]:
    by_state: Counter[str] = Counter()
    for (state, hop), count in ledger.census.items():
        by_state[public_name(state, roles[hop])] += count
    return {"total": ledger.total, "active": ledger.active, "by_state": dict(+by_state)}


def describe_worker(worker: Worker) -> dict[str, Any]:
    registration, report = worker.registration, worker.report
    usage = to_builtins(report.usage)
    return {
        "name": worker.name,
        "role": registration.role,
        "state": worker.state,
        "transport": registration.transport,
        "address": registration.origin.address,
        "pid": registration.pid,
        "runner_pids": [] if worker.gone else report.runner_pids,
        "concurrency": registration.concurrency,
        "given_up": [*report.given_up, *[_CUT_SHORT] * (worker.gone and report.state == "draining")],
        "jobs_open": len(worker.jobs),
        "jobs_done": worker.jobs_done,
        **(dict.fromkeys(usage, 0) if worker.gone else usage),
        **to_builtins(report.counters),
    }


def describe_request(request: Request, roles: list[str]) -> dict[str, Any]:
    """Times are seconds since the request was submitted, on the controller's clock."""
    began = request.history[0][2]
    return {
        "request_id": request.id,
        "state": public_name(request.state, roles[request.hop]),
        "worker": request.job.worker.name if request.job else None,
        "attempts": dict(zip(roles, request.attempts, strict=True)),
        "error": request.failure.message if request.failure else None,
        "history": [
            {"state": public_name(state, roles[hop]), "at_s": at - began}
            for state, hop, at in request.history
        ],
    }


def describe_trace(request: Request, roles: list[str], now: float) -> dict[str, Any]:
    began = request.history[0][2]
    jobs = [
        {
            "role": roles[step.hop],
            "worker": step.worker,
            "attempt": step.attempt,
            "outcome": step.outcome,
            "path": step.timings.path if step.timings else None,
            "spans": _spans(step, began, now),
        }
        for step in request.steps
    ]
    return describe_request(request, roles) | {"jobs": jobs}


def _spans(step: Step, began: float, now: float) -> list[dict[str, Any]]:
    """Workers report durations only. They are laid end to end from the controller's own timestamps."""
    phases = [("queue", step.assigned_at - step.queued_at)]
    if timings := step.timings:
        phases += [
            ("transfer", timings.transfer_s),
            ("queue", timings.wait_s),
            ("load", timings.load_s),
            ("compute", timings.compute_s),
            ("stage", timings.stage_s),
        ]
    else:
        phases.append((step.outcome, (now if step.ended_at is None else step.ended_at) - step.assigned_at))
    spans, start_s = [], step.queued_at - began
    for phase, duration_s in phases:
        spans.append({"phase": phase, "start_s": start_s, "duration_s": duration_s})
        start_s += duration_s
    return spans
