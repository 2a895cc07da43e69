"""Jobs that wait for each other in a ring."""

import pytest

from disagg_transfer import RequestFailed
from tests.cli.commands import run
from tests.runner.helpers import MIB, attached, in_background
from tests.support.cluster import PATIENCE_S, role, wait_until

ROLES = "tests.streams.waiting_roles"


def test_batches_that_write_and_read_streams_of_unequal_length_in_step_end(cluster):
    batch = {"batch": 2, "batch_wait": "30s"}
    reader = role("b", f"{ROLES}:read_in_step", stream_from="a", stream_window="300KiB", **batch)
    cluster.start(role("a", f"{ROLES}:write_in_step", **batch), reader, transfer={"same_host": True})
    requests = [cluster.client.submit({}, params={"chunks": count}) for count in (2, 12)]
    assert [request.result(PATIENCE_S) for request in requests] == [
        {"chunks": 2, "batch": 2},
        {"chunks": 12, "batch": 2},
    ]
    assert not any(each["retries"] for each in cluster.client.status()["roles"])


def test_a_loop_that_blocks_on_full_memory_does_not_keep_its_other_jobs_reader_waiting_for_ever(cluster):
    writer = role("a", None, concurrency=2, send_pool="4MiB", overflow=0)
    cluster.start(writer, role("b", f"{ROLES}:read_in_step", stream_from="a", batch=1))

    def write_the_longer_first(runner):
        jobs = runner.take(2, PATIENCE_S)
        while len(jobs) < 2:
            jobs += runner.take(1, PATIENCE_S)
        jobs[0].stream({"data": b""})
        cluster.wait_for_request(jobs[0].request_id, "a_running")
        wait_until(lambda: cluster.client.status(jobs[0].request_id)["roles"]["b"] == "running")
        while not jobs[1].cancelled:
            jobs[1].stream({"data": bytes(MIB)})
        for job in jobs:
            job.finish({})

    with attached(cluster, "a-0") as (runner,):
        requests = [cluster.client.submit({}) for _ in range(2)]
        writing = in_background(write_the_longer_first, runner)
        assert requests[0].result(PATIENCE_S)["chunks"] == 1
        writing.result(PATIENCE_S)


@pytest.fixture(scope="module")
def nesting(module_cluster):
    roles = [
        role("plain", f"{ROLES}:call_itself", after="choose"),
        role("one_place", f"{ROLES}:await_itself", after="choose"),
        role("two_places", f"{ROLES}:await_itself", after="choose", concurrency=2),
    ]
    last = role("last", f"{ROLES}:last", after=[each["name"] for each in roles])
    return module_cluster.start(role("choose", f"{ROLES}:choose"), *roles, last, transfer={"same_host": True})


def test_a_handler_that_blocks_on_its_own_role_is_told_what_waits_for_what(nesting):
    cause = r"would deadlock: request '\w+' waits for role plain, .* \('outer' on plain-0\)"
    with pytest.raises(RequestFailed, match=cause):
        nesting.client.run({}, params={"role": "plain", "address": nesting.address}, request_id="outer")


def test_status_and_top_say_what_an_async_handler_may_be_waiting_for(nesting):
    params = {"role": "one_place", "address": nesting.address, "inner": "inner"}
    request = nesting.client.submit({}, params=params, request_id="awaits")
    (deadlock,) = wait_until(lambda: nesting.client.status()["deadlocks"])
    assert deadlock["request_id"] == "inner"
    shown = run("top", "-n", 1, "--interval", "10ms", "-c", nesting.config_file).out
    assert "'awaits' on one_place-0" in " ".join(shown.split())
    assert "100%" in next(line for line in shown.splitlines() if line.startswith("one_place "))
    request.cancel()


def test_a_handler_may_call_its_own_role_while_that_has_a_place(nesting):
    params = {"role": "two_places", "address": nesting.address, "inner": "served"}
    assert nesting.client.run({}, params=params, timeout=PATIENCE_S) == {"inner": True}
