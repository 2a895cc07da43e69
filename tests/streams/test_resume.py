"""When a job may go on from an earlier attempt's events, and how events of roles that overlap are read."""

import pytest

from disagg_transfer import DisaggError, RequestCancelled, Restarted
from tests.runner.helpers import MIB
from tests.support.cluster import wait_until


def take_reader(pair):
    """It has read its whole stream."""
    job = pair.take("b")
    assert list(job.chunks()) == []
    return job


def test_attempts_join_only_by_resume_which_must_come_first(pair):
    request = pair.submit({})
    (job := take_reader(pair)).stream("one")
    job.emit("two")
    job.fail("again", retry=True)
    job = take_reader(pair)
    assert job.resume() == job.resume() == ["one", "two"]
    job.stream("three")
    job.fail("again", retry=True)
    job, events = pair.take("b"), request.events()
    assert [(each.attempt, each.value) for each in map(next, [events] * 3)] == [
        (1, "one"),
        (1, "two"),
        (1, "three"),
    ]
    job.stream("anew")
    with pytest.raises(DisaggError, match="before the job's first event"):
        job.resume()
    job.finish({})
    with pytest.raises(Restarted):
        next(events)


@pytest.mark.parametrize("streamed", [0, 1], ids=["just before its first chunk", "after it"])
def test_a_writer_resumes_nothing_since_its_stream_starts_over(pair, streamed):
    request = pair.client.submit({})
    (writer := pair.take("a")).emit("word")
    for _ in range(streamed):
        writer.stream({"word": "word"})
        reader = pair.take("b")
    writer.fail("again", retry=True)
    writer = pair.take("a")
    assert writer.resume() == []
    request.cancel()
    for job in [writer, reader] if streamed else [writer]:
        job.fail("it is over")


def test_a_reader_that_spoke_before_its_stream_ended_resumes_nothing(pair):
    request = pair.client.submit({})
    (writer := pair.take("a")).stream({"word": "one"})
    reader = pair.take("b")
    reader.stream(next(reader.chunks())["word"])
    writer.finish({})
    assert list(reader.chunks()) == []
    reader.stream("the end")
    reader.fail("again", retry=True)
    reader = pair.take("b")
    assert reader.resume() == []
    request.cancel()
    reader.fail("it is over")


def test_nothing_is_resumed_once_a_source_has_run_again(pair):
    request = pair.client.submit({})
    (writer := pair.take("a")).stream({})
    (reader := pair.take("b")).stream("from the first run")
    next(request.events())
    writer.fail("again", retry=True)
    with pytest.raises(RequestCancelled):
        list(reader.chunks())
    pair.take("a").finish({})
    reader = pair.take("b")
    assert reader.resume() == []
    reader.finish({})
    request.result()


def test_nothing_is_resumed_past_the_limit_and_its_room_is_given_back(pair):
    request = pair.submit({})
    job = take_reader(pair)
    for _ in range(7):
        job.emit(bytes(MIB))
    wait_until(lambda: pair.client.status()["buffered_bytes"] > 7 * MIB)
    job.emit(bytes(2 * MIB))
    job.fail("again", retry=True)
    job = pair.take("b")
    assert job.resume() == [] and pair.client.status()["buffered_bytes"] < MIB
    job.finish({})
    request.result()


def test_a_writer_s_events_may_come_between_its_reader_s(pair):
    request = pair.client.submit({})
    (writer := pair.take("a")).stream({})
    reader = pair.take("b")
    reader.stream("b1")
    wait_until(lambda: pair.client.trace(request.request_id)["jobs"][1]["stream"])
    writer.emit("a1")
    writer.finish({})
    list(reader.chunks())
    reader.stream("b2")
    reader.finish({})
    request.result()
    assert [event.value for event in request.events()] == ["b1", "a1", "b2"]
