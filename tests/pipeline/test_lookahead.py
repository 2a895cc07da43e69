"""Quick inline jobs are sent ahead and run in a row. One that is not quick must harm no other."""

import asyncio
import os
from pathlib import Path

import pytest

from disagg_transfer import AsyncClient, RequestFailed
from tests.support.cluster import role, wait_until

BURST = 600
ODD_ONE = 400


def handler(job):
    if gate := job.inputs.get("wait_for"):
        wait_until(Path(gate).exists)
    if job.inputs.get("crash"):
        os._exit(1)
    return {"number": job.inputs["number"], "attempt": job.attempt}


def run_burst(cluster, odd_inputs, after_the_others=lambda: None):
    async def run():
        async with AsyncClient(cluster.address) as client:
            inputs = [
                {"number": number} | (odd_inputs if number == ODD_ONE else {}) for number in range(BURST)
            ]
            tasks = [
                asyncio.create_task(client.run(each, max_attempts=1, request_id=str(each["number"])))
                for each in inputs
            ]
            while sum(not task.done() for task in tasks) > 2:  # the odd one, and one prefetched behind it
                await asyncio.sleep(0.02)
            after_the_others()
            return await asyncio.gather(*tasks, return_exceptions=True)

    return asyncio.run(run())


def some_were_sent_ahead_and_handed_back(cluster):
    """Only jobs beyond a worker's ordinary room are. On a busy machine a burst may be too slow for any."""
    jobs = [job for number in range(ODD_ONE, BURST) for job in cluster.client.trace(str(number))["jobs"]]
    return any(job["outcome"] == "returned" for job in jobs)


@pytest.fixture
def pipeline(cluster):
    return cluster.start(role("a", "tests.pipeline.test_lookahead:handler", replicas=2))


def test_jobs_that_were_sent_ahead_go_elsewhere_when_one_before_them_is_slow(pipeline, tmp_path):
    gate = tmp_path / "gate"

    def burst():
        gate.unlink(missing_ok=True)
        results = run_burst(pipeline, {"wait_for": str(gate)}, gate.touch)
        assert [result["number"] for result in results] == list(range(BURST))
        return some_were_sent_ahead_and_handed_back(pipeline)

    wait_until(burst, "jobs to be sent ahead")
    assert pipeline.client.status()["roles"][0]["retries"] == {}
    pipeline.wait_until_empty()


def test_a_crash_is_charged_to_the_one_job_that_was_running(pipeline):
    def burst():
        results = run_burst(pipeline, {"crash": True})
        failed = results.pop(ODD_ONE)
        assert isinstance(failed, RequestFailed) and failed.kind == "worker_lost"
        assert results == [{"number": number, "attempt": 1} for number in range(BURST) if number != ODD_ONE]
        return some_were_sent_ahead_and_handed_back(pipeline)

    wait_until(burst, "jobs to be sent ahead")


def test_quick_jobs_with_large_params_do_not_overwhelm_a_worker(pipeline):
    async def run():
        async with AsyncClient(pipeline.address) as client:
            params = [{"text": bytes(3 << 20)} if number % 200 >= 160 else {} for number in range(BURST)]
            return await asyncio.gather(*(client.run({"number": 1}, params=each) for each in params))

    assert asyncio.run(run()) == [{"number": 1, "attempt": 1}] * BURST
    assert "stopped reading" not in pipeline.log("controller")
