"""From `finish` on one GPU to the reader's check on another, through real daemons and Mooncake."""

import contextlib
import re
import sys
from types import SimpleNamespace

import pytest
import torch

from disagg_transfer import Lost, Pages, RequestCancelled, RequestFailed, Shard, Unreachable
from disagg_transfer.cache.digests import Digester, Reading
from disagg_transfer.payload import gpu
from disagg_transfer.runner import connection, uploads
from tests.gpu.test_staging import filled
from tests.runner.helpers import KIB, MIB, attach, in_background, noise, on_each, start_job, take_one
from tests.support.cluster import PATIENCE_S, Cluster, role, wait_until

SIZE = 66 * KIB  # just too large to ride in a message
ROUTES = {  # the path of the hop, and where the pools lie
    "host pools": ("tcp", "cpu"),
    "GPU pools": ("tcp", "cuda"),
    "one GPU": ("same_host", "cuda"),
}


@contextlib.contextmanager
def started(folder, route, *, ranks=1, reader=(), reader_env=None, **sections):
    """Roles a and b, with this process as each rank of both."""
    path, pool = ROUTES[route]
    roles = [role(name, None, device="cuda", pool_device=pool, ranks=ranks) for name in "ab"]
    roles[1].update(reader)
    with contextlib.ExitStack() as stack:
        cluster = Cluster(folder)
        stack.callback(cluster.stop)
        cluster.configure(*roles, transfer={"same_host": path == "same_host"}, **sections).start_controller()
        for name, env in (("a", None), ("b", reader_env)):
            flags = ["-c", cluster.config_file, "--role", name, "--name", f"{name}-0"]
            cluster.spawn(f"{name}-0", [sys.executable, "-m", "tests.gpu.stand_in", "worker", *flags], env)
        a, b = ([stack.enter_context(attach(cluster, f"{n}-0", rank)) for rank in range(ranks)] for n in "ab")
        for name in "ab":
            cluster.wait_for_state(f"{name}-0", "ready")
        yield SimpleNamespace(cluster=cluster, path=path, pool=pool, a=a[0], b=b[0], all_a=a, all_b=b)


@pytest.fixture(scope="module", params=ROUTES)
def pipeline(request, device, tmp_path_factory):
    with started(tmp_path_factory.mktemp("route"), request.param, canary={"sweep_rate": 0}) as pipeline:
        yield pipeline


@pytest.fixture
def damage(monkeypatch):
    """Call it with a word for each of the next checks: whether to flip a byte of the slot just before it."""
    plan = []
    checksums_of = connection.checksums_of

    def damaging(leased, device):
        if plan and plan.pop(0):
            leased.slot(0)[100] ^= 1
            gpu.wait_for_caller()
        return checksums_of(leased, device)

    monkeypatch.setattr(connection, "checksums_of", damaging)
    return lambda *flips: plan.extend(flips)


def daemons_did(pipeline, verb):
    logs = pipeline.cluster.log("a-0") + pipeline.cluster.log("b-0")
    return sum(map(int, re.findall(rf"^{verb} (\d+) bytes$", logs, re.MULTILINE)))


def violations_of(pipeline, name):
    def found():
        return [each for each in pipeline.cluster.client.violations() if each["request_id"] == name]

    return [(each["kind"], each["worker"], each["peer"]) for each in wait_until(found, "a violation")]


def serve_until_b_has_a_job(pipeline, output):
    """Returns that job, and how often role a had to run again for it."""
    runs = 0

    def poll():
        nonlocal runs
        for job in pipeline.a.take(1, 0):
            job.finish(output)
            runs += 1
        return pipeline.b.take(1, 0)

    (job,) = wait_until(poll, "a job for b")
    return job, runs


