"""A runner crashes, hangs, or loses its CUDA context."""

import os
import re
import signal

import pytest

from disagg_transfer import RequestCancelled, RequestFailed, RequestTimedOut, Runner, Unreachable
from tests.faults import programs
from tests.faults.pipeline import SOON, is_alive
from tests.runner.helpers import attached, in_background
from tests.support.cluster import PATIENCE_S, role, wait_until

SHARED_SETTINGS = {"b": {"hang_grace": "500ms"}, "worker_timeout": SOON}


def test_a_crashed_runners_job_runs_again_and_its_daemon_keeps_what_it_had_staged(shared):
    earlier = shared.fill_b()
    crashing = shared.submit(a="crash").reaches("b_waiting")
    earlier[0].release()
    for request in earlier:
        assert len(request.succeeds().runs("a")) == 1
    first, second = crashing.succeeds().runs("a")
    assert first.pid != second.pid
    assert crashing.attempts_seen("a")[-1] == 2
    assert shared.cluster.processes["a-0"].poll() is None


def test_a_request_that_kills_every_runner_fails_after_max_attempts_with_growing_pauses(shared):
    killer = shared.submit(b="always_crash", max_attempts=3)
    with pytest.raises(RequestFailed, match="killed by signal 9") as failure:
        killer.result()
    assert (failure.value.kind, failure.value.role, failure.value.worker) == ("worker_lost", "b", "b-0")
    assert (len(killer.runs("a")), len(killer.runs("b"))) == (1, 3)
    shared.submit().succeeds()
    pauses = re.findall(r"starting new runners in ([\d.]+) s", shared.cluster.log("b-0"))
    first, second, third = map(float, pauses[-3:])
    assert first < second < third


def test_jobs_open_beside_a_killer_are_retried_one_by_one_and_not_charged(pipeline):
    cluster = pipeline.start(b={"handler": None, "concurrency": 4}).cluster
    beside = [pipeline.submit(max_attempts=1).reaches("b_waiting") for _ in range(2)]
    killer = pipeline.submit(b="always_crash", max_attempts=2).reaches("b_waiting")

    def all_over():
        if "runner" not in cluster.processes or cluster.processes["runner"].poll() is not None:
            command = [*programs.COMMAND, "batching_runner", pipeline.scripts]
            cluster.spawn("runner", command, {"DISAGG_NAME": "b-0"})
        return not pipeline.client.status()["requests"]["active"]

    wait_until(all_over)
    for request in beside:
        request.succeeds()
    with pytest.raises(RequestFailed) as failure:
        killer.result()
    assert failure.value.kind == "worker_lost"
    assert re.findall(r"(\d) open", cluster.log("runner")) == ["3", "1", "1", "1", "1"]


def test_a_hung_runner_is_replaced_after_the_deadline_and_the_grace(shared):
    hanging = shared.submit(b="hold", timeout=2)
    pid = hanging.running_in("b").pid
    behind = shared.submit(max_attempts=1)
    with pytest.raises(RequestTimedOut, match="b_running on b-0"):
        hanging.result()
    assert behind.succeeds().running_in("b").pid != pid
    assert not is_alive(pid)


def test_a_runner_that_froze_while_idle_is_replaced_too(shared):
    pid = shared.submit().succeeds().running_in("b").pid
    os.kill(pid, signal.SIGSTOP)
    with pytest.raises(RequestTimedOut):
        shared.submit(timeout=1.5).result()
    assert shared.submit().succeeds().running_in("b").pid != pid


def test_a_runner_that_hangs_between_two_jobs_is_replaced_too(shared):
    pid = shared.submit(b="finish_and_hold").succeeds().running_in("b").pid
    with pytest.raises(RequestTimedOut, match="b_waiting on b-0"):
        shared.submit(timeout=1.5).result()
    assert shared.submit().succeeds().running_in("b").pid != pid


def test_a_hung_attached_runner_is_detached(pipeline):
    cluster = pipeline.start(b={"handler": None, "hang_grace": "500ms"}).cluster
    with Runner.attach("b-0", runtime_dir=cluster.runtime_dir) as runner:
        request = pipeline.submit(timeout=2)
        (job,) = runner.take()
        with pytest.raises(RequestTimedOut):
            request.result()
        cluster.wait_for_state("b-0", "starting")
        with pytest.raises(Unreachable, match=r"detached.*past the deadline"):
            runner.take()
        del job


@pytest.mark.parametrize("other_rank_raises", [False, True])
def test_runners_that_hang_in_a_flush_are_detached(cluster, other_rank_raises):
    def on_flush():
        if other_rank_raises:
            raise ValueError("cannot flush")

    timeouts = {"request_timeout": "10m" if other_rank_raises else "1s"}
    cluster.start(role("a", None, ranks=2, hang_grace="500ms"), controller=timeouts)
    with attached(cluster, "a-0", ranks=2, on_flush=on_flush) as (flushes, _never_does):
        taking = in_background(flushes.take)
        with pytest.raises(RequestFailed, match="cannot flush" if other_rank_raises else "flush in time"):
            cluster.client.flush(PATIENCE_S)
        with pytest.raises(Unreachable, match="did not end a flush"):
            taking.result(PATIENCE_S)


def test_a_runner_with_a_broken_context_is_replaced_at_once(shared):
    first, second = shared.submit(b="break_the_context").succeeds().runs("b")
    assert first.pid != second.pid
    assert not is_alive(first.pid)


def test_a_cancel_alone_never_reloads_a_model(shared):
    ignoring = shared.submit(b="hold")
    pid = ignoring.running_in("b").pid
    ignoring.request.cancel()
    with pytest.raises(RequestCancelled):
        ignoring.result()
    with pytest.raises(RequestTimedOut):  # so the runner has stayed busy for well over hang_grace
        shared.submit(timeout=2).result()
    ignoring.release()
    assert shared.submit().succeeds().running_in("b").pid == pid


def test_a_job_that_holds_the_gil_past_worker_timeout_is_not_taken_for_a_dead_worker(shared):
    request = shared.submit(b="hold_the_gil", max_attempts=1).succeeds()
    assert request.attempts_seen("b") == [1]


@pytest.mark.parametrize("how", ["deadline", "cancel"])
def test_a_job_that_a_loop_never_ends_loses_its_place_and_the_runner_stays(cluster, how):
    cluster.start(role("a", None, hang_grace="500ms"))
    with attached(cluster, "a-0") as (runner,):
        forgotten = cluster.client.submit({}, timeout=1 if how == "deadline" else 600)
        (held,) = runner.take()
        following = cluster.client.submit({})
        if how == "cancel":
            forgotten.cancel()
        (job,) = runner.take(1, PATIENCE_S)
        held.finish({"from": "the forgotten job"})
        job.finish({"from": "the next"})
        assert following.result() == {"from": "the next"}
