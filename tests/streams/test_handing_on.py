"""What an async handler hands on is fixed before its loop runs anything else, and an answer is not lost.

The test's own process calls the handlers, on a thread for each rank.
"""

import asyncio
import contextlib
import threading

import numpy as np
import pytest
import torch

from disagg_transfer import Pages, RequestFailed, Route, Shard
from disagg_transfer.runner.calls import Calls
from disagg_transfer.runner.handler import Handler
from tests.graphs.conftest import Attached
from tests.runner.helpers import MIB, in_background, on_each, take_one
from tests.streams.conftest import PAIR
from tests.support.cluster import PATIENCE_S, Cluster

LARGE = 256 * 1024
SPOILED = 99

# Each wraps the same memory, which has 64 rows.
FORMS = {
    "array": lambda rows: rows,
    "strided": lambda rows: torch.from_numpy(rows).T,
    "negated, as only torch can read": lambda rows: torch.from_numpy(rows).view(torch.int8)._neg_view(),
    "list": lambda rows: list(torch.from_numpy(rows)),
    "pages": lambda rows: Pages(torch.from_numpy(rows), [5, 3, *range(8, 64)]),
    "shard": lambda rows: Shard(rows, 0),
    "shard of pages": lambda rows: Shard(Pages(rows, [5, 3, *range(8, 64)]), 1),
    "beside a shard": lambda rows: [rows, Shard(rows[:1], 0)],
}


@pytest.fixture(scope="module", params=[1, 2], ids=["one rank", "two ranks"])
def graph(request, tmp_path_factory):
    cluster = Cluster(tmp_path_factory.mktemp("pair"))
    reader = {"stream_from": "a", "stream_window": 1, "ranks": request.param}
    try:
        with contextlib.ExitStack() as stack:
            yield Attached(cluster, stack).start(PAIR, same_host=True, a={"ranks": request.param}, b=reader)
    finally:
        cluster.stop()


def serve(graph, name, function, batch=None):
    """Each rank calls the function once."""

    def call(runner):
        handler = Handler(function, {}, batch)
        calls = Calls(handler, contextlib.nullcontext(), 1)
        jobs = [take_one(runner) for _ in range(batch or 1)]
        if handler.is_async:
            handler.wait(calls.call_async(jobs))
        else:
            calls.call_each(jobs)
        handler.close()

    on_each(graph.runners[name], call)


def filled(number, size=LARGE):
    """Rows that the loop overwrites at its first chance."""
    rows = np.full((64, size // 64), number, np.uint8)
    asyncio.get_running_loop().call_soon(rows.fill, SPOILED)
    return rows


def numbers_in(value):
    if isinstance(value, list):
        return set().union(*map(numbers_in, value))
    return set(np.unique(abs(np.asarray(value))).tolist())


def start(graph, count=1):
    """Requests that have reached role b."""
    requests = [graph.client.submit({}, params={"number": number}) for number in range(count)]
    for _ in requests:
        serve(graph, "a", lambda job: {})
    return requests


@pytest.mark.parametrize("form", FORMS)
def test_a_returned_output_is_fixed(graph, form):
    async def handler(job):
        return {"value": FORMS[form](filled(7))}

    (request,) = start(graph)
    serve(graph, "b", handler)
    assert numbers_in(request.result(PATIENCE_S)["value"]) == {7}


def test_an_output_is_fixed_though_a_decorator_hides_that_its_handler_is_async(graph):
    async def handler(job):
        return {"value": filled(7)}

    (request,) = start(graph)
    serve(graph, "b", lambda job: handler(job))
    assert numbers_in(request.result(PATIENCE_S)["value"]) == {7}


@pytest.mark.parametrize("form", ["array", "shard"])
def test_every_output_of_a_batch_is_fixed(graph, form):
    async def handler(jobs):
        return [{"value": FORMS[form](filled(job.params["number"]))} for job in jobs]

    requests = start(graph, 3)
    serve(graph, "b", handler, batch=3)
    assert [numbers_in(each.result(PATIENCE_S)["value"]) for each in requests] == [{0}, {1}, {2}]


@pytest.mark.parametrize("form", FORMS)
def test_a_chunk_that_waits_for_its_reader_is_fixed_and_the_loop_goes_on(graph, form):
    has_started = threading.Event()
    is_held_up = threading.Event()

    async def write(job):
        for number in range(4):
            if number == 1:
                await asyncio.to_thread(has_started.wait, PATIENCE_S)
            chunk = {"value": FORMS[form](filled(number))}
            if number == 2 and job.rank == 0:
                asyncio.get_running_loop().call_soon(is_held_up.set)
            yield chunk

    def read(job):
        found = []
        for chunk in job.chunks():
            found += numbers_in(chunk["value"])
            del chunk
            has_started.set()
            assert is_held_up.wait(PATIENCE_S)
        return {"found": found}

    request = graph.client.submit({})
    writing = in_background(serve, graph, "a", write)
    serve(graph, "b", read)
    writing.result(PATIENCE_S)
    assert request.result(PATIENCE_S) == {"found": [0, 1, 2, 3]}


def test_the_last_role_s_chunks_and_events_are_fixed(graph):
    async def handler(job):
        job.emit(filled(0))
        job.stream(filled(1))
        for number in range(2, 12):
            yield filled(number, MIB)

    (request,) = start(graph)
    serve(graph, "b", handler)
    assert [numbers_in(event.value) for event in request.events()] == [{number} for number in range(12)]


def stream_and_return(job):
    job.stream("token")
    return {}


def stream_and_route(job):
    job.stream("token")
    return Route({"@client": {}})


def stream_and_finish(job):
    job.stream("token")
    job.finish({} if job.rank == 0 else None)


def yield_and_return(job):
    yield "token"
    return {}


async def stream_and_return_async(job):
    return stream_and_return(job)


async def yield_async(job):
    yield "token"


def run_through(graph, function, batch=None):
    running = in_background(graph.client.run, {})
    serve(graph, "a", lambda job: {})
    serve(graph, "b", function, batch)
    return running.result(PATIENCE_S)


@pytest.mark.parametrize(
    ("function", "batch"),
    [
        (stream_and_return, None),
        (stream_and_route, None),
        (stream_and_finish, None),
        (yield_and_return, None),
        (stream_and_return_async, None),
        (yield_async, None),
        (lambda jobs: [stream_and_return(job) for job in jobs], 1),
    ],
)
def test_run_is_refused_an_empty_result_whose_answer_was_streamed(graph, function, batch):
    with pytest.raises(RequestFailed, match="use `submit`") as failure:
        run_through(graph, function, batch)
    assert failure.value.kind == "invalid"


def test_run_gets_a_result_beside_a_stream_and_an_empty_one_beside_mere_events(graph):
    assert run_through(graph, lambda job: stream_and_return(job) | {"count": 1}) == {"count": 1}
    assert run_through(graph, lambda job: job.emit("progress") or {}) == {}
