"""No byte of one request reaches another: not by a kept buffer, unwritten memory or a forked child."""

import multiprocessing

import numpy as np
import pytest

from tests.runner.helpers import KIB, MIB, attached, noise, start_job, take_one, wait_for_usage
from tests.support.cluster import PATIENCE_S, role

SECRET = 0xA7
FORK = multiprocessing.get_context("fork")
pytestmark = pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")


@pytest.fixture(scope="module")
def neighbours(module_cluster):
    return module_cluster.start(
        role("a", None, concurrency=4), role("b", None, concurrency=4), transfer={"same_host": True}
    )


@pytest.fixture
def pair(neighbours):
    with attached(neighbours, "a-0") as (a,), attached(neighbours, "b-0") as (b,):
        yield a, b
    assert neighbours.client.violations() == []


def pass_through(cluster, pair, byte):
    """One request fills the lowest free slot of each pool with that byte."""
    request, job = start_job(cluster, pair[0], {"x": np.full(2 * MIB, byte, np.uint8)})
    job.finish(job.inputs)
    take_one(pair[1]).finish({})
    request.result()


class Child:
    """Forks now, and calls `work` when asked."""

    def __init__(self, work):
        self._pipe, far_end = FORK.Pipe()
        self._process = FORK.Process(target=lambda: far_end.recv() and far_end.send(work()), daemon=True)
        self._process.start()

    def result(self):
        self._pipe.send(True)
        assert self._pipe.poll(PATIENCE_S)
        result = self._pipe.recv()
        self._process.join()
        return result


def test_a_write_to_an_empty_after_finish_reaches_nobody(neighbours, pair):
    a, b = pair
    first, job = start_job(neighbours, a)
    kept = job.empty(MIB, "uint8")
    kept[:] = 1
    job.finish({"x": kept})
    reading_first = take_one(b)
    assert (kept == 1).all()

    second, job = start_job(neighbours, a)
    kept[:] = 2
    job.finish({"x": kept})
    for job in (reading_first, take_one(b)):
        job.finish(job.inputs)
    assert (first.result()["x"] == 1).all()
    assert (second.result()["x"] == 2).all()
    assert neighbours.paths(first.request_id)[1] == "same_host"


def test_nor_does_one_by_a_child_that_was_forked_before_finish(neighbours, pair):
    request, job = start_job(neighbours, pair[0])
    output = job.empty(MIB, "uint8")
    output[:] = 1
    child = Child(lambda: output.fill(2))
    output[:10] = 3
    job.finish({"x": output})
    job = take_one(pair[1])
    child.result()
    job.finish(job.inputs)
    assert request.result()["x"].tolist() == [3] * 10 + [1] * (MIB - 10)


@pytest.mark.parametrize("earlier_is_an_empty", [False, True])
@pytest.mark.parametrize("dtype", ["uint8", "torch"])
@pytest.mark.parametrize("size", [60 * KIB, MIB + 1])
def test_what_is_not_written_of_an_empty_is_zero(neighbours, pair, size, dtype, earlier_is_an_empty):
    if dtype == "torch":
        dtype = pytest.importorskip("torch").uint8
    for output_size, written in [(size + KIB, size + KIB), (size, 10), (size + 2 * KIB, 10)]:
        request, job = start_job(neighbours, pair[0])
        output = job.empty(output_size, dtype)
        output[:written] = SECRET
        job.finish({"x": output if written == 10 or earlier_is_an_empty else np.array(output.tolist(), "u1")})
        del output
        job = take_one(pair[1])
        job.finish(job.inputs)
        assert not request.result()["x"][written:].any()
        wait_for_usage(neighbours, "a-0", "used_bytes", lambda used: used == 0)


@pytest.mark.parametrize("given", ["a value", "unread inputs", "an empty"])
def test_a_forked_child_goes_on_reading_its_own_request(neighbours, pair, given):
    request, job = start_job(neighbours, pair[0], {"x": noise(MIB)})
    if given == "an empty":
        held = {"x": job.empty(MIB, "uint8")}
        held["x"][:] = noise(MIB)
    else:
        held = {"x": job.inputs["x"]} if given == "a value" else {}
    child = Child(lambda: bytes((held or job.inputs)["x"]))
    job.finish(held)
    held.clear()
    take_one(pair[1]).finish({})
    request.result()
    wait_for_usage(neighbours, "a-0", "used_bytes", lambda used: used == 0)  # the child holds no slot
    pass_through(neighbours, pair, SECRET)
    is_its_own = child.result() == bytes(noise(MIB))
    assert is_its_own
