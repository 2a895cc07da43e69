import contextlib

import pytest

from tests.graphs.conftest import Attached, graph  # noqa: F401

PAIR = {"a": "@client", "b": None}


@pytest.fixture(scope="module")
def _pair(module_cluster):
    with contextlib.ExitStack() as stack:
        reader = {"stream_from": "a", "stream_window": "1MiB", "concurrency": 256}
        yield Attached(module_cluster, stack).start(PAIR, a={"concurrency": 256}, b=reader)


@pytest.fixture
def pair(_pair):
    """Role b streams from a, and the test is both runners."""
    yield _pair
    _pair.ends_clean()
