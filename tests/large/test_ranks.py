"""A worker's ranks start together, hear the same things, and are not left waiting for one another."""

import json
import random
import subprocess
import sys
import time
from itertools import chain

import numpy as np
import pytest

from disagg_transfer import RequestCancelled, RequestFailed, Shard, Unreachable
from tests.runner.helpers import MIB, attach, attached, in_background, noise, on_each, take_one
from tests.support.cluster import PATIENCE_S, ROOT, reserved_port, role, wait_until


def test_each_rank_gets_its_share_of_the_gpus_and_what_torch_distributed_reads(cluster):
    cluster.configure(role("model", "tests.large.handlers:environment", ranks=2)).start_controller()
    cluster.start_worker("model", "model-0", "--gpus", "4,5,6,7")
    first, second = map(json.loads, cluster.client.run({}, timeout=PATIENCE_S)["environments"])
    names = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "CUDA_VISIBLE_DEVICES", "MASTER_ADDR")
    assert [first[name] for name in names] == ["0", "0", "2", "4,5", "127.0.0.1"]
    assert [second[name] for name in names] == ["1", "0", "2", "6,7", "127.0.0.1"]
    assert first["MASTER_PORT"] == second["MASTER_PORT"]
    assert cluster.start_worker("model", "odd", "--gpus", "0,1,2").wait(PATIENCE_S) != 0
    assert "cannot be shared equally by 2 ranks" in cluster.log("odd")


def listening_addresses(pid):
    lines = subprocess.check_output(["ss", "-Hltnp"], text=True).splitlines()
    return {line.split()[3].rpartition(":")[0] for line in lines if f"pid={pid}," in line}


def test_the_store_of_a_commands_group_stays_on_loopback_and_its_own_sitecustomize_runs(cluster):
    (cluster.folder / "sitecustomize.py").write_text("NAME = 'its own'")
    program = """if True:
        import sitecustomize, torch.distributed
        torch.distributed.init_process_group("gloo")
        from disagg_transfer import Runner
        for job in Runner.attach():
            job.finish({"name": sitecustomize.NAME})
    """
    env = {"PYTHONPATH": str(cluster.folder)}
    cluster.start(role("model", None, command=["python", "-c", program], env=env))
    assert cluster.client.run({}, timeout=PATIENCE_S) == {"name": "its own"}
    assert listening_addresses(cluster.worker("model-0")["runner_pids"][0]) == {"127.0.0.1"}


@pytest.mark.timeout(300)
def test_a_rank_that_dies_or_raises_leaves_no_other_in_its_collective(cluster):
    import torch

    cluster.start(role("model", "tests.large.handlers:Summing", ranks=2))

    assert listening_addresses(cluster.worker("model-0")["runner_pids"][0]) == {"127.0.0.1"}

    def submit(**params):
        return cluster.client.submit({"x": torch.arange(100_001)}, params=params)

    request = submit(do="die")
    assert request.result()["totals"].tolist() == [5_000_050_000] * 2
    assert request.result()["attempt"] == 2
    assert {event.value for event in request.events()} == {0}

    with pytest.raises(RequestFailed, match="rank 1 alone") as caught:
        submit(do="raise").result()
    assert (caught.value.kind, caught.value.error_type) == ("handler", "ValueError")
    assert submit().result()["totals"].tolist() == [5_000_050_000] * 2
    cluster.wait_until_empty()


