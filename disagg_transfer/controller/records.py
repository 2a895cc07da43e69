"""What the controller knows about each client, worker, request and job."""

from __future__ import annotations

import mmap
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field

from disagg_transfer.controller.states import State
from disagg_transfer.wire.common import Failure, Parcel, Timings
from disagg_transfer.wire.downloads import Download, Downloads
from disagg_transfer.wire.peer import Destination
from disagg_transfer.wire.worker import FlushRunners, Register, Report, WorkerState

REMEMBERED_STEPS = 256


@dataclass(eq=False, slots=True)
class Client:
    peer: Hashable
    downloads: Downloads
    requests: dict[bytes, Request] = field(default_factory=dict)  # unfinished, by token
    results: dict[bytes, Held] = field(default_factory=dict)  # still to be fetched, by token
    stalled_s: float = 0.0


@dataclass(eq=False, slots=True)
class Worker:
    peer: Hashable
    name: str
    hop: int
    registration: Register
    downloads: Downloads
    report: Report
    jobs: dict[int, Job] = field(default_factory=dict)
    sources: dict[bytes, Request] = field(default_factory=dict)  # whose payloads it holds, by ticket
    offers: list[Destination] = field(default_factory=list)
    pushers: set[int] = field(default_factory=set)  # starts of the daemons that have pushed to it
    assigned_bytes: int = 0
    unstarted_bytes: int = 0  # of its jobs' messages, which it may not have read yet
    held_flushes: list[FlushRunners] = field(default_factory=list)  # until its jobs' inputs have arrived
    lookahead: int = 0  # see Balancer.pace
    jobs_done: int = 0
    picked: int = 0  # when it was last picked, as a count of picks
    rank: tuple[int, int, Worker] | None = None  # its entry among the workers with room
    silent_s: float = 0.0
    strikes: deque[float] = field(default_factory=deque)
    benched_until: float = 0.0
    in_rotation: bool = False
    gone: bool = False
    served: dict[Request, None] = field(default_factory=dict)  # the active requests that it has been given
    dismissed: bool = False  # see drains.py
    given_up: int = 0
    unattended_s: float = 0.0  # while it drains

    @property
    def state(self) -> WorkerState:
        if self.gone:
            return "gone"
        return "unhealthy" if self.report.state == "ready" and not self.in_rotation else self.report.state


@dataclass(eq=False, slots=True)
class Held:
    """A large input or result in the controller's own memory."""

    ticket: bytes
    memory: mmap.mmap

    @classmethod
    def of_size(cls, ticket: bytes, size: int) -> Held:
        return cls(ticket, mmap.mmap(-1, size, mmap.MAP_PRIVATE))

    def write(self, offset: int, data: bytes) -> None:
        self.memory[offset : offset + len(data)] = data


@dataclass(eq=False, slots=True)
class Job:
    """One assignment. It stays on its worker's books, wanted or not, until the daemon ends it."""

    id: int
    worker: Worker
    request: Request | None  # None once the request no longer wants it
    size: int
    step: Step
    message_bytes: int = 0
    path: str = ""
    started: bool = False


@dataclass(slots=True)
class Step:
    """What a trace shows of one job."""

    hop: int
    worker: str
    attempt: int
    queued_at: float
    assigned_at: float
    ended_at: float | None = None
    timings: Timings | None = None
    outcome: str = "open"


@dataclass(eq=False, slots=True)
class Request:
    token: bytes
    id: str
    client: Client | None
    watch: bool
    params: bytes
    input: Parcel | None
    max_attempts: int
    deadline: float
    number: int
    history: list[tuple[State, int, float]]
    attempts: list[int]  # per role: runs begun
    charges: list[int]  # per role: failures that count towards max_attempts
    state: State = "pending"
    hop: int = 0
    held_input: Held | None = None
    payload: Parcel | None = None  # the input of `hop`; after the last role, the result
    source: Worker | None = None  # where `payload` is staged
    producer: Worker | None = None  # who made `payload`
    previous: int = 0  # the digest that `payload` is chained to
    suspect: Worker | None = None  # found `payload` corrupt; to blame if the source's copy is intact
    job: Job | None = None
    served_by: tuple[Worker, ...] = ()
    alone: bool = False
    avoid: tuple[Worker, ...] = ()
    emitted: bool = False
    download: tuple[Downloads, Download] | None = None
    charged_bytes: int = 0
    steps: list[Step] = field(default_factory=list)
    failure: Failure | None = None
    abandoned: bool = False  # ended only because its client's connection did
