"""Every request that the controller knows: the active ones, their deadlines, and the recently finished."""

import math
import sys
from bisect import bisect_left, insort
from collections import Counter, OrderedDict

from disagg_transfer.controller.records import Request
from disagg_transfer.controller.states import State
from disagg_transfer.limits import MIB

KEPT_REQUESTS = 10_000
KEPT_FOR_S = 600.0
KEPT_BYTES = 64 * MIB
_STEP_BYTES = 256  # about what one state or job of a trace takes


class Ledger:
    def __init__(self) -> None:
        self.by_id: dict[str, Request] = {}  # the latest request with each id
        self.by_id_and_token: dict[tuple[str, bytes], Request] = {}
        self.active_by_id: dict[
            str, list[Request]
        ] = {}  # several only if one was resubmitted under a taken id
        self.census: Counter[tuple[State, int]] = Counter()  # by state and hop; finished ones stay counted
        self.total = 0
        self.next_deadline = math.inf
        self._deadlines: list[tuple[float, int, Request]] = []
        self._finished: OrderedDict[Request, int] = OrderedDict()  # with what each takes
        self._finished_bytes = 0

    @property
    def active(self) -> int:
        return len(self._deadlines)

    def add(self, request: Request) -> None:
        self.by_id[request.id] = self.by_id_and_token[request.id, request.token] = request
        self.active_by_id.setdefault(request.id, []).append(request)
        self.total += 1
        self.census["pending", 0] += 1
        insort(self._deadlines, (request.deadline, request.number, request))
        self.next_deadline = self._deadlines[0][0]

    def retire(self, request: Request) -> None:
        del self._deadlines[bisect_left(self._deadlines, (request.deadline, request.number))]
        self.next_deadline = self._deadlines[0][0] if self._deadlines else math.inf
        namesakes = self.active_by_id[request.id]
        namesakes.remove(request)
        if namesakes:
            self.by_id[request.id] = namesakes[-1]
        else:
            del self.active_by_id[request.id]
        self._finished[request] = size = _size_bytes(request)
        self._finished_bytes += size
        while len(self._finished) > KEPT_REQUESTS or self._finished_bytes > KEPT_BYTES:
            self._forget_oldest()

    def overdue(self, now: float) -> Request | None:
        return self._deadlines[0][2] if self.next_deadline <= now else None

    def forget_old(self, now: float) -> None:
        while self._finished and next(iter(self._finished)).history[-1][2] < now - KEPT_FOR_S:
            self._forget_oldest()

    def _forget_oldest(self) -> None:
        request, size = self._finished.popitem(last=False)
        self._finished_bytes -= size
        if self.by_id_and_token.get((request.id, request.token)) is request:
            del self.by_id_and_token[request.id, request.token]
        if self.by_id.get(request.id) is request:
            del self.by_id[request.id]


def _size_bytes(request: Request) -> int:
    size = _STEP_BYTES * (len(request.history) + len(request.steps))
    if failure := request.failure:
        size += sys.getsizeof(failure.message) + sys.getsizeof(failure.traceback)
    return size