def test_both_ends_hash_on_the_gpu_and_no_host_core_does(pipeline, device, work):
    cluster = pipeline.cluster
    before = {verb: daemons_did(pipeline, verb) for verb in ("hashed", "downloaded")}
    verified_before = cluster.worker("b-0")["verified_bytes"]
    x = filled([SIZE], device)
    cache = [filled((4, 64), device, seed=n) for n in range(3)]
    request, job = start_job(cluster, pipeline.a)
    job.finish({"x": x, "kv": [Pages(layer, [3, 1]) for layer in cache], "array": noise(99)})
    sealed_bytes = work["bytes on the GPU"]
    job = take_one(pipeline.b)
    assert work["bytes on the GPU"] == 2 * sealed_bytes > 2 * SIZE
    loaded = [torch.zeros_like(layer) for layer in cache]
    job.load_pages("kv", loaded, [0, 2])
    assert torch.equal(job.inputs["x"], x) and (job.inputs["array"] == noise(99)).all()
    assert torch.equal(torch.stack(loaded)[:, [0, 2]], torch.stack(cache)[:, [3, 1]])
    assert work["bytes on the host"] == 0
    job.finish({})
    request.result()
    assert cluster.paths(request.request_id)[1] == pipeline.path
    assert daemons_did(pipeline, "hashed") == before["hashed"]
    assert daemons_did(pipeline, "downloaded") - before["downloaded"] <= 4 * KIB  # the guards
    wait_until(lambda: cluster.worker("b-0")["verified_bytes"] == verified_before + sealed_bytes)


def test_a_damaged_input_reaches_no_handler_and_is_sent_or_made_again(pipeline, device, damage):
    output = {"x": filled([SIZE], device)}
    request, job = start_job(pipeline.cluster, pipeline.a)
    job.finish(output)
    damage(True)
    job, runs = serve_until_b_has_a_job(pipeline, output)
    assert torch.equal(job.inputs["x"], output["x"]) and job.attempt == 2
    assert runs == (1 if pipeline.path == "same_host" else 0)  # a loan's damage is in the sender's own copy
    job.finish({})
    request.result()
    assert violations_of(pipeline, request.request_id)[0] == ("checksum", "b-0", "a-0")
    pipeline.cluster.wait_until_empty()


def test_a_watched_cache_is_read_once_for_a_chunk_and_only_once_its_copy_is_on_its_way(
    pipeline, device, kernels, monkeypatch
):
    caches = [[filled((4, 2, 600), device, seed=32 * side + n) for n in range(32)] for side in range(2)]
    sender = pipeline.a.watch_cache(caches[0], page_tokens=2)
    receiver = pipeline.b.watch_cache(caches[1], page_tokens=2)
    steps = []

    def note(owner, name):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *arguments: steps.append(name) or original(*arguments))

    monkeypatch.setattr(Reading, "is_ready", lambda reading: False)
    note(Digester, "digest")
    note(Reading, "result")
    note(type(kernels), "copy_rows")
    request, job = start_job(pipeline.cluster, pipeline.a)
    job.finish({"kv": [Pages(layer, [3, 1]) for layer in caches[0]]})
    assert steps == ["digest", "copy_rows", "result"]
    steps.clear()
    job = take_one(pipeline.b)
    job.load_pages("kv", caches[1], [0, 2])
    job.finish({})
    assert steps == ["copy_rows", "digest", "result"]
    request.result()
    assert receiver.statistics["verified_bytes"] == 32 * 2 * 1200
    assert sender.violations == receiver.violations == []


def test_a_direct_transfer_is_checked_again_where_it_ends_up(pipeline, device, damage):
    x = filled([SIZE], device)
    damage(True)
    pipeline.a.send("b-0", "key", {"x": x})
    with pytest.raises(Lost, match=r"it was damaged .*checksum violation"):
        pipeline.b.receive("key", PATIENCE_S)
    pipeline.a.send("b-0", "key", {"x": x})
    assert torch.equal(pipeline.b.receive("key", PATIENCE_S)["x"], x)


