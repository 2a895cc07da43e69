"""What a job offers, and the ways in which it ends."""

import time

import numpy as np
import pytest

from disagg_transfer import DisaggError, PayloadError, RequestCancelled, RequestFailed, RequestTimedOut
from tests.runner.helpers import MIB, noise, start_job, take_one
from tests.support.cluster import wait_until


def test_a_job_says_whose_it_is(pipeline, runner):
    params = {"steps": 20, "size": (3, 4), "mask": np.arange(3)}
    request, job = start_job(pipeline, runner, {"a": 1, "b": [None]}, params=params, request_id="mine")
    assert (job.request_id, job.attempt, job.rank, job.ranks) == ("mine", 1, 0, 1)
    assert not (job.cancelled or job.ended)
    np.testing.assert_equal(job.params, params)
    job.finish(job.inputs)
    assert job.ended and request.result() == {"a": 1, "b": [None]}


def test_inputs_are_a_read_only_mapping_that_ends_with_the_job(pipeline, runner):
    request, job = start_job(pipeline, runner, {"x": noise(MIB), "y": 1})
    inputs = job.inputs
    assert list(inputs) == ["x", "y"] and inputs["x"] is inputs["x"] and inputs.get("z") is None
    with pytest.raises(TypeError):
        inputs["z"] = 1
    job.finish({"params": job.params})
    with pytest.raises(DisaggError, match="inputs are gone"):
        inputs["x"]
    assert request.result() == {"params": {}}


@pytest.mark.parametrize("size", [10, MIB])
def test_what_was_emitted_or_returned_may_be_overwritten_at_once(pipeline, runner, size):
    request, job = start_job(pipeline, runner)
    buffer = np.zeros(size, np.uint8)
    for step in range(3):
        job.emit({"preview": buffer})
        buffer[:] = step + 1
    job.finish({"x": buffer})
    buffer[:] = 9
    assert [set(event.value["preview"].tolist()) for event in request.events()] == [{0}, {1}, {2}]
    assert (request.result()["x"] == 3).all()


def test_an_event_reaches_the_client_while_the_job_runs(pipeline, runner):
    request, job = start_job(pipeline, runner)
    job.emit("token")
    event = next(request.events())
    assert (event.role, event.attempt, event.value) == ("model", 1, "token")
    job.finish({})


def test_a_value_that_cannot_be_sent_is_named_and_leaves_the_job_open(pipeline, runner):
    request, job = start_job(pipeline, runner)
    for wrong, message in [
        (lambda: job.finish({"a": [0, {"b": object()}]}), r"\['a'\]\[1\]\['b'\]"),
        (lambda: job.finish(None), "`return` missing"),
        (lambda: job.finish([1]), "dict"),
        (lambda: job.emit({1, 2}), "the emitted value"),
        (lambda: job.emit(bytes(5 * MIB)), "the limit is"),
    ]:
        with pytest.raises(PayloadError, match=message):
            wrong()
    job.finish({"n": 1})
    assert request.result() == {"n": 1}


@pytest.mark.parametrize("first", ["finish", "fail"])
def test_ending_a_job_twice_raises(pipeline, runner, first):
    _, job = start_job(pipeline, runner)
    job.finish({}) if first == "finish" else job.fail("no")
    for again in (
        lambda: job.finish({}),
        lambda: job.fail("no"),
        lambda: job.emit(1),
        lambda: job.empty(1, "u1"),
    ):
        with pytest.raises(DisaggError, match="has ended already"):
            again()


def test_fail_ends_the_request_and_with_retry_runs_it_again(pipeline, runner):
    request, job = start_job(pipeline, runner, {"x": noise(MIB)})
    job.fail("busy", retry=True)
    job = take_one(runner)
    assert job.attempt == 2 and (job.inputs["x"] == noise(MIB)).all()
    job.fail(ValueError("bad prompt"))
    with pytest.raises(RequestFailed) as caught:
        request.result()
    error = caught.value
    assert (error.kind, error.role, error.worker) == ("handler", "model", "model-0")
    assert (error.error_type, error.message) == ("ValueError", "bad prompt")


def test_a_job_that_is_dropped_fails_its_request(pipeline, runner):
    request = start_job(pipeline, runner, {"x": noise(MIB)})[0]
    with pytest.raises(RequestFailed, match="dropped the job"):
        request.result()


@pytest.mark.parametrize("noticed", [True, False])
def test_ending_a_cancelled_job_does_nothing(pipeline, runner, noticed):
    request, job = start_job(pipeline, runner, {"x": noise(MIB)})
    request.cancel()
    if noticed:
        wait_until(lambda: job.cancelled)
        job.emit(1)
        job.fail("ignored")
    job.finish({"x": noise(MIB)})
    with pytest.raises(RequestCancelled):
        request.result()


def test_a_deadline_cancels_the_job(pipeline, runner):
    request, job = start_job(pipeline, runner, timeout=2)
    wait_until(lambda: job.cancelled)
    with pytest.raises(RequestTimedOut):
        request.result()


def test_jobs_that_were_seen_cancelled_give_up_their_places_at_the_next_take(pipeline, runner):
    started = [start_job(pipeline, runner) for _ in range(4)]
    for request, _ in started:
        request.cancel()
    wait_until(lambda: all(job.cancelled for _, job in started))
    request, job = start_job(pipeline, runner)
    job.finish({})
    assert request.result() == {}


def test_the_deadline_is_on_the_runners_clock(pipeline, runner):
    before = time.monotonic()
    _, job = start_job(pipeline, runner, timeout=100)
    assert before + 100 <= job.deadline <= time.monotonic() + 100
    job.finish({})
