"""Cancels, timeouts, and clients that vanish. No traffic follows to tidy up after them."""

import time

import pytest

from disagg_transfer import RequestCancelled, RequestTimedOut
from tests.faults import programs
from tests.faults.pipeline import MIB
from tests.support.cluster import wait_until

# In each role one runs, one waits at the worker and one in the queue.
STATES = ["b_running", "b_waiting", "b_waiting", "a_running", "a_waiting", "a_waiting"]


def one_in_each_state(pipeline, timeout_of=lambda index: 100):
    requests = []
    for index, state in enumerate(STATES):
        request = pipeline.submit(**{state[0]: "hold_while_wanted"}, timeout=timeout_of(index))
        requests.append(request.waits_at_a_worker(state[0]) if index % 3 == 1 else request.reaches(state))
    return requests


def ended_in(pipeline, requests):
    return [pipeline.client.status(request.id)["history"][-2]["state"] for request in requests]


def test_a_cancel_in_any_state_frees_both_ends(shared):
    requests = one_in_each_state(shared)
    for request in reversed(requests):
        assert shared.client.cancel(request.id)
        with pytest.raises(RequestCancelled):
            request.result()
    assert ended_in(shared, requests) == STATES


def test_a_timeout_in_any_state_frees_both_ends(shared):
    last_deadline = time.monotonic() + 5
    requests = one_in_each_state(shared, lambda index: last_deadline - 0.4 * index - time.monotonic())
    for request, state in zip(requests, STATES, strict=True):
        with pytest.raises(RequestTimedOut, match=state):
            request.result()


def test_a_request_that_waits_at_a_worker_is_said_to_wait(shared):
    running = shared.submit(b="hold").reaches("b_running")
    behind = shared.submit(timeout=3).waits_at_a_worker("b")
    status = shared.client.status()
    assert [role["waiting"] for role in status["roles"]] == [0, 1] and status["requests"]["by_state"][
        "b_waiting"
    ] == 1
    with pytest.raises(RequestTimedOut, match="in state b_waiting on b-0"):
        behind.result()
    running.release()
    running.succeeds()


def test_a_cancel_during_a_transfer_frees_both_ends(shared):
    request = shared.submit(a="hold").reaches("a_running")
    with shared.cluster.frozen("b-0"):
        request.release()
        assert request.reaches("b_transferring").request.cancel()
    assert ended_in(shared, [request.reaches("cancelled")]) == ["b_transferring"]


def test_cancelled_requests_are_freed_while_the_runner_is_still_busy(shared):
    running, *behind = shared.fill_b()
    for request in behind:
        request.request.cancel()
    for name in ("a-0", "b-0"):
        shared.wait_for(name, "used_bytes", lambda used: used < 2 * MIB)
    running.release()
    running.succeeds()


def test_a_burst_with_nine_in_ten_cancelled_leaves_the_rest_right(shared):
    for _ in range(3):
        burst = [shared.submit(b="hold").reaches("b_running")]  # no other can end before this one
        burst += [shared.submit() for _ in range(99)]
        for index, request in enumerate(burst):
            if index % 10:
                assert request.request.cancel()
        burst[0].release()
        for request in burst[::10]:
            request.succeeds()
        states = [shared.client.status(request.id)["state"] for request in burst]
        assert states == ["cancelled" if index % 10 else "done" for index in range(100)]


def test_a_client_that_vanishes_has_its_requests_cancelled(shared):
    requests = [shared.prepare(b="hold_while_wanted") for _ in range(3)]
    programs.spawn_client(shared, *requests)
    requests[-1].reaches("b_waiting")
    shared.cluster.kill("client")
    for request in requests:
        request.reaches("cancelled")
    wait_until(lambda: shared.client.status()["clients"] == 1)
