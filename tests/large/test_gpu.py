"""Inputs on a GPU, and pools in its memory. Tests marked `gpu` need one; the others need its absence."""

import pytest
import torch

from disagg_transfer import ConfigError, Unreachable
from disagg_transfer.canary import patterns
from disagg_transfer.engine.host import check_build
from disagg_transfer.pool.device_segment import DeviceSegment
from tests.payload.helpers import assert_arrived
from tests.runner.helpers import MIB, attach, attached, noise, start_job, take_one
from tests.support.cluster import PATIENCE_S, role

with_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
without_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a host without a CUDA device")
HAS_CUDA_BUILD = check_build(cuda=True).ok
with_cuda_build = pytest.mark.skipif(not HAS_CUDA_BUILD, reason="needs Mooncake's CUDA build")


@pytest.mark.skipif(HAS_CUDA_BUILD, reason="needs Mooncake's build without CUDA")
def test_a_gpu_pool_names_the_mooncake_build_that_it_needs(cluster):
    cluster.configure(role("model", pool_device="cuda"))
    assert cluster.start_worker("model", "model-0").wait(PATIENCE_S) != 0
    assert "built with CUDA" in cluster.log("model-0") and "Traceback" not in cluster.log("model-0")


@without_gpu
def test_a_gpu_pool_says_why_it_cannot_be_allocated():
    with pytest.raises(ConfigError, match=r'pool_device = "cuda": cannot allocate 1 ?MiB for send_pool: .'):
        DeviceSegment("send_pool", MIB)


@without_gpu
def test_attaching_to_a_role_on_cuda_says_that_there_is_none(cluster):
    cluster.start(role("model", None, device="cuda"))
    with pytest.raises(Unreachable, match="torch finds no CUDA device"):
        attach(cluster, "model-0")
    cluster.wait_for_state("model-0", "starting")


@pytest.mark.gpu
@with_gpu
def test_guards_work_in_gpu_memory():
    segment = DeviceSegment("send_pool", MIB)
    patterns.write_guards(segment, 1024, 100)
    assert patterns.check_guards(segment, 1024, 100) is None
    segment.write(1124, bytes([segment.read(1124, 1)[0] ^ 1]))
    assert patterns.check_guards(segment, 1024, 100).offset == 1124


@pytest.mark.gpu
@with_gpu
@pytest.mark.parametrize("pool_device", ["cpu", pytest.param("cuda", marks=with_cuda_build)])
def test_tensors_cross_from_a_stream_that_is_still_running(cluster, pool_device):
    cluster.start(*(role(name, None, device="cuda", pool_device=pool_device) for name in "ab"))
    with attached(cluster, "a-0") as (a,), attached(cluster, "b-0") as (b,):
        for size in (100, MIB, 20 * MIB):  # inline, in the pool, and in an overflow segment on the host
            sent = torch.from_numpy(noise(size))
            request, job = start_job(cluster, a, {"x": sent, "array": noise(size // 2)})
            assert job.inputs["x"].is_cuda
            late, in_pool = torch.zeros(size, dtype=torch.uint8, device="cuda"), job.empty(MIB, torch.uint8)
            assert in_pool.device.type == pool_device and not in_pool.any()
            torch.cuda._sleep(200_000_000)
            late.copy_(job.inputs["x"])
            in_pool.copy_(late[:1].expand(MIB), non_blocking=True)
            job.finish({"x": late, "in_pool": in_pool, "array": job.inputs["array"]})
            late.zero_()
            in_pool.copy_(late[:1].expand(MIB))  # must reach nobody
            del in_pool

            job = take_one(b)
            assert job.inputs["x"].is_cuda and job.inputs["in_pool"].is_cuda
            job.finish(job.inputs)
            expected = {"x": sent, "in_pool": sent[:1].expand(MIB), "array": noise(size // 2)}
            assert_arrived(request.result(), expected)
    cluster.wait_until_empty()
    assert cluster.client.violations() == []
