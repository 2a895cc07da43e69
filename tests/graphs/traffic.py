"""Requests of every shape, for the soak's diamond, whose roles check every byte."""

from benchmarks.soak_roles import AFTER, SHAPES, is_right
from tests.support.cluster import PATIENCE_S, role


def checking_roles(**settings):
    return [
        role(name, f"benchmarks.soak_roles:{name}", after=after, **settings) for name, after in AFTER.items()
    ]


def plan(shape, size, **sleep_s):
    sizes, sleep_s = dict.fromkeys(AFTER, size), dict.fromkeys(AFTER, 0) | sleep_s
    return {
        "shape": shape,
        "chunks": 0,
        "sizes": sizes,
        "sleep_s": sleep_s,
        "scribble": True,
        "use_empty": False,
    }


def run_every_shape(cluster, size, rounds, **sleep_s):
    plans = [plan(shape, size, **sleep_s) for shape in SHAPES * rounds]
    requests = [cluster.client.submit({}, params=each, timeout=PATIENCE_S) for each in plans]
    for request, each in zip(requests, plans, strict=True):
        assert is_right(request.request_id, each, request.result(), "d")
