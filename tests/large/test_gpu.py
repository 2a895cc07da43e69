"""Inputs on a GPU, and pools in its memory. Tests marked `gpu` need one; the others need its absence."""

import re
from unittest.mock import Mock

import pytest
import torch

from disagg_transfer import ConfigError, Unreachable, testing
from disagg_transfer.config.schema import PAYLOAD_PERTURBATIONS
from disagg_transfer.memory import patterns
from disagg_transfer.memory.device_segment import DeviceSegment
from disagg_transfer.payload import gpu
from disagg_transfer.transport.mooncake.host import check_build
from tests.cli.commands import run
from tests.large.gpu_handlers import keep_the_stream_busy, late, layouts
from tests.payload.helpers import assert_arrived, round_trip
from tests.runner.helpers import KIB, MIB, attach, attached, noise, on_each, start_job, take_one
from tests.support.cluster import COMMAND, PATIENCE_S, role, wait_until

pytestmark = pytest.mark.filterwarnings("ignore:ComplexHalf support")

without_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a host without a CUDA device")
HAS_CUDA_BUILD = check_build(cuda=True).ok
with_cuda_build = pytest.mark.skipif(not HAS_CUDA_BUILD, reason="needs Mooncake's CUDA build")

ROUTES = {  # the path of the hop from a to b, and their pools
    "same_host": ("same_host", "cpu", "cpu"),
    "tcp": ("tcp", "cpu", "cpu"),
    "gpu_pools": ("tcp", "cuda", "cuda"),
    "one_gpu": ("same_host", "cuda", "cuda"),
    "into_gpu_pool": ("tcp", "cpu", "cuda"),
    "out_of_gpu_pool": ("tcp", "cuda", "cpu"),
}


def on_routes(*names):
    return pytest.mark.parametrize(
        "route", [pytest.param(name, marks=[with_cuda_build] if "gpu" in name else []) for name in names]
    )


def start(cluster, route, *handlers, reader=(), **settings):
    """Roles a and b, with every rank on the first GPU. Returns the path between them."""
    path, *pools = ROUTES[route]
    roles = [
        role(name, handler and f"tests.large.gpu_handlers:{handler}", device="cuda", pool_device=pool)
        | settings
        for name, handler, pool in zip("ab", handlers, pools, strict=True)
    ]
    roles[1].update(reader)
    cluster.configure(*roles, transfer={"same_host": route not in ("tcp", "gpu_pools")}).start_controller()
    for name in "ab":
        cluster.start_worker(name, f"{name}-0", "--gpus", ",".join("0" * settings.get("ranks", 1)))
    for name, handler in zip("ab", handlers, strict=True):
        cluster.wait_for_state(f"{name}-0", "ready" if handler else "starting")
    return path


def assert_clean(cluster):
    cluster.wait_until_empty()
    assert cluster.client.violations() == []
    assert not re.search("could not pin|Exception ignored", cluster.log("a-0") + cluster.log("b-0"))


@pytest.mark.skipif(HAS_CUDA_BUILD, reason="needs Mooncake's build without CUDA")
def test_a_gpu_pool_names_the_mooncake_build_that_it_needs(cluster):
    cluster.configure(role("model", pool_device="cuda"))
    assert cluster.start_worker("model", "model-0").wait(PATIENCE_S) != 0
    assert "built with CUDA" in cluster.log("model-0") and "Traceback" not in cluster.log("model-0")


@without_gpu
def test_a_gpu_pool_says_why_it_cannot_be_allocated():
    with pytest.raises(ConfigError, match=r'pool_device = "cuda": cannot allocate 1 ?MiB for send_pool: .'):
        DeviceSegment.create("send_pool", MIB)


@without_gpu
def test_attaching_to_a_role_on_cuda_says_that_there_is_none(cluster):
    cluster.start(role("model", None, device="cuda"))
    with pytest.raises(Unreachable, match="torch finds no CUDA device"):
        attach(cluster, "model-0")
    cluster.wait_for_state("model-0", "starting")


def arrays_only(job):
    return {"x": job.inputs["x"] + 1}


@without_gpu
def test_a_role_on_cuda_that_reads_no_tensor_can_be_tested_without_one(tmp_path):
    file = tmp_path / "pipeline.toml"
    file.write_text('[[roles]]\nname = "a"\nhandler = "tests.large.test_gpu:arrays_only"\ndevice = "cuda"')
    assert_arrived(testing.run(file, {"x": noise(MIB)}).result, {"x": noise(MIB) + 1})


@pytest.mark.gpu
def test_two_workers_share_a_gpu_or_the_second_says_why_not(cluster):
    """The tests may not change the GPU's mode, so this follows the one that it has."""
    cluster.start(role("model", device="cuda"))
    second = cluster.start_worker("model", "model-1")
    wait_until(lambda: second.poll() is not None or cluster.worker("model-1").get("state") == "ready")
    assert second.poll() is None or "exclusive-process mode" in cluster.log("model-1")


