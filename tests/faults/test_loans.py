"""Workers on one host, which read each other's payloads in place."""

import os
import signal
import sys

import pytest

from disagg_transfer import RequestTimedOut, Runner
from tests.faults.pipeline import MIB, NEVER, SOON
from tests.support.cluster import wait_until

SHARED_SETTINGS = {"path": "same_host", "worker_timeout": SOON}


def test_the_lenders_death_fails_no_running_job(pipeline):
    cluster = pipeline.start(path="same_host", worker_timeout=NEVER).cluster
    request = pipeline.submit(b="hold", max_attempts=1).reaches("b_running")
    pipeline.wait_for("a-0", "lent_bytes", bool)
    cluster.kill("a-0")
    cluster.wait_for_state("a-0", "gone")
    request.release()
    assert len(request.succeeds().runs("b")) == 1
    pipeline.add("a-0")
    pipeline.submit().succeeds()


def test_the_borrowing_runners_death_ends_the_loan(shared):
    pid = shared.submit(b="keep").succeeds().running_in("b").pid
    shared.wait_for("b-0", "kept_bytes", bool)
    shared.wait_for("a-0", "lent_bytes", bool)
    os.kill(pid, signal.SIGKILL)
    shared.wait_for("a-0", "lent_bytes", lambda lent: lent == 0)


def test_the_borrowing_daemons_death_ends_the_loan_and_another_worker_borrows(pipeline):
    pipeline.start("a-0", "b-0", "b-1", path="same_host", worker_timeout=NEVER)
    request = pipeline.submit(b="hold").reaches("b_running")
    pipeline.cluster.kill(request.running_in("b").worker)
    assert len(request.succeeds().runs("a")) == 1


@pytest.mark.parametrize("fault", ["frozen", "killed"])
def test_a_loan_outlasts_every_timeout_and_its_daemon_while_a_view_is_left(pipeline, fault):
    settings = {"b": {"handler": None, "hang_grace": "250ms"}, "worker_timeout": SOON}
    cluster = pipeline.start(path="same_host", **settings).cluster
    with Runner.attach("b-0", runtime_dir=cluster.runtime_dir) as runner:
        request = pipeline.submit(4 * MIB, timeout=3)
        (job,) = runner.take()
        view = job.inputs["data"]
        expected = view.tobytes()
        cluster.freeze("b-0") if fault == "frozen" else cluster.kill("b-0")
        with pytest.raises(RequestTimedOut):
            request.result()
        # Together these need every byte of the lender's pool that is not on loan, and would like more.
        others = [pipeline.submit(5 * MIB).reaches("b_waiting") for _ in range(2)]
        assert cluster.worker("a-0")["lent_bytes"] >= 4 * MIB
        assert view.tobytes() == expected
        for other in others:
            other.request.cancel()
        if fault == "frozen":
            cluster.thaw("b-0")
        del view, job
    del runner
    pipeline.wait_for("a-0", "lent_bytes", lambda lent: lent == 0)


FORKS_A_HELPER = """
import os, sys, time
from disagg_transfer import Runner

with Runner.attach("b-0") as runner:
    (job,) = runner.take()
    if os.fork() == 0:
        print("forked")
    while os.path.exists(sys.argv[1]):
        time.sleep(0.05)
    os._exit(0)
"""


def test_a_child_that_the_borrowing_runner_forked_does_not_prolong_the_loan(pipeline, tmp_path):
    cluster = pipeline.start(path="same_host", b={"handler": None}).cluster
    (lifeline := tmp_path / "lifeline").touch()
    cluster.spawn("runner", [sys.executable, "-u", "-c", FORKS_A_HELPER, lifeline])
    try:
        request = pipeline.submit()
        wait_until(lambda: "forked" in cluster.log("runner"))
        pipeline.wait_for("a-0", "lent_bytes", bool)
        cluster.kill("b-0")
        cluster.kill("runner")
        pipeline.wait_for("a-0", "lent_bytes", lambda lent: lent == 0)
        request.request.cancel()
    finally:
        lifeline.unlink()


def test_past_half_a_pool_payloads_are_copied_until_loans_end(shared):
    for _ in range(3):
        shared.submit(3 * MIB, b="keep").succeeds("same_host")
    shared.wait_for("b-0", "receive_used_bytes", lambda used: 3 * MIB < used < 4 * MIB)
    shared.wait_for("a-0", "lent_bytes", lambda lent: 6 * MIB < lent < 7 * MIB)
    shared.client.flush()
    shared.wait_for("a-0", "lent_bytes", lambda lent: lent == 0)
    shared.submit(3 * MIB).succeeds("same_host")


def test_workers_that_cannot_reach_each_others_memory_use_mooncake(pipeline):
    cluster = pipeline.start_on_hosts(path="same_host").cluster
    pipeline.submit().succeeds("same_host")  # a network between them is no obstacle
    cluster.kill("b-0")
    cluster.wait_for_state("b-0", "gone")
    own_runtime_dir = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs tmpfs "$0" && exec "$@"']
    pipeline.add("b-0", prefix=[*own_runtime_dir, cluster.runtime_dir])
    for _ in range(2):
        pipeline.submit(max_attempts=1).succeeds("tcp")
