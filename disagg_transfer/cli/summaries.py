"""What several commands pick out of the controller's answers, and how they word it."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from disagg_transfer.cli.terminal import format_duration, table
from disagg_transfer.config.graph import CLIENT_NAME
from disagg_transfer.config.values import format_size
from disagg_transfer.diagnostics.load import ready_workers
from disagg_transfer.errors import DisaggError
from disagg_transfer.system.logs import printable
from disagg_transfer.wire.worker import mixed_code

if TYPE_CHECKING:
    from rich.console import RenderableType
    from rich.table import Table

_NAMED_DEADLOCKS = 5


def known(request_id: str, answer: dict[str, Any] | None) -> dict[str, Any]:
    if answer is None:
        raise DisaggError(f"the controller knows no request {request_id!r}; it forgets finished ones in time")
    return answer


def request_headlines(request: dict[str, Any]) -> list[str]:
    place = f" on {request['worker']}" if request["worker"] else ""
    lines = [f"request {request['request_id']}: {request['state']}{place}"]
    cause = ": ".join(part for part in (request["error_type"], request["error"]) if part)
    if cause:
        lines.append(f"error: {cause}")
    if request["traceback"]:
        lines += [f"  {line}" for line in request["traceback"].splitlines()]
    roles = ", ".join(f"{role} {state}" for role, state in request["roles"].items())
    lines.append(f"roles: {roles}")
    return lines


def pipeline_headline(status: dict[str, Any]) -> str:
    requests = status["requests"]
    states = ", ".join(f"{count} {state}" for state, count in requests["by_state"].items())
    headline = f"pipeline {status['pipeline']}: {requests['total']} requests, {requests['active']} active"
    if states:
        headline += f" ({states})"
    return f"{headline}, {status['violations']} violations"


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
        if worker["problem"] not in (None, "it has left"):  # leaving in order, as after `scale`, is no fault
            yield f"{worker['name']}: {worker['problem']}"
        if count := worker["overflows"]:
            yield f"{worker['name']}: {count} overflows, which are slow; raise its send_pool or receive_pool"


def calls_and_sessions(status: dict[str, Any]) -> Iterator[str]:
    """Which roles are called, and which read a client's stream."""
    for role in status["roles"]:
        name = role["name"]
        if callers := [each["name"] for each in status["roles"] if name in each["calls"]]:
            line = f"role {name}: called by {' and '.join(callers)}, {role['jobs_done']} calls answered"
            if status["requests"]["by_state"].get("done"):
                line += f", {role['jobs_per_request']:.1f} a request"
            yield line
        if role["stream_from"] == CLIENT_NAME:
            yield f"role {name}: reads the client's stream, {role['running']} open"


def role_headlines(role: dict[str, Any]) -> Iterator[str]:
    sizes = {int(size): jobs for size, jobs in role["batch_sizes"].items()}
    if sizes:
        mean = sum(sizes.values()) / sum(jobs / size for size, jobs in sizes.items())
        yield f"role {role['name']}: batches of {mean:.1f} on average, and at most {max(sizes)}"
    keyed_jobs = role["affinity_hits"] + role["affinity_misses"]
    if keyed_jobs:
        hit_share = role["affinity_hits"] / keyed_jobs
        yield f"role {role['name']}: {hit_share:.0%} affinity hits, of {keyed_jobs} jobs"


def workers_table(workers: list[dict[str, Any]]) -> "Table":
    rows = [
        {
            "worker": worker["name"],
            "role": worker["role"],
            "state": worker["state"],
            "transport": worker["transport"],
            "encrypted": "yes" if worker["encrypted"] else "no",
            "open": worker["jobs_open"],
            "done": worker["jobs_done"],
            "send": _use(worker["send_used_bytes"], worker["send_pool_bytes"]),
            "receive": _use(worker["receive_used_bytes"], worker["receive_pool_bytes"]),
        }
        for worker in workers
    ]
    # These figures are nearly always zero, and get a column only when one of them is not.
    for key in ("overflow_used_bytes", "quarantined_bytes", "kept_bytes", "violations"):
        if any(worker[key] for worker in workers):
            for row, worker in zip(rows, workers, strict=True):
                row[key.partition("_")[0]] = format_size(worker[key]) if "bytes" in key else worker[key]
    headings = list(rows[0]) if rows else []
    return table(headings, [list(row.values()) for row in rows], text_columns=5)


def runners_table(workers: list[dict[str, Any]]) -> "Table":
    rows = (
        (
            worker["name"],
            worker["code"] or "-",
            format_size(worker["runner_memory_bytes"]),
            f"{worker['runner_cpu_cores']:.0%}",
        )
        for worker in workers
        if worker["runner_pids"]
    )
    return table(("runners of", "code", "memory", "cpu"), rows, text_columns=2)


def store_summary(status: dict[str, Any]) -> list["RenderableType"]:
    """Nothing, for a pipeline that does not use the store."""
    from rich.text import Text

    store = status["store"]
    if not any(store.values()):
        return []
    size = f"{store['keys']} keys, {format_size(store['bytes'])}"
    lines = ["", f"store: {size}, {store['hits']} hits, {store['misses']} misses"]
    for key, version in store["versions"].items():
        lines.append(f"{key} has no value" if version is None else f"{key} has version {version}")
    rows = [
        {
            "store of": worker["name"],
            "applied": _applied(worker["versions"], store["versions"]),
            "used": f"{format_size(worker['store_used_bytes'])} of {format_size(worker['store_bytes'])}",
        }
        for worker in status["workers"]
        if worker["store_bytes"] and worker["state"] != "gone"
    ]
    headings = ["store of", "applied", "used"] if store["versions"] else ["store of", "used"]
    cells = ([row[heading] for heading in headings] for row in rows)
    return [
        *(Text(printable(line)) for line in lines),
        table(headings, cells, text_columns=len(headings) - 1),
    ]


def _applied(versions: dict[str, int], current: dict[str, int | None]) -> str:
    described = []
    for key, version in versions.items():
        is_behind = version < (current.get(key) or 0)
        described.append(f"{key} {version} (behind)" if is_behind else f"{key} {version}")
    return ", ".join(described) or "-"


def _use(used_bytes: int, size_bytes: int) -> str:
    return f"{used_bytes / size_bytes:.0%} of {format_size(size_bytes)}" if size_bytes else "-"
