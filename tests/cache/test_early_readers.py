"""A reader that finishes before its writer, whose chunks came from a watched cache."""

import contextlib

import pytest
import torch

from disagg_transfer import RequestFailed
from tests.graphs.conftest import Attached
from tests.support.cluster import PATIENCE_S, wait_until

TOKENS = [1, 2, 3, 4, 5, 6]


@pytest.fixture(scope="module")
def chain(module_cluster):
    with contextlib.ExitStack() as stack:
        after = {"a": "@client", "b": None, "c": None}
        yield Attached(module_cluster, stack).start(after, b={"stream_from": "a"}, c={"stream_from": "b"})


@pytest.mark.parametrize("first_to_finish", ["b", "c"])
@pytest.mark.parametrize("damaged", [False, True], ids=["sound", "damaged"])
def test_its_result_waits_until_the_writers_pages_have_been_read(chain, first_to_finish, damaged):
    cache = torch.randn(8, 4, 64)
    canary = chain.runners["a"][0].watch_cache(cache, page_tokens=4, budget=0)
    request = chain.client.submit({}, max_attempts=1)
    writer = chain.take("a")
    canary.seal([1, 0], TOKENS)
    canary.check([1, 0], TOKENS, writer)
    canary.step()
    if damaged:
        cache[1, 0, 0] += 1
    writer.stream({"token": 7})
    middle = chain.take("b")
    middle.stream(dict(next(middle.chunks())))
    last = chain.take("c")
    if first_to_finish == "b":
        middle.finish({})
    last.finish(dict(next(last.chunks())))

    wait_until(lambda: writer.cancelled, "the writer to be asked, and then to be unneeded or damaged")
    if damaged:
        with pytest.raises(RequestFailed, match="page_bytes violation"):
            request.result(PATIENCE_S)
    else:
        assert request.result(PATIENCE_S) == {"token": 7}
    for job in (writer, middle):
        if not job.ended:
            job.fail("it is over")
    chain.cluster.wait_until_empty()
