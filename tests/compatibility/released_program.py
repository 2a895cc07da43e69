"""A user's program, run with the released package: `released_program.py ADDRESS [graph]`."""

import asyncio
import sys
from pathlib import Path

import numpy as np

import disagg_transfer
from disagg_transfer import (
    AsyncClient,
    Client,
    ConfigError,
    DuplicateRequest,
    Event,
    PayloadError,
    RequestCancelled,
    RequestFailed,
    RequestTimedOut,
    Unreachable,
)

HOLD = {"last": [("hold",)]}
STATUS = """
    pipeline requests oldest_request roles workers clients buffered_bytes bad_messages violations
    recent_violations
"""
ROLE_STATUS = """
    name after codes running waiting jobs_done jobs_per_request retries batch_sizes affinity_hits
    affinity_misses seconds stream_from stalled_s streams first_chunk_s
"""
WORKER_STATUS = """
    name role address state transport pid runner_pids concurrency jobs_open jobs_done send_pool_bytes
    send_used_bytes receive_pool_bytes receive_used_bytes overflow_used_bytes overflows used_bytes kept_bytes
    lent_bytes quarantined_bytes fences received_bytes arrivals checks verified_bytes sweeps slots_reused
    violations injected advance_grants_used runner_restarts bad_messages problem given_up code loaded_at
    runner_memory_bytes runner_cpu_s runner_cpu_cores stream_wait_s cache_verified_bytes
"""


def raised(kind, call, *arguments, **options):
    try:
        call(*arguments, **options)
    except kind as error:
        return error
    raise AssertionError(f"no {kind.__name__}")


def has(fields, found):
    assert not (missing := set(fields.split()) - set(found)), missing


def payloads(client):
    plain = {"text": "a" * 2000, "nested": [(1, None), {2: b"x"}], "large": 1 << 80}
    assert client.run(plain) == plain
    for size in (1000, 5 << 20):
        array = np.random.default_rng(size).integers(256, size=size, dtype=np.uint8)
        assert np.array_equal(client.run({"array": array})["array"], array)


def events(client):
    request = client.submit({}, params={"first": [("emit", "a")], "last": [("emit", "b"), ("crash", 1)]})
    assert list(request.events()) == [Event("first", 1, "a"), Event("last", 1, "b")]
    assert request.result() == {}
    request = client.submit({}, params={"last": [("emit", "b"), ("crash", 1)]})
    assert list(request.events(restarts=True)) == [Event("last", 1, "b"), Event("last", 2, "b")]


def operating(client):
    assert client.run({"n": 1}, priority=3, affinity="key", worker="last-0", request_id="listed") == {"n": 1}
    has("request_id state age_s duration_s error", client.requests(limit=1)[0])
    assert client.reload("last") == ["last-0"]
    raised(ConfigError, client.scale, "last", 2)
    client.undrain("last-0")


def errors(client):
    failed = raised(RequestFailed, client.run, {}, params={"last": [("fail", "broken")]})
    assert (failed.kind, failed.role, failed.worker) == ("handler", "last", "last-0")
    assert failed.error_type == "KeyError" and "broken" in failed.message and "fail" in failed.traceback
    raised(RequestTimedOut, client.run, {}, params=HOLD, timeout=0.01)
    raised(PayloadError, client.run, {"too large": bytes(9 << 20)})
    raised(Unreachable, client.drain, "nobody")
    held = client.submit({}, params=HOLD, request_id="held")
    raised(DuplicateRequest, client.submit, {}, request_id="held")
    assert client.cancel("held")
    raised(RequestCancelled, held.result)


def status(client):
    client.run({}, request_id="traced")
    pipeline, trace = client.status(), client.trace("traced")
    has(STATUS, pipeline)
    has("total active by_state", pipeline["requests"])
    has(ROLE_STATUS, pipeline["roles"][0])
    has(WORKER_STATUS, pipeline["workers"][0])
    has("request_id state worker roles attempts error error_type traceback history", client.status("traced"))
    has("role worker part attempt outcome code path spans stream", trace["jobs"][0])
    has("phase start_s duration_s", trace["jobs"][0]["spans"][0])
    assert (trace["state"], client.status("unknown"), client.violations()) == ("done", None, [])
    assert sorted(client.flush()) == ["first-0", "last-0"]


def graph(client):
    for size in (1000, 5 << 20):
        for params in ({}, {"ends_in": "first"}, {"ends_in": "right", "left": [("hold",)]}):
            result = client.run({}, params={"first": [("ones", size)]} | params)
            assert np.array_equal(result["ones"], np.ones(size, np.uint8))
    request = client.submit({}, params={name: [("emit", name)] for name in ("left", "right")})
    assert sorted(event.value for event in request.events()) == ["left", "right"]


async def awaited(address):
    async with AsyncClient(address) as client:
        request = await client.submit({"n": 1}, params={"last": [("emit", "a")]})
        assert [event.value async for event in request.events()] == ["a"]
        assert await request.result() == {"n": 1}


if __name__ == "__main__":
    assert Path(disagg_transfer.__file__).is_relative_to(Path.cwd()), "this is not the released package"
    with Client(sys.argv[1]) as client:
        for check in [graph] if sys.argv[2:] else (payloads, events, errors, status, operating):
            check(client)
    asyncio.run(awaited(sys.argv[1]))
