"""What several commands pick out of the controller's answers, and how they word it."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from disagg_transfer.cli.terminal import format_duration, table
from disagg_transfer.config.values import format_size
from disagg_transfer.diagnostics.load import ready_workers
from disagg_transfer.errors import DisaggError
from disagg_transfer.wire.worker import mixed_code

if TYPE_CHECKING:
    from rich.table import Table

_NAMED_DEADLOCKS = 5


def known(request_id: str, answer: dict[str, Any] | None) -> dict[str, Any]:
    if answer is None:
        raise DisaggError(f"the controller knows no request {request_id!r}; it forgets finished ones in time")
    return answer


def request_headlines(request: dict[str, Any]) -> list[str]:
    place = f" on {request['worker']}" if request["worker"] else ""
    cause = ": ".join(filter(None, (request["error_type"], request["error"])))
    error = [f"error: {cause}"] if cause else []
    error += [f"  {line}" for line in (request["traceback"] or "").splitlines()]
    roles = ", ".join(f"{role} {state}" for role, state in request["roles"].items())
    return [f"request {request['request_id']}: {request['state']}{place}", *error, f"roles: {roles}"]


def pipeline_headline(status: dict[str, Any]) -> str:
    requests = status["requests"]
    states = ", ".join(f"{count} {state}" for state, count in requests["by_state"].items())
    return (
        f"pipeline {status['pipeline']}: {requests['total']} requests, {requests['active']} active"
        + (f" ({states})" if states else "")
        + f", {status['violations']} violations"
    )


def pipeline_footnotes(status: dict[str, Any]) -> Iterator[str]:
    """What an operator should look into."""
    if oldest := status["oldest_request"]:
        age = format_duration(oldest["age_s"])
        yield f"oldest active request: {oldest['request_id']} ({oldest['state']}, {age} old)"
    for deadlock in status["deadlocks"][:_NAMED_DEADLOCKS]:
        yield deadlock["reason"]
    for role in status["roles"]:
        if not ready_workers(status, role["name"]):
            yield f"role {role['name']} has no ready worker"
        if len(role["codes"]) > 1:
            yield mixed_code(role["name"], role["codes"])
    for worker in status["workers"]:
        if worker["problem"] not in (None, "it has left"):  # in order, as after `scale`
            yield f"{worker['name']}: {worker['problem']}"


def role_headlines(role: dict[str, Any]) -> Iterator[str]:
    if sizes := {int(size): jobs for size, jobs in role["batch_sizes"].items()}:
        mean = sum(sizes.values()) / sum(jobs / size for size, jobs in sizes.items())
        yield f"role {role['name']}: batches of {mean:.1f} on average, and at most {max(sizes)}"
    if known := role["affinity_hits"] + role["affinity_misses"]:
        yield f"role {role['name']}: {role['affinity_hits'] / known:.0%} affinity hits, of {known} jobs"


def workers_table(workers: list[dict[str, Any]]) -> "Table":
    rows = [
        {
            "worker": worker["name"],
            "role": worker["role"],
            "state": worker["state"],
            "transport": worker["transport"],
            "open": worker["jobs_open"],
            "done": worker["jobs_done"],
            "send": _use(worker["send_used_bytes"], worker["send_pool_bytes"]),
            "receive": _use(worker["receive_used_bytes"], worker["receive_pool_bytes"]),
        }
        for worker in workers
    ]
    # These are rarely anything but zero, and take a column only when they are.
    for key in ("overflow_used_bytes", "quarantined_bytes", "kept_bytes", "violations"):
        if any(worker[key] for worker in workers):
            for row, worker in zip(rows, workers, strict=True):
                row[key.partition("_")[0]] = format_size(worker[key]) if "bytes" in key else worker[key]
    return table(list(rows[0]) if rows else [], (list(row.values()) for row in rows), text_columns=4)


def runners_table(workers: list[dict[str, Any]]) -> "Table":
    rows = (
        (w["name"], w["code"] or "-", format_size(w["runner_memory_bytes"]), f"{w['runner_cpu_cores']:.0%}")
        for w in workers
        if w["runner_pids"]
    )
    return table(("runners of", "code", "memory", "cpu"), rows, text_columns=2)


def _use(used_bytes: int, size_bytes: int) -> str:
    return f"{used_bytes / size_bytes:.0%} of {format_size(size_bytes)}" if size_bytes else "-"