@pytest.mark.gpu
def test_guards_work_in_gpu_memory():
    segment = DeviceSegment.create("send_pool", MIB)
    patterns.write_guards(segment, 1024, 100)
    assert patterns.check_guards(segment, 1024, 100) is None
    segment.write(1124, bytes([segment.read(1124, 1)[0] ^ 1]))
    assert patterns.check_guards(segment, 1024, 100).offset == 1124


@pytest.mark.gpu
@on_routes(*ROUTES)
def test_every_dtype_and_layout_crosses_between_handlers(cluster, route):
    path = start(cluster, route, "spread", "collect")
    for rows, expected_path, overflows in ((3, "inline", False), (500, path, False), (3000, path, True)):
        data = torch.from_numpy(noise(rows * 128, rows)).view(rows, 128)
        request = cluster.client.submit({"data": data}, max_attempts=1)
        assert_arrived(request.result(), {"views": round_trip(layouts(data)), "data": data})
        assert cluster.paths(request.request_id)[1] == expected_path
        assert_clean(cluster)
        assert bool(cluster.worker("a-0")["overflows"]) == overflows
    run("doctor", "-c", cluster.config_file)


@pytest.mark.gpu
@on_routes("same_host")
def test_a_lender_s_pool_is_pinned_before_the_first_request(cluster, route, monkeypatch):
    start(cluster, route, "large", None)
    monkeypatch.setattr(gpu, "pin", pin := Mock(wraps=gpu.pin))
    with attached(cluster, "b-0") as (b,):
        wait_until(lambda: b.take(1, 0.1) == [] and pin.call_count == 3, "its own pools and the lender's")
    assert_clean(cluster)


@pytest.mark.gpu
@on_routes("tcp")
def test_pieces_go_to_the_gpu_as_they_land(cluster, route):
    start(cluster, route, "large", "was_uploaded", send_pool="64MiB", receive_pool="64MiB")
    for first in range(3):
        result = cluster.client.run({}, params={"first": first})
        assert result["uploaded"] and torch.equal(result["x"], torch.arange(3 << 20) + first)
    assert_clean(cluster)


