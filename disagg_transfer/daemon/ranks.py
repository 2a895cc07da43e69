"""The runners that are attached, one per rank. They come and go as a group, and hear the same things."""

from dataclasses import dataclass

from disagg_transfer.daemon.context import Context
from disagg_transfer.wire.common import Message, Refused, version_mismatch
from disagg_transfer.wire.local import Attach, Attached, Batch, Close, Take

MAX_LEAD_BATCHES = 1024  # how far one rank may run ahead of another
RANK_GRACE_S = 3.0  # for the other ranks to end a job or flush that one has failed


@dataclass(slots=True)
class Rank:
    number: int
    pid: int
    flushes: bool
    takes: int = 0


@dataclass(slots=True, eq=False)
class OpenTake:
    max_jobs: int
    deadline: float | None


class Ranks:
    def __init__(self, context: Context) -> None:
        self._context = context
        self.count = context.role.ranks
        self.by_link: dict[int, Rank] = {}
        self.breaking_up = False  # one has left; the rest follow once their open jobs have ended
        self.ready = False  # all are there, and none has left
        self.closed = False
        self._batches = 0
        self._take: OpenTake | None = None

    @property
    def open_take(self) -> OpenTake | None:
        """The first rank to ask for a batch asks for all."""
        if self._take and self.count > 1:
            slowest = min(rank.takes for rank in self.by_link.values()) if self.ready else 0
            if self._batches >= slowest + MAX_LEAD_BATCHES:
                return None
        return self._take

    def on_attach(self, link: int, attach: Attach, pid: int) -> None:
        context, role, canary = self._context, self._context.role, self._context.config.canary
        if reason := self._objection(attach):
            context.to_links.append((link, Refused(reason)))
            return
        checksum = canary.checksum if context.canary_on else None
        timeout_s = context.config.controller.request_timeout_s
        context.to_links.append((link, Attached(self.count, role.device, checksum, timeout_s)))
        if self.closed:
            context.to_links.append((link, Close()))
            return
        self.by_link[link] = Rank(attach.rank, pid, attach.flushes)
        self.ready = len(self.by_link) == self.count
        context.share(link, context.send_segment, True)
        context.share(link, context.receive_segment, True)
        # Ranks that attached earlier may have polled in vain already.
        context.to_links += [(link, Batch())] * self._batches

    def on_take(self, link: int, take: Take) -> None:
        self.by_link[link].takes = take.number
        if take.number == self._batches + 1 and (self._take is None or self.count == 1):
            deadline = None if take.timeout_s is None else self._context.now + take.timeout_s
            self._take = OpenTake(take.max_jobs, deadline)

    def answer_take(self, batch: Batch) -> None:
        self._batches += 1
        self._take = None
        self.tell_all(batch)

    def tell_all(self, message: Message) -> None:
        for link in self.by_link:
            self._context.to_links.append((link, message))

    def forget(self, link: int) -> None:
        if self.by_link.pop(link, None):
            self.ready = False

    def break_up(self) -> None:
        self.breaking_up, self.ready = True, False

    def dismiss(self, reason: str | None) -> None:
        self.tell_all(Close(reason))
        self.ready = False
        self.by_link, self.breaking_up, self._batches, self._take = {}, False, 0, None

    def _objection(self, attach: Attach) -> str | None:
        worker = self._context.origin.worker
        if mismatch := version_mismatch("the runner", attach.version, f"worker {worker}"):
            return mismatch
        if self.breaking_up:
            return f"the last ranks of worker {worker} are still finishing their jobs"
        if attach.rank >= self.count:
            return f"worker {worker} has no rank {attach.rank}, because its role has ranks = {self.count}"
        if holder := next((rank for rank in self.by_link.values() if rank.number == attach.rank), None):
            return f"rank {attach.rank} of worker {worker} is taken by pid {holder.pid}"
        return None
