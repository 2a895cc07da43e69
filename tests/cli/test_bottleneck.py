"""Which role `top` points at."""

import pytest

from disagg_transfer.diagnostics.load import RoleLoad, bottleneck, loads_between
from disagg_transfer.wire.common import PHASES


def load(role, places=1, waiting=0, running=0, jobs=1, **mean_s):
    mean_s, after = dict.fromkeys(PHASES, 0.0) | mean_s, ["a"] * (role != "a")
    return RoleLoad(role, places, places, waiting, running, 0.0, 0.0, mean_s, after, jobs)


@pytest.mark.parametrize(
    ("loads", "expected"),
    [
        ([load("a", compute=1), load("b", compute=3)], "b"),
        ([load("a", compute=1), load("b", places=4, compute=3)], "a"),
        ([load("a", waiting=500, compute=1, queue=99), load("b", compute=2)], "b"),
        ([load("a", compute=1, stage=2), load("b", waiting=9, compute=2.5)], "b"),
        ([load("a", compute=1, stage=2), load("b", compute=2.5)], "a"),
        ([load("a", compute=2), load("b", compute=1, transfer=3)], "b"),
        ([load("a", compute=9), load("b", places=0)], "b"),
        ([load("a", compute=1), load("b", running=1)], "b"),
        ([load("a", compute=2), load("b", jobs=8, compute=1)], "b"),
        ([load("a", compute=1), load("b", jobs=0.1, compute=5)], "a"),
    ],
    ids=[
        "slowest",
        "replicas",
        "burst",
        "held up",
        "slow staging",
        "slow link",
        "no worker",
        "first job",
        "parts",
        "rare",
    ],
)
def test_the_bottleneck_is_the_role_that_can_finish_fewest_jobs(loads, expected):
    assert bottleneck(loads)[0] == expected


def test_an_unused_pipeline_has_none():
    assert bottleneck([load("a"), load("b")]) is None


def test_load_is_what_happened_between_two_looks():
    def status(jobs, compute_s):
        seconds = dict.fromkeys(PHASES, 0.0) | {"compute": compute_s}
        return {
            "roles": [
                {
                    "name": "a",
                    "after": [],
                    "waiting": 0,
                    "running": 1,
                    "working_for_s": [60.0],
                    "jobs_done": jobs,
                    "jobs_per_request": 1,
                    "seconds": seconds,
                    "streams": jobs,
                    "first_chunk_s": compute_s / 5,
                    "stalled_s": compute_s / 2,
                }
            ],
            "workers": [
                {"role": "a", "state": state, "concurrency": 2, "stream_wait_s": {"b": jobs / 10}}
                for state in ("ready", "gone")
            ],
        }

    (found,) = loads_between(status(100, 500.0), status(120, 510.0), elapsed_s=10)
    assert (found.jobs_per_s, found.busy, found.mean_s["compute"]) == (2, 0.75, 0.25)
    assert (found.first_chunk_s, found.stalled_s, found.slow_reader, found.waited_s) == (0.1, 0.25, "b", 0.4)
