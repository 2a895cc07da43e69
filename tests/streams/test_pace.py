"""Windows, full memory, and the client as a reader."""

import itertools

import pytest

from disagg_transfer import Overloaded, RequestCancelled, RequestFailed
from tests.cli.commands import run
from tests.runner.helpers import KIB, MIB, in_background, noise
from tests.streams.conftest import PAIR
from tests.support.cluster import PATIENCE_S, wait_until

SMALL_POOLS = {"send_pool": "1MiB", "overflow": "2MiB"}


def fill(job, chunk, limit=10_000):
    """How many chunks it takes before the writer has to wait a while."""
    for count in range(limit):
        try:
            job.stream(chunk, timeout=0.3)
        except Overloaded as refusal:
            return count, str(refusal)
    return limit, ""


@pytest.mark.parametrize("size", [10 * KIB, 200 * KIB], ids=["inline", "staged"])
def test_the_window_binds_only_once_the_reader_has_started(pair, size):
    request, chunk = pair.client.submit({}), {"data": noise(size)}
    writer, early = pair.take("a"), 20 * MIB // size
    assert fill(writer, chunk, early) == (early, "")
    wait_until(lambda: pair.cluster.worker("a-0")["used_bytes"] >= early * size)
    reader = pair.take("b")
    assert len(list(itertools.islice(reader.chunks(), early))) == early
    assert reader.take_chunks(0.05) == []
    count, reason = fill(writer, chunk)
    assert 0.75 * MIB < count * size <= MIB and "b is a whole window (1 MiB) behind" in reason
    waiting = in_background(writer.stream, chunk)
    assert len(list(itertools.islice(reader.chunks(), count + 1))) == count + 1
    waiting.result(PATIENCE_S)
    writer.finish({})
    assert list(reader.chunks()) == []  # so the refused one was not sent
    reader.finish({})
    request.result()
    stream = pair.client.trace(request.request_id)["jobs"][0]["stream"]
    assert (stream["chunks"], stream["slow_reader"]) == (early + count + 1, "b") and stream["waited_s"] >= 0.3
    assert stream["began_s"] <= stream["first_chunk_s"] < stream["last_chunk_s"]


def test_top_names_a_slow_reader(pair):
    request = pair.client.submit({})
    (writer := pair.take("a")).stream({"data": bytes(700 * KIB)})
    reader = pair.take("b")
    wait_until(lambda: pair.cluster.worker("b-0")["receive_used_bytes"])
    waiting = in_background(writer.stream, {"data": bytes(700 * KIB)})
    shown = run("top", "-c", pair.cluster.config_file, "-n1", "--interval=1").out
    assert "bottleneck: b; it reads more slowly than a streams" in shown and "a second for b" in shown
    reader.finish({})
    request.result(), waiting.result(PATIENCE_S)


def last_role(pair):
    request = pair.submit({})
    return request, pair.take("b")


def test_the_last_role_waits_for_a_client_that_is_reading_and_emit_does_not(pair, monkeypatch):
    monkeypatch.setattr("disagg_transfer.client.submission._READER_PATIENCE_S", PATIENCE_S)
    request, job = last_role(pair)
    job.stream("first")
    events = request.events()
    assert next(events).value == "first"
    count, reason = fill(job, bytes(100 * KIB))
    assert 4 * MIB <= count * 100 * KIB <= 12 * MIB and "@client" in reason
    job.emit("emitted")
    writing = in_background(lambda: ([job.stream(bytes(MIB)) for _ in range(80)], job.finish({})))
    sizes = [len(event.value) for event in events]
    assert sizes == [100 * KIB] * count + [len("emitted")] + [MIB] * 80
    writing.result(PATIENCE_S)


