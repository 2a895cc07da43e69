"""Violations, and the workers that are benched for producing them or for failing job after job."""

import logging
from collections import deque

from disagg_transfer.basics import Clock
from disagg_transfer.controller.placement import FAILURES_IN_A_ROW, Placement
from disagg_transfer.controller.workers import Worker
from disagg_transfer.logs import about
from disagg_transfer.wire.common import Violation

log = logging.getLogger(__name__)

STRIKES = 5
STRIKES_WITHIN_S = 60.0
BENCHED_FOR_S = 300.0
KEPT_VIOLATIONS = 1000
_LONGEST_REST_S = 30.0


class Health:
    def __init__(self, placements: list[Placement], clock: Clock, canary_mode: str) -> None:
        self._placements, self._clock, self._counts_strikes = placements, clock, canary_mode == "raise"
        self.violations: deque[Violation] = deque(maxlen=KEPT_VIOLATIONS)
        self.violations_total = 0

    def record(self, violation: Violation) -> None:
        violation.time = self._clock.epoch + self._clock.now
        self.violations.append(violation)
        self.violations_total += 1
        log.error("%s: %s", violation.worker, violation, extra=about(violation.request_id))

    def strike(self, worker: Worker) -> None:
        """It is to blame for a violation."""
        now, strikes = self._clock.now, worker.strikes
        if worker.gone_at is None and self._counts_strikes:
            strikes.append(now)
            if len(strikes) >= STRIKES and strikes.pop(0) > now - STRIKES_WITHIN_S:
                self._bench(worker, BENCHED_FOR_S, "keeps producing violations")

    def on_failure(self, worker: Worker) -> None:
        """A worker that fails at once always has the shortest queue, and would fail most requests."""
        worker.failures += 1
        if worker.failures < FAILURES_IN_A_ROW or worker.benched_until > self._clock.now:
            return
        placement = self._placements[worker.role.index]
        if any(other.in_rotation and other.failures < FAILURES_IN_A_ROW for other in placement.workers):
            self._bench(
                worker, min(2.0**worker.rests, _LONGEST_REST_S), f"failed {worker.failures} jobs in a row"
            )
            worker.rests += 2.0**worker.rests < _LONGEST_REST_S
            return
        for each in placement.workers:  # all fail, so the requests are more likely at fault
            each.failures = each.rests = 0
            placement.rank(each)

    def tick(self, worker: Worker) -> None:
        if 0 < worker.benched_until <= self._clock.now:
            worker.benched_until = 0.0
            self._placements[worker.role.index].review_rotation(self._clock.now)

    def _bench(self, worker: Worker, for_s: float, why: str) -> None:
        now = self._clock.now
        if worker.benched_until <= now:
            log.error("worker %s %s; others of its role go first", worker.name, why)
        worker.benched_until = now + for_s
        self._placements[worker.role.index].review_rotation(now)
