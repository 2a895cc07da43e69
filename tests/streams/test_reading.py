"""What a reader gets, and when."""

import asyncio

import numpy as np
import pytest

from disagg_transfer import ConfigError, DisaggError, PayloadError, RequestCancelled, RequestFailed, Route
from tests.runner.helpers import MIB, in_background, noise
from tests.support.cluster import PATIENCE_S, wait_until


def begin(pair, chunk=None):
    request = pair.client.submit({"prompt": "hello"})
    writer = pair.take("a")
    writer.stream(chunk or {"number": 0})
    return request, writer, pair.take("b")


@pytest.mark.parametrize("size", [10, MIB // 4, 20 * MIB], ids=["inline", "tcp", "overflow"])
def test_a_reader_gets_each_chunk_while_its_writer_runs_and_then_the_output(pair, size):
    buffer = noise(size)
    request, writer, reader = begin(pair, {"data": buffer})
    chunks = reader.chunks()
    for number in range(1, 4):
        assert np.array_equal(next(chunks)["data"], noise(size, number - 1))
        buffer[:] = noise(size, number)
        writer.stream({"data": buffer})
        buffer[:] = 0
    assert pair.roles(request) == {"a": "running", "b": "running"}
    with pytest.raises(KeyError, match="has not been read to its end"):
        reader.sources["a"]
    next(chunks)
    writer.finish({"data": noise(size, 9)})
    assert (reader.stream_ended, list(chunks), reader.stream_ended) == (False, [], True)
    assert np.array_equal(reader.sources["a"]["data"], noise(size, 9))
    assert np.array_equal(reader.shard("data", 0, source="a"), noise(size, 9))
    assert dict(reader.inputs) == {}
    reader.finish({"ok": True})
    assert request.result() == {"ok": True}


def test_a_reader_starts_at_the_end_of_a_writer_that_streams_nothing(pair):
    request = pair.submit({"tokens": 0})
    reader = pair.take("b")
    assert (list(reader.chunks()), dict(reader.inputs), dict(reader.sources["a"])) == ([], {}, {"tokens": 0})
    with pytest.raises(PayloadError, match="comes from role a, which writes this job's stream"):
        reader.inputs["tokens"]
    reader.finish({})
    request.result()


def test_a_writer_that_gives_its_reader_no_output_still_ends_the_stream(pair):
    request, writer, reader = begin(pair)
    writer.finish(Route({}))
    assert ([dict(chunk) for chunk in reader.chunks()], dict(reader.sources)) == ([{"number": 0}], {})
    reader.finish({})
    request.result()


@pytest.mark.parametrize("how", ["fails", "is dropped", "is cancelled"])
def test_a_cut_stream_never_looks_whole(pair, how):
    request, writer, reader = begin(pair, {"data": noise(MIB // 4)})
    next(chunks := reader.chunks())
    waiting = in_background(next, chunks)
    if how == "fails":
        writer.fail(ValueError("no more"))
    elif how == "is cancelled":
        request.cancel()
    del writer
    with pytest.raises(RequestCancelled, match="stream from a was cut"):
        waiting.result(PATIENCE_S)
    with pytest.raises(RequestCancelled):
        reader.take_chunks()
    assert reader.cancelled and not reader.stream_ended
    reader.finish({"from": "half a stream"})
    with pytest.raises(RequestCancelled if how == "is cancelled" else RequestFailed):
        request.result()


def test_a_loop_takes_what_has_come_and_one_runner_streams_for_256_jobs_in_each_step(pair):
    requests = [pair.client.submit({"number": number}) for number in range(256)]
    writers = [pair.take("a") for _ in requests]
    with pair.cluster.frozen("a-0"):  # so it cannot have asked its daemon
        for writer in writers[:50]:
            writer.stream({"token": 0}, timeout=0)
    for step in range(3):
        for writer in writers[50 * (step == 0) :]:
            writer.stream({"token": step}, timeout=0)
    tokens = {pair.take("b"): [] for _ in requests}

    def take_all():
        for reader, taken in tokens.items():
            taken += [chunk["token"] for chunk in reader.take_chunks()]
        return tokens

    wait_until(lambda: all(taken == [0, 1, 2] for taken in take_all().values()))
    assert not any(reader.stream_ended for reader in tokens)
    for writer in writers:
        writer.finish({"number": writer.inputs["number"]})
    wait_until(lambda: all(reader.stream_ended for reader in take_all()))
    for reader, taken in tokens.items():
        reader.finish({"number": reader.sources["a"]["number"], "tokens": taken})
    assert [each.result() for each in requests] == [{"number": n, "tokens": [0, 1, 2]} for n in range(256)]


def test_async_readers_share_one_loop_and_a_cancelled_wait_loses_nothing(pair):
    jobs = [begin(pair) for _ in range(20)]

    async def read(reader):
        chunks = reader.chunks()
        numbers = [(await anext(chunks))["number"]]
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(chunks), 0.05)
        await all_wait.wait()
        reader.finish({"numbers": numbers + [chunk["number"] async for chunk in chunks]})

    async def write():
        await all_wait.wait()
        for _, writer, _ in reversed(jobs):
            await asyncio.sleep(0.002)
            writer.stream({"number": 1, "data": noise(100_000)})
            writer.finish({})

    async def main():
        await asyncio.gather(write(), *(read(reader) for _, _, reader in jobs))

    all_wait = asyncio.Barrier(len(jobs) + 1)
    asyncio.run(asyncio.wait_for(main(), PATIENCE_S))
    assert [request.result() for request, _, _ in jobs] == [{"numbers": [0, 1]}] * len(jobs)


def test_a_reader_may_keep_more_chunks_than_its_pool_holds(pair):
    request, writer, reader = begin(pair, {"data": noise(MIB)})
    reading = in_background(list, reader.chunks())
    for number in range(1, 40):
        writer.stream({"data": noise(MIB, number)})
    writer.finish({})
    chunks = reading.result(PATIENCE_S)
    reader.finish({})
    request.result()
    assert [np.array_equal(chunk["data"], noise(MIB, n)) for n, chunk in enumerate(chunks)] == [True] * 40


def test_mistakes_name_their_cause_and_leave_the_stream_as_it_was(pair):
    request, writer, reader = begin(pair)
    with pytest.raises(PayloadError, match=r"chunk\['text'\]: a value of type object"):
        writer.stream({"text": object()})
    with pytest.raises(PayloadError, match="chunk: must be a dict"):
        writer.stream("text")
    with pytest.raises(ValueError, match="timeout must be"):
        writer.stream({}, timeout=-1)
    with pytest.raises(ConfigError, match="role a reads no stream; set its `stream_from`"):
        writer.chunks()
    writer.finish({})
    with pytest.raises(DisaggError, match="has ended already"):
        writer.stream({})
    assert len(list(reader.chunks())) == 1
    reader.finish({})
    request.result()


def test_a_lost_reader_s_successor_gets_the_kept_chunks_from_the_start(pair):
    request, writer, reader = begin(pair, {"data": noise(MIB // 4)})
    writer.stream({"data": noise(10)})
    next(chunks := reader.chunks()), next(chunks)
    reader.fail("again", retry=True)
    writer.finish({})
    successor = pair.take("b")
    assert [len(chunk["data"]) for chunk in successor.chunks()] == [MIB // 4, 10]
    successor.finish({})
    request.result()
    assert pair.client.status(request.request_id)["attempts"] == {"a": 1, "b": 2}


def test_the_writer_runs_again_for_a_successor_if_its_chunks_are_gone(pair):
    request, writer, reader = begin(pair, {"data": noise(20 * MIB)})
    next(reader.chunks())
    writer.stream({"data": noise(MIB)})  # which waits until the first has been let go
    reader.fail("again", retry=True)
    wait_until(lambda: writer.cancelled)
    writer.finish({})
    (writer := pair.take("a")).stream({"run": 2})
    writer.finish({})
    while True:
        reader = pair.take("b")
        try:
            assert [dict(chunk) for chunk in reader.chunks()] == [{"run": 2}]
            break
        except RequestCancelled:  # it had started on the first run's stream
            reader.finish({})
    reader.finish({})
    request.result()


def test_a_writer_s_retry_cancels_its_reader_free_of_charge(pair):
    request = pair.client.submit({}, max_attempts=3)
    for attempt in (1, 2, 3):
        writer = pair.take("a")
        writer.stream({"attempt": attempt})
        reader = pair.take("b")
        assert next(reader.chunks())["attempt"] == attempt
        if attempt < 3:
            writer.fail("again", retry=True)
            with pytest.raises(RequestCancelled):
                next(reader.chunks())
    reader.fail("its own first failure", retry=True)
    pair.take("b").finish({})
    request.result()
    wait_until(lambda: writer.cancelled)
