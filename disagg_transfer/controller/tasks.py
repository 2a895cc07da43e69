"""Tasks, their outputs and their assignments, and the one table of a task's moves."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

from disagg_transfer.basics import Entity
from disagg_transfer.config.graph import Role
from disagg_transfer.wire.common import Parcel, Portion, Timings

if TYPE_CHECKING:
    from disagg_transfer.controller.requests import Request
    from disagg_transfer.controller.workers import Worker

TaskState = Literal["blocked", "queued", "transferring", "ready", "running", "done", "skipped"]

# A task is blocked until its sources have ended, and ready while it waits at a worker that has its inputs.
# To run again, it goes back to blocked.
MOVES: dict[TaskState, set[TaskState]] = {
    "blocked": {"queued", "skipped"},
    "queued": {"transferring", "blocked"},
    "transferring": {"ready", "running", "blocked"},
    "ready": {"running", "blocked"},
    "running": {"done", "blocked"},
    "done": {"blocked"},
    "skipped": {"blocked"},
}
ENDED = frozenset(("done", "skipped"))
NEEDS_NO_COPY = frozenset(("ready", "running", *ENDED))


class Output(Entity):
    """What one attempt of a task made for its followers, or what the client submitted."""

    task: Task | None
    chunks: list[Chunk]
    portions: dict[int, Portion]  # by follower
    maker: Worker | None = None
    closed: bool = True


class Chunk(Entity):
    output: Output
    sequence: int
    parcel: Parcel | None  # None once no copy is left
    digest: int  # what its followers' seals are chained to
    staged: bool  # it is not inline, so its maker or the controller's buffer holds it
    delivered: bool = False  # its maker may evict it
    suspect: Worker | None = None  # found it corrupt, and is to blame if its maker's copy is intact


class Task(Entity):
    """One request, or one part of it, at one role."""

    request: Request
    role: Role
    part: int | None = None
    attempts: int = 0  # runs begun
    state: TaskState = "blocked"
    inputs: list[Chunk] = []  # unless it is blocked
    output: Output | None = None
    queued_at: float = 0.0
    assignment: Assignment | None = None
    charges: int = 0  # failures that count towards max_attempts
    # What narrows its choice of workers:
    input_bytes: int = 0  # of the chunks that need a slot
    output_bytes: int = 0  # once a worker has been too small for its output
    avoid: tuple[Worker, ...] = ()
    group_limit: int = 0  # after a crash: how many suspects may share a worker. At 1 it runs alone

    def count_attempt(self, attempt: int) -> None:
        self.attempts = attempt
        if attempt > self.request.attempts[self.role.index]:
            self.request.attempts[self.role.index] = attempt


class Assignment(Entity):
    """One try of a task at one worker. It stays on that worker's books until the daemon ends it."""

    id: int
    worker: Worker
    task: Task | None  # None once the task no longer wants it
    part: int | None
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
