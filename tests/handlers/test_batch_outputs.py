"""Which job of a batch gets which output."""

import operator
import random
from contextlib import nullcontext

import pytest

from disagg_transfer import PayloadError, RequestFailed, testing
from disagg_transfer.runner.calls import Calls
from disagg_transfer.runner.handler import Handler
from tests.runner.helpers import attached, start_job
from tests.support.cluster import PATIENCE_S, role

NUMBERS = [2, 0, 1]


def number(job):
    return job.inputs["number"]


def echo(job):
    return {"number": number(job)}


@pytest.fixture(scope="module")
def runner(module_cluster):
    module_cluster.start(role("model", None, concurrency=len(NUMBERS)))
    with attached(module_cluster, "model-0") as (runner,):
        yield runner


@pytest.fixture(params=["plain", "async"])
def answers(request, module_cluster, runner):
    """Calls a function with one batch, and returns each caller's number or error message."""

    def answer(submitted):
        try:
            return submitted.result(PATIENCE_S)["number"]
        except RequestFailed as error:
            return error.message

    def answers(function):
        async def awaited(jobs):
            return function(jobs)

        started = [start_job(module_cluster, runner, {"number": each}) for each in NUMBERS]
        jobs = [job for _, job in started]
        handler = Handler(awaited if request.param == "async" else function, {}, len(jobs))
        calls = Calls(handler, nullcontext(), 1)
        if handler.is_async:
            handler.wait(calls.call_async(jobs))
        else:
            calls.call_each(jobs)
        handler.close()
        return [answer(submitted) for submitted, _ in started]

    return answers


def swap(jobs):
    jobs[0], jobs[1] = jobs[1], jobs[0]


@pytest.mark.parametrize(
    "change",
    [
        pytest.param(lambda jobs: jobs.sort(key=number), id="sort"),
        pytest.param(lambda jobs: jobs.reverse(), id="reverse"),
        pytest.param(lambda jobs: jobs.append(jobs.pop(0)), id="pop"),
        pytest.param(swap, id="swap"),
        pytest.param(random.shuffle, id="shuffle"),
        pytest.param(lambda jobs: list.reverse(jobs), id="past the list's methods"),
        pytest.param(lambda jobs: jobs.clear(), id="clear"),
        pytest.param(lambda jobs: operator.iadd(jobs, jobs[:1]), id="add"),
    ],
)
def test_a_list_is_refused_from_a_handler_that_changed_its_own(answers, change):
    def handler(jobs):
        change(jobs)
        return [echo(job) for job in jobs]

    assert ["changed its list of jobs" in str(each) for each in answers(handler)] == [True] * 3


def test_a_change_counts_though_it_is_undone(answers):
    def handler(jobs):
        jobs.reverse()
        outputs = [echo(job) for job in jobs]
        jobs.reverse()
        return outputs

    assert ["{job: output}" in str(each) for each in answers(handler)] == [True] * 3


def test_a_dict_is_right_in_any_order(answers):
    def handler(jobs):
        jobs.sort(key=number)
        return {job: echo(job) for job in jobs}

    assert answers(handler) == NUMBERS


def test_a_dict_may_hold_an_error_and_leave_out_only_a_job_that_has_ended(answers):
    def handler(jobs):
        jobs[0].finish({"number": 7})
        return {jobs[1]: ValueError("mine alone")}

    ended, failed, missing = answers(handler)
    assert (ended, failed) == (7, "mine alone")
    assert "has no output for this job" in missing


@pytest.mark.parametrize("foreign", [lambda: testing.job({}), lambda: "number"], ids=["job", "text"])
def test_a_dict_with_a_foreign_key_fails_the_batch(answers, foreign):
    found = answers(lambda jobs: {job: echo(job) for job in jobs} | {foreign(): {}})
    assert ["is not a job of this batch" in each for each in found] == [True] * 3


def sort_in_place(jobs):
    jobs.sort(key=number)
    return [echo(job) for job in jobs]


def test_testing_shows_the_mistake_with_a_batch_of_one(tmp_path):
    file = tmp_path / "pipeline.toml"
    file.write_text(f'[[roles]]\nname = "model"\nhandler = "{__name__}:sort_in_place"\nbatch = 4')
    with pytest.raises(PayloadError, match="changed its list of jobs"):
        testing.run(file, {"number": 1})