@pytest.mark.timeout(300)
def test_a_take_loop_under_torchrun_survives_random_cancels_and_flushes(cluster):
    cluster.start(role("model", None, ranks=2, concurrency=4))
    with reserved_port() as port:
        torchrun = cluster.spawn(
            "torchrun",
            [
                *(sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"),
                *("--master-addr=127.0.0.1", f"--master-port={port}", ROOT / "tests/large/handlers.py"),
            ],
            {"DISAGG_NAME": "model-0", "GLOO_SOCKET_IFNAME": "lo"},
        )
        try:
            wait_until(lambda: cluster.worker("model-0")["state"] == "ready", "the ranks", timeout_s=150)
            outcomes = on_each(range(5), lambda seed: ask_and_cancel(cluster.client, seed))
            assert set(chain(*outcomes)) == {"done", "cancelled"}
            cluster.wait_until_empty()
            cluster.client.drain("model-0")
            assert torchrun.wait(PATIENCE_S) == 0
        finally:
            torchrun.terminate()  # unlike a kill, this ends its ranks too
            torchrun.wait()


def ask_and_cancel(client, seed):
    choices, outcomes = random.Random(seed), []
    for turn in range(15):
        sent = noise(choices.choice([11, 300_001]), turn)
        request = client.submit({"x": sent}, params={"steps": choices.randint(1, 8)}, timeout=PATIENCE_S)
        if choices.random() < 0.5:
            time.sleep(choices.choice([0, 0.002, 0.02]))  # to strike at different stages
            request.cancel()
        elif choices.random() < 0.2:
            client.flush(PATIENCE_S)
        try:
            assert (request.result()["x"] == sent + 1).all()
            outcomes.append("done")
        except RequestCancelled:
            outcomes.append("cancelled")
    return outcomes


@pytest.fixture(scope="module")
def pipeline(module_cluster):
    return module_cluster.start(role("model", None, ranks=2, concurrency=4))


def test_a_worker_is_ready_once_all_its_ranks_have_attached(pipeline):
    request = pipeline.client.submit({})
    with attach(pipeline, "model-0", 1) as second:
        assert second.take(1, 0.1) == [] and pipeline.worker("model-0")["state"] == "starting"
        with attach(pipeline, "model-0", 0) as first:
            assert first.take() == []  # as the other's first did
            take_one(second).finish()
            take_one(first).finish({"n": 1})
            assert request.result() == {"n": 1}
    pipeline.wait_for_state("model-0", "starting")


def test_a_rank_that_lags_gets_the_same_batches_and_cancels_and_the_job_waits_for_it(pipeline):
    with attached(pipeline, "model-0", 2) as (first, second):
        batches = [first.take(2, 0)]
        requests = [pipeline.client.submit({"x": noise(MIB)}) for _ in range(3)]
        while sum(map(len, batches)) < 3:
            batches.append(first.take(2))
        requests[0].cancel()
        jobs = list(chain(*batches))
        wait_until(lambda: jobs[0].cancelled)
        for job in jobs:
            job.inputs["x"][:] = 0
            job.finish({"rank": job.rank})
        with pytest.raises(TimeoutError):
            requests[1].result(0.1)

        lagging = [second.take(4, 0) for _ in batches]
        assert [[job.request_id for job in batch] for batch in lagging] == [
            [job.request_id for job in batch] for batch in batches
        ]
        jobs = list(chain(*lagging))
        assert [job.cancelled for job in jobs] == [True, False, False]
        for job in jobs:
            assert (job.inputs["x"] == noise(MIB)).all()
            job.finish({"rank": job.rank})
        assert [request.result() for request in requests[1:]] == [{"rank": 0}] * 2
    pipeline.wait_until_empty()


def test_a_rank_that_fails_or_leaves_wakes_the_one_that_waits_for_its_shard(pipeline):
    output = {"x": Shard(np.zeros(MIB), 0)}
    with attached(pipeline, "model-0", 2) as (first, second):
        request = pipeline.client.submit({})
        finishing = in_background(take_one(first).finish, output)
        take_one(second).fail("no memory")
        finishing.result(PATIENCE_S)
        with pytest.raises(RequestFailed, match="no memory"):
            request.result()

        request = pipeline.client.submit({}, max_attempts=1)
        finishing, job = in_background(take_one(first).finish, output), take_one(second)
        second.close()
        finishing.result(PATIENCE_S)
        with pytest.raises(Unreachable, match=r"rank 1 .* left"):
            first.take()
        with pytest.raises(RequestFailed, match="worker_lost"):
            request.result()
        assert job.cancelled
    pipeline.wait_until_empty()
