"""Tasks, their outputs and their assignments, and the one table of a task's moves."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

from disagg_transfer.basics import Entity
from disagg_transfer.controller.graph import Role
from disagg_transfer.wire.common import Parcel, Timings

if TYPE_CHECKING:
    from disagg_transfer.controller.requests import Request
    from disagg_transfer.controller.workers import Worker

TaskState = Literal["blocked", "queued", "transferring", "ready", "running", "done"]

# A task is blocked until its sources are done, and ready while it waits at a worker that has its inputs.
# To run again, it goes back to blocked.
MOVES: dict[TaskState, set[TaskState]] = {
    "blocked": {"queued"},
    "queued": {"transferring", "blocked"},
    "transferring": {"ready", "running", "blocked"},
    "ready": {"running", "blocked"},
    "running": {"done", "blocked"},
    "done": {"blocked"},
}
HAS_INPUTS = frozenset(("ready", "running", "done"))


class Output(Entity):
    """What one attempt of a task made for its followers, or what the client submitted."""

    chunks: list[Parcel]  # empty once no copy is left
    closed: bool = True
    digest: int = 0  # what its followers' seals are chained to
    maker: Worker | None = None
    holder: Worker | None = None  # who has the chunks that are not inline, unless the controller does
    suspect: Worker | None = None  # found it corrupt, and is to blame if the holder's copy is intact
    staged: bool = False  # not all of it was inline


class Task(Entity):
    """One request at one role."""

    request: Request
    role: Role
    state: TaskState = "blocked"
    queued_at: float = 0.0
    assignment: Assignment | None = None
    charges: int = 0  # failures that count towards max_attempts
    # What narrows its choice of workers:
    input_bytes: int = 0  # of its largest chunk that needs a slot
    output_bytes: int = 0  # once a worker has been too small for its output
    avoid: tuple[Worker, ...] = ()
    group_limit: int = 0  # after a crash: how many suspects may share a worker. At 1 it runs alone


class Assignment(Entity):
    """One try of a task at one worker. It stays on that worker's books until the daemon ends it."""

    id: int
    worker: Worker
    task: Task | None  # None once the task no longer wants it
    attempt: int
    queued_at: float
    assigned_at: float
    behind: bool  # its worker had no free place for it
    input_bytes: int = 0
    unread_bytes: int = 0  # of its message, until it starts
    arrived_at: float | None = None
    started_at: float | None = None
    ended_at: float | None = None
    path: str = ""
    recalled_for: Worker | None = None  # its own worker, if no other is meant to have it
    timings: Timings | None = None
    outcome: str = "open"
