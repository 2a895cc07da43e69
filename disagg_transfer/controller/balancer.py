"""One role's queue and workers: which request goes to which worker next."""

from bisect import bisect_left, insort
from collections import Counter, OrderedDict
from collections.abc import Callable

from disagg_transfer.controller.records import Request, Worker
from disagg_transfer.limits import BACKLOG_BYTES, LOOKAHEAD_JOBS, PREFETCHED_JOBS
from disagg_transfer.wire.common import Timings

_QUICK_JOB_S = 0.002
UNSTARTED_BYTES = BACKLOG_BYTES // 2  # at the whole of it, a worker would count as not reading


def _load(worker: Worker) -> int:
    return len(worker.jobs) + worker.report.stale_jobs


def has_room(worker: Worker) -> bool:
    if worker.held_flushes or worker.unstarted_bytes >= UNSTARTED_BYTES:
        return False
    return _load(worker) < worker.registration.concurrency + PREFETCHED_JOBS + worker.lookahead


def _taken_bytes(worker: Worker) -> int:
    return worker.assigned_bytes + worker.report.usage.kept_bytes - worker.registration.receive_pool_bytes


# The lowest score wins, and of equals the one that was picked longest ago.
_SCORES: dict[str, Callable[[Worker], int]] = {
    "shortest_queue": _load,
    "round_robin": lambda worker: 0,
    "max_free_bytes": _taken_bytes,
}


class Balancer:
    def __init__(self, policy: str) -> None:
        self.workers: dict[Worker, None] = {}
        self.limits: Counter[tuple[int, int]] = Counter()  # workers by (receive pool, overflow)
        self._score = _SCORES[policy]
        self._with_room: list[tuple[int, int, Worker]] = []
        self._queue: OrderedDict[Request, None] = OrderedDict()
        self._choosy: dict[Request, None] = {}  # retries that should go to another worker
        self._picks = 0
        self.uses_draining = False  # the whole pipeline is closing, so no other worker will come

    def __len__(self) -> int:
        return len(self._queue) + len(self._choosy)

    @property
    def staffed(self) -> bool:
        return any(worker.in_rotation for worker in self.workers)

    @property
    def waiting(self) -> list[Request]:
        return [*self._choosy, *self._queue]

    def add_worker(self, worker: Worker) -> None:
        self._picks += 1
        worker.picked = -self._picks
        self.workers[worker] = None
        self.limits[worker.registration.receive_pool_bytes, worker.registration.overflow_bytes] += 1

    def remove_worker(self, worker: Worker) -> None:
        del self.workers[worker]
        self.limits -= Counter([(worker.registration.receive_pool_bytes, worker.registration.overflow_bytes)])
        worker.in_rotation = False
        self.rank(worker)

    def review_rotation(self, now: float) -> None:
        """Unhealthy workers get no work, unless the role has no other kind."""
        able = [worker for worker in self.workers if self._is_able(worker)]
        healthy = [
            worker for worker in able if worker.report.state != "unhealthy" and worker.benched_until <= now
        ]
        chosen = set(healthy or able)
        for worker in self.workers:
            if worker.in_rotation != (worker in chosen):
                worker.in_rotation = worker in chosen
                self.rank(worker)

    def rank(self, worker: Worker) -> None:
        """Call after any change to a worker's load or state."""
        if worker.rank is not None:
            del self._with_room[bisect_left(self._with_room, worker.rank)]
            worker.rank = None
        if worker.in_rotation and has_room(worker):
            worker.rank = (self._score(worker), worker.picked, worker)
            insort(self._with_room, worker.rank)

    def pace(self, worker: Worker, timings: Timings) -> None:
        """Jobs that take less time than a message's round trip are sent ahead, so that they share messages.

        If one of them turns out slow, the daemon hands the others back.
        """
        if timings.path != "inline" or timings.load_s + timings.compute_s + timings.stage_s > _QUICK_JOB_S:
            worker.lookahead //= 2
        elif self._queue:
            worker.lookahead = min(worker.lookahead + 1, LOOKAHEAD_JOBS)

    def enqueue(self, request: Request, *, first: bool) -> None:
        if request.avoid:
            self._choosy[request] = None
            return
        self._queue[request] = None
        if first:
            self._queue.move_to_end(request, last=False)

    def remove(self, request: Request) -> None:
        self._queue.pop(request, None)
        self._choosy.pop(request, None)

    def next_pair(self) -> tuple[Request, Worker] | None:
        """The caller must `rank` the worker before it asks again."""
        if not self._with_room:
            return None
        for request in self._choosy:
            if worker := self._another_worker(request):
                del self._choosy[request]
                return self._pick(request, worker)
        if self._queue:
            return self._pick(self._queue.popitem(last=False)[0], self._with_room[0][2])
        return None

    def _is_able(self, worker: Worker) -> bool:
        report = worker.report
        lends_a_hand = self.uses_draining and report.state == "draining" and report.attended
        return not worker.dismissed and (report.state in ("ready", "unhealthy") or lends_a_hand)

    def _another_worker(self, request: Request) -> Worker | None:
        for _, _, worker in self._with_room:
            if worker not in request.avoid:
                return worker
        others = any(worker.in_rotation and worker not in request.avoid for worker in self.workers)
        return None if others else self._with_room[0][2]

    def _pick(self, request: Request, worker: Worker) -> tuple[Request, Worker]:
        self._picks += 1
        worker.picked = self._picks
        return request, worker
