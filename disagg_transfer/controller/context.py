"""What all parts of the controller share: the time, the books, and the messages going out."""

import operator
import random
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field

from disagg_transfer.config import Config
from disagg_transfer.controller.records import Client, Worker
from disagg_transfer.wire.common import PHASES, Message, PhaseObserver

_CATCHING_UP_S = 1.0


@dataclass(slots=True)
class RoleTotals:
    jobs_done: int = 0
    seconds: tuple[float, ...] = (0.0,) * len(PHASES)


@dataclass(eq=False)
class Context:
    config: Config
    random: random.Random
    now: float = 0.0
    epoch: float = 0.0  # added to `now`, it gives the time of day
    excused_until: float = 0.0  # a worker that is lost before then gave up on a stalled controller
    closing: bool = False
    outbox: list[tuple[Hashable, Message]] = field(default_factory=list)
    retries: Counter[tuple[str, str]] = field(default_factory=Counter)  # by role and cause
    on_job_done: PhaseObserver | None = None

    def __post_init__(self) -> None:
        self.roles = [role.name for role in self.config.roles]
        self.totals = [RoleTotals() for _ in self.roles]
        # Ids start at random, so that none is mistaken for one from an earlier start.
        self._last_id = self.random.getrandbits(62)

    def set_time(self, now: float) -> None:
        if self.now and now > self.now + self.config.controller.worker_timeout_s:
            self.excused_until = now + _CATCHING_UP_S
        self.now = now

    def new_id(self) -> int:
        self._last_id += 1
        return self._last_id

    def count_job(self, hop: int, seconds: tuple[float, ...]) -> None:
        totals = self.totals[hop]
        totals.jobs_done += 1
        totals.seconds = tuple(map(operator.add, totals.seconds, seconds))
        if self.on_job_done:
            self.on_job_done(self.roles[hop], seconds)

    def send(self, to: Client | Worker, message: Message) -> None:
        self.outbox.append((to.peer, message))