@pytest.mark.gpu
@on_routes("same_host", "tcp", "gpu_pools", "one_gpu")
def test_tensors_cross_from_a_stream_that_is_still_running(cluster, route):
    start(cluster, route, None, None)
    with attached(cluster, "a-0") as (a,), attached(cluster, "b-0") as (b,):
        for size in (100, MIB, 9 * MIB, 20 * MIB):  # the last in an overflow segment, on the host
            sent = torch.from_numpy(noise(size))
            request, job = start_job(cluster, a, {"x": sent, "array": noise(size // 2)})
            assert job.inputs["x"].is_cuda
            x, in_pool = late(job.inputs["x"]), job.empty(MIB, torch.uint8)
            assert in_pool.device.type == ROUTES[route][1] and not in_pool.any()
            in_pool.copy_(late(x)[:1].expand(MIB), non_blocking=True)
            job.finish({"x": x, "in_pool": in_pool, "array": job.inputs["array"]})
            x.zero_()
            in_pool.copy_(x[:1].expand(MIB))  # must reach nobody
            del in_pool

            job = take_one(b)
            assert job.inputs["x"].is_cuda and job.inputs["in_pool"].is_cuda
            job.finish(job.inputs)
            expected = {"x": sent, "in_pool": sent[:1].expand(MIB), "array": noise(size // 2)}
            assert_arrived(request.result(), expected)

            a.send("b-0", "key", {"x": late(sent.cuda())})
            received = b.receive("key", PATIENCE_S)["x"]
            assert received.is_cuda and torch.equal(received.cpu(), sent)
    assert_clean(cluster)


@pytest.mark.gpu
@on_routes("same_host", "tcp", "gpu_pools", "one_gpu")
def test_a_released_slot_is_reused_only_after_its_copies(cluster, route):
    start(cluster, route, None, None, concurrency=2)
    with attached(cluster, "a-0") as (a,), attached(cluster, "b-0") as (b,):
        cache, jobs = torch.zeros(2, 3 * MIB, dtype=torch.uint8, device="cuda"), []
        for page in range(2):
            start_job(cluster, a)[1].finish({"x": torch.full_like(cache[:1], page + 1)})
            jobs.append(take_one(b))
            keep_the_stream_busy(cycles=2_000_000_000)
            jobs[-1].load_pages("x", cache, [page])
            jobs[-1].release()
        assert [page.unique().tolist() for page in cache] == [[1], [2]]
        for job in jobs:
            job.finish({})
    assert_clean(cluster)


@pytest.mark.gpu
@on_routes("same_host", "tcp", "gpu_pools")
def test_chunks_follow_the_caller_s_stream_and_wait_for_no_other(cluster, route):
    start(cluster, route, None, None, reader={"stream_from": "a"})
    sizes = (100, MIB, 9 * MIB, 20 * MIB, MIB)
    with attached(cluster, "a-0") as (a,), attached(cluster, "b-0") as (b,):
        request, writer = start_job(cluster, a)
        for size in sizes[:-1]:
            writer.stream({"x": (x := late(torch.from_numpy(noise(size)).cuda()))})
            x.zero_()
        x = torch.from_numpy(noise(sizes[-1])).cuda()
        with torch.cuda.stream(other := torch.cuda.Stream()):
            keep_the_stream_busy(cycles=10_000_000_000)
        writer.stream({"x": x})
        assert not other.query()
        writer.finish({})
        reader = take_one(b)
        for size, chunk in zip(sizes, reader.chunks(), strict=True):
            assert chunk["x"].is_cuda and torch.equal(chunk["x"].cpu(), torch.from_numpy(noise(size)))
        del chunk
        reader.finish({})
        request.result()
    assert_clean(cluster)


@pytest.mark.gpu
@on_routes("same_host", "gpu_pools")
def test_two_ranks_share_a_gpu_and_reshard(cluster, route):
    start(cluster, route, "Resharding", "Resharding", ranks=2)
    for rows in (3, 1001, 5001):
        x = torch.arange(rows * 515).view(rows, 103, 5)
        for dim in range(3):
            assert_arrived(cluster.client.run({"x": x}, params={"dim": dim}, max_attempts=1), {"x": x + 6})
    assert_clean(cluster)


@pytest.mark.gpu
@on_routes("same_host", "gpu_pools")
@pytest.mark.parametrize("fault", ["assert in the handler", "assert while staging", "killed while staging"])
def test_a_runner_that_is_lost_with_its_context_is_replaced(cluster, route, fault):
    start(cluster, route, None, "faulty")
    x, pids = torch.arange(100_000), []
    with attached(cluster, "a-0") as (a,):
        for params in ({}, {"fault": fault}, {}):
            request, job = start_job(cluster, a, {"x": x}, params=params, max_attempts=2)
            job.finish(job.inputs)
            assert_arrived(request.result()["x"], x + 1)
            pids.append(request.result()["pid"])
    assert pids[0] != pids[1] == pids[2]
    assert ("its CUDA context broke" in cluster.log("b-0")) == fault.startswith("assert")
    assert "the runner is exiting" not in cluster.log("b-0")
    assert_clean(cluster)


@pytest.mark.gpu
@on_routes("same_host", "gpu_pools")
def test_a_runner_outlives_its_daemon_and_uses_the_next_one_s_pools(cluster, route):
    start(cluster, route, None, None)
    x = torch.arange(100_000)
    with attached(cluster, "a-0") as (a,), attached(cluster, "b-0") as (b,):
        request, job = start_job(cluster, a, {"x": x})
        job.finish(job.inputs)
        orphan = take_one(b)
        cluster.kill("b-0")
        cluster.start_worker("b", "b-0")
        job = take_one(b)
        assert torch.equal(orphan.inputs["x"].cpu(), x)
        orphan.finish({})
        job.finish(job.inputs)
        assert_arrived(request.result(), {"x": x})


@pytest.mark.gpu
@with_cuda_build
@pytest.mark.parametrize("checksum", ["full", "sampled"])
def test_the_canary_catches_perturbations_in_gpu_pools(cluster, checksum):
    kinds = PAYLOAD_PERTURBATIONS if checksum == "full" else ["wrong_slot", "drop", "overrun"]
    cluster.start(
        *(role(name, pool_device="cuda") for name in "ab"),
        controller={"max_attempts": 9},
        canary={"checksum": checksum},
        perturbation={"kinds": kinds, "probability": 0.2, "once_per_request": True},
    )

    def struck():
        logs = cluster.log("a-0") + cluster.log("b-0")
        return re.findall(r"(?: request='(\w+)')?: perturbation: (\w+)", logs)

    def every_kind_has_struck():
        on_each([[5 * MIB, 70 * KIB], *[[200 * KIB, 70 * KIB]] * 4], cluster.run_oracle)
        return {kind for _, kind in struck()} == set(kinds)

    wait_until(every_kind_has_struck)
    requests = {request_id for request_id, _ in struck() if request_id}
    # An overrun may also break the guard of a slot that no request has.
    wait_until(
        lambda: set(filter(None, (each["request_id"] for each in cluster.client.violations()))) == requests
    )


@pytest.mark.gpu
def test_up_finds_the_gpus_and_a_split_model_gives_the_unsplit_tokens(cluster, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    roles = [role(name, "tests.large.gpu_handlers:Language", device="cuda") for name in ("prefill", "decode")]
    cluster.configure(*roles, transfer={"same_host": True})
    up = cluster.spawn("up", [*COMMAND, "up", "-c", cluster.config_file])
    wait_until(lambda: "\nready: " in cluster.log("up") or up.poll() is not None, "up", 100)
    assert ("some will share" in cluster.log("up")) == (torch.cuda.device_count() == 1)
    request = cluster.client.submit({"prompt": torch.arange(3, 403)[None]}, params={"tokens": 32})
    split, unsplit = (request.result()[key][0].tolist() for key in ("split", "unsplit"))
    assert split == unsplit and len(set(split)) > 16
    assert cluster.paths(request.request_id) == ["inline", "same_host"]