def test_inputs_from_the_host_with_a_bad_upload_with_no_room_and_with_no_attempt_left(
    tmp_path, device, work, damage, monkeypatch
):
    x = torch.from_numpy(noise(SIZE))
    with started(tmp_path, "host pools") as pipeline:
        client = pipeline.cluster.client
        finish = uploads.Upload.finish

        def badly_once(upload):
            monkeypatch.setattr(uploads.Upload, "finish", finish)
            finish(upload)[7] ^= 1
            gpu.wait_for_caller()
            return finish(upload)

        monkeypatch.setattr(uploads.Upload, "finish", badly_once)
        request, job = start_job(pipeline.cluster, pipeline.a, {"x": x})
        assert torch.equal(job.inputs["x"].cpu(), x) and job.attempt == 2
        assert violations_of(pipeline, request.request_id) == [("checksum", "a-0", "the controller")]

        monkeypatch.setattr(gpu, "has_free", lambda device, size: False)
        job.finish({"x": x})
        work.clear()
        damage(True)
        job = take_one(pipeline.b)
        assert torch.equal(job.inputs["x"].cpu(), x) and job.attempt == 2
        assert work["bytes on the host"] > 2 * SIZE and not work["hashes"]
        job.finish({})
        request.result()

        damage(True)
        request = client.submit({"x": x}, max_attempts=1)
        result = in_background(request.result)
        wait_until(lambda: pipeline.a.take(1, 0) == [] and result.done(), "the request's end")
        with pytest.raises(RequestFailed, match="corrupt"):
            result.result()


def test_a_damaged_chunk_cuts_its_stream_which_then_starts_over(tmp_path, device, damage):
    chunks = [filled([SIZE], device, seed=n) for n in range(2)]

    def write(job):
        for chunk in chunks:
            job.stream({"x": chunk})
        job.finish({})

    with started(tmp_path, "host pools", reader={"stream_from": "a"}) as pipeline:
        request, writer = start_job(pipeline.cluster, pipeline.a)
        write(writer)
        damage(False, True)
        reader = take_one(pipeline.b)
        assert torch.equal(next(reader.chunks())["x"], chunks[0])
        with pytest.raises(RequestCancelled, match="was cut"):
            next(reader.chunks())
        reader.finish({})
        write(take_one(pipeline.a))
        reader = take_one(pipeline.b)
        assert torch.equal(torch.stack([chunk["x"] for chunk in reader.chunks()]), torch.stack(chunks))
        reader.finish({})
        request.result()
        assert violations_of(pipeline, request.request_id) == [("checksum", "b-0", "a-0")]


