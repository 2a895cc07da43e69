"""How long each role has lately taken, and which waiting requests therefore cannot finish in time.

Without this, an overloaded role starts each request just before it expires, and answers none.
"""

from collections.abc import Iterator

from disagg_transfer.config.graph import Graph
from disagg_transfer.controller.placement import RECENT_JOBS, Placement
from disagg_transfer.controller.tasks import Task

_FEWEST_SAMPLES = 3
_MARGIN = 1.25
_IDLE_S = 1.0  # the work that comes after such a pause may be of another kind
_SHORTEST_PERIOD_S, _LONGEST_PERIOD_S = 0.005, 0.05


def _turn_s(placement: Placement) -> float:
    """From a job's assignment to its end, on the slow side. Nothing, for a role that some requests skip."""
    jobs = placement.recent if placement.ran_in_a_row >= RECENT_JOBS else ()
    return _quantile([(job.ended_at or 0) - job.assigned_at for job in jobs], 0.75)


def _work_s(placement: Placement) -> list[float]:
    """What each job since the role's last pause took of a place. Empty if there are too few."""
    open_jobs = (job for worker in placement.workers for job in worker.jobs.values())
    busy_since, times = min((job.queued_at for job in open_jobs), default=0.0), []
    for job in reversed(placement.recent):
        assert job.ended_at is not None and job.started_at is not None and job.timings
        if job.ended_at < busy_since - _IDLE_S:
            break
        busy_since = min(busy_since, job.queued_at)
        times.append(max(job.ended_at - job.started_at, job.timings.transfer_s))
    return times if len(times) >= _FEWEST_SAMPLES else []


class Shedding:
    def __init__(self, graph: Graph, placements: list[Placement]) -> None:
        self._graph, self._placements = graph, placements
        self.period_s = _LONGEST_PERIOD_S  # until it should look again

    def hopeless(self, now: float, next_deadline: float) -> Iterator[tuple[Task, str]]:
        """With the reason. A task that has been given a free place is always tried."""
        self.period_s = _LONGEST_PERIOD_S
        for index, placement in enumerate(self._placements):
            behind = [job.task for job in placement.unstarted if job.behind and job.task]
            count = len(behind) + len(placement.queue) + sum(map(len, placement.lanes.values()))
            if not (count and placement.places and (times := _work_s(placement))):
                continue
            interval_s, own_s = _quantile(times, 0.5) / placement.places, _quantile(times, 0.75)
            period_s = min(max((own_s + count * interval_s) / 20, _SHORTEST_PERIOD_S), _LONGEST_PERIOD_S)
            need_s = _MARGIN * (own_s + self._after_s(index)) + period_s
            if now + count * interval_s + need_s + _LONGEST_PERIOD_S <= next_deadline:
                continue
            self.period_s, ahead = min(self.period_s, period_s), 0
            for task in (*behind, *placement.queued):
                left_s = task.request.deadline - now
                if (expected_s := ahead * interval_s + need_s) <= left_s:
                    ahead += 1
                else:
                    reason = f"role {task.role.name} is overloaded: behind {ahead} waiting requests"
                    yield (
                        task,
                        f"{reason}, this one would take about {expected_s:.3g} s, and has {left_s:.3g} s",
                    )

    def _after_s(self, index: int) -> float:
        followers = self._graph.followers[index]
        return max((_turn_s(self._placements[each]) + self._after_s(each) for each in followers), default=0.0)


def _quantile(times: list[float], share: float) -> float:
    return sorted(times)[int(share * (len(times) - 1))] if len(times) >= _FEWEST_SAMPLES else 0.0