@pytest.mark.parametrize("has_begun_to_read", [False, True])
def test_a_client_that_waits_for_the_result_holds_nobody_up(pair, has_begun_to_read):
    request, job = last_role(pair)
    job.stream("first")
    events = request.events()
    if has_begun_to_read:
        next(events)
    in_background(lambda: ([job.stream(bytes(MIB)) for _ in range(20)], job.finish({"done": True})))
    assert request.result(PATIENCE_S) == {"done": True}
    assert len(list(events)) == 21 - has_begun_to_read


def test_a_caller_that_leaves_one_stream_to_wait_for_another_request_gets_both(pair):
    (first, job), (second, next_job) = last_role(pair), last_role(pair)
    job.stream(bytes(MIB))

    def work():
        for each, count in ((job, 19), (next_job, 20)):
            for _ in range(count):
                each.stream(bytes(MIB))
            each.finish({})

    next(events := first.events())
    in_background(work)
    assert (second.result(PATIENCE_S), len(list(events))) == ({}, 19)


@pytest.fixture
def cramped(graph):
    return graph.start(PAIR, a=SMALL_POOLS, b={"stream_from": "a", "concurrency": 1})


@pytest.mark.parametrize("size", [10 * KIB, 100 * KIB], ids=["inline", "staged"])
def test_a_stream_without_a_reader_never_starves_one_that_has_one(cramped, size):
    requests, chunk = [cramped.client.submit({}) for _ in range(2)], {"data": noise(size)}
    read, unread = cramped.take("a"), cramped.take("a")
    read.stream(chunk)
    chunks = (reader := cramped.take("b")).chunks()
    count, reason = fill(unread, chunk)
    assert 1.5 * MIB < count * size < 3 * MIB and "fill send_pool and overflow of a-0" in reason
    for _ in range(50):
        next(chunks)
        read.stream(chunk, timeout=PATIENCE_S)
    read.finish({})
    reader.finish({})
    unread.finish({})
    reader = cramped.take("b")
    assert len(list(reader.chunks())) == count
    reader.finish({})
    for request in requests:
        request.result()
        assert cramped.client.status(request.request_id)["attempts"]["a"] == 1
    cramped.ends_clean()


def test_when_memory_is_full_the_youngest_starts_over_and_one_that_is_alone_is_overloaded(graph):
    """Role c reads a's stream, but also comes after b, which waits for a's end."""
    graph.start({"a": "@client", "b": "a", "c": "b"}, a=SMALL_POOLS, c={"stream_from": "a"})
    older, younger = graph.client.submit({}), graph.client.submit({})
    first, second, chunk = graph.take("a"), graph.take("a"), {"data": noise(200 * KIB)}

    def stream(job, count):
        for _ in range(count):
            job.stream(chunk)
        job.finish({})

    for _ in range(7):
        second.stream(chunk)
    first.stream(chunk)
    waiting = [in_background(stream, first, 7), in_background(stream, second, 100)]
    graph.take("b").finish({})
    reader = graph.take("c")
    assert len(list(reader.chunks())) == 8
    assert graph.roles(younger)["a"] == "pending"
    reader.finish({})
    older.result()
    waiting.append(in_background(stream, graph.take("a"), 100))
    with pytest.raises(Overloaded, match="memory is full on a-0, and no reader of this request can move"):
        younger.result(PATIENCE_S)
    for each in waiting:
        each.result(PATIENCE_S)
    graph.ends_clean()


def test_a_chunk_that_no_reader_could_hold_fails_its_request_in_words(graph):
    graph.start(PAIR, b={"stream_from": "a", "receive_pool": "1MiB", "overflow": 0})
    request = graph.client.submit({})
    (writer := graph.take("a")).stream({"data": noise(2 * MIB)})
    reader = graph.take("b")
    with pytest.raises(RequestCancelled):
        next(reader.chunks())
    with pytest.raises(RequestFailed, match="does not fit worker b-0, whose receive_pool is 1 MiB"):
        request.result(PATIENCE_S)
    wait_until(lambda: writer.cancelled and reader.cancelled)