def test_a_lone_rank_may_return_shards(pipeline, device):
    x = filled((2, SIZE // 2), device)
    request, job = start_job(pipeline.cluster, pipeline.a)
    job.finish({"first": x[0, :5], "x": Shard(x, 1), "pages": Shard(Pages(x, [1]), 1)})
    job = take_one(pipeline.b)
    found = [job.inputs["first"], job.inputs["x"], job.shard("pages", 1)]
    assert all(map(torch.equal, found, [x[0, :5], x, x[1:]]))
    del found
    job.finish({})
    request.result()


def test_ranks_seal_their_shards_on_the_gpu_and_get_one_verdict(tmp_path, device, damage):
    x = filled((2, SIZE // 2), device)
    with started(tmp_path, "GPU pools", ranks=2, canary={"sweep_rate": 0}) as pipeline:
        cluster = pipeline.cluster

        def produce():
            request = cluster.client.submit({})
            jobs = list(map(take_one, pipeline.all_a))
            on_each(jobs, lambda job: job.finish({"x": Shard(x.chunk(2, 1)[job.rank], 1)}))
            return request

        request = produce()
        damage(True, True)  # the second flip undoes the first, and still that rank is refused
        assert [runner.take(1, PATIENCE_S) for runner in pipeline.all_b] == [[], []]
        jobs = list(map(take_one, pipeline.all_b))
        assert torch.equal(torch.cat([job.shard("x", 0) for job in jobs]), x)
        for job in jobs:
            job.finish({})
        request.result()
        assert violations_of(pipeline, request.request_id) == [("checksum", "b-0", "a-0")]
        assert SIZE < daemons_did(pipeline, "hashed") < 2 * SIZE  # the sender's look at its doubted copy

        produce()
        damage(False, True)
        job = take_one(pipeline.all_b[0])
        with pytest.raises(Unreachable, match="damaged after another rank had checked it"):
            assert pipeline.all_b[1].take(1, PATIENCE_S) == []
            pipeline.all_b[1].take(1, PATIENCE_S)
        wait_until(lambda: job.cancelled, "the first rank to hear of it")


def test_in_log_mode_the_job_goes_on_and_a_pool_that_cannot_be_opened_is_pushed(tmp_path, device, damage):
    if device.type == "cuda":
        refusal, path = None, "same_host"
    else:
        refusal, path = {"STAND_IN_REFUSES_IPC": "1"}, "tcp"
    x = filled([SIZE], device)
    with started(tmp_path, "one GPU", reader_env=refusal, canary={"mode": "log"}) as pipeline:
        request, job = start_job(pipeline.cluster, pipeline.a)
        job.finish({"x": x})
        damage(True)
        job = take_one(pipeline.b)
        assert (job.inputs["x"] != x).nonzero().tolist() == [[100]]
        job.finish({})
        request.result()
        assert violations_of(pipeline, request.request_id) == [("checksum", "b-0", "a-0")]
        assert pipeline.cluster.paths(request.request_id)[1] == path


def make_two_blocks(job):
    return {"x": filled([8 * MIB], gpu.input_device(), seed=job.params["seed"])}


def compare_two_blocks(job):
    return {"is_right": torch.equal(job.inputs["x"], make_two_blocks(job)["x"]), "attempt": job.attempt}


@pytest.mark.slow
def test_handlers_in_their_own_processes_with_a_payload_that_moves_in_pieces(cluster, device):
    python = cluster.folder / "python"
    program = "import runpy; runpy.run_module('disagg_transfer.runner', run_name='__main__')"
    if device.type != "cuda":
        program = f"import pytest, tests.gpu.stand_in as it; it.install(pytest.MonkeyPatch()); {program}"
    python.write_text(f'#!/bin/sh\nexec {sys.executable} -c "{program}"')
    python.chmod(0o755)
    settings = {"device": "cuda", "python": str(python), "send_pool": "32MiB", "receive_pool": "32MiB"}
    cluster.start(
        role("a", "tests.gpu.test_route:make_two_blocks", **settings),
        role("b", "tests.gpu.test_route:compare_two_blocks", **settings),
        perturbation={"kinds": ["drop"], "probability": 1.0, "once_per_request": True},
    )
    assert cluster.client.run({}, params={"seed": 1}) == {"is_right": True, "attempt": 2}
    assert [each["worker"] for each in cluster.client.violations()] == ["b-0"]


def test_a_loan_of_gpu_memory_outlasts_the_daemons_at_both_ends(tmp_path, device):
    x = filled([SIZE], device)
    with started(tmp_path, "one GPU") as pipeline:
        request, job = start_job(pipeline.cluster, pipeline.a)
        job.finish({"x": x})
        job = take_one(pipeline.b)
        cluster = pipeline.cluster
        cluster.kill("b-0")
        request.cancel()
        cluster.wait_for_state("b-0", "gone")
        # A report that counts this job was made after the lender could have seen its borrower die.
        start_job(cluster, pipeline.a)[1].finish({})
        wait_until(lambda: cluster.worker("a-0")["checks"] >= 2, "the lender's next report")
        assert cluster.worker("a-0")["lent_bytes"] > SIZE
        cluster.kill("a-0")
        assert torch.equal(job.inputs["x"], x)
