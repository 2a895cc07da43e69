import pytest

from disagg_transfer.config import parse_config
from disagg_transfer.daemon.memory.slots import Slot, Waiter, drop
from tests.simulator.controller import Controller
from tests.simulator.daemon import Daemon
from tests.simulator.world import World


@pytest.fixture
def pool():
    world, config = (
        World(0),
        parse_config({"roles": [{"name": "a", "send_pool": "100KiB", "receive_pool": 0, "overflow": 0}]}),
    )
    Controller(world, config)
    daemon = Daemon(world, config, config.roles[0], "a-0", "here")
    pool = daemon.core.send_pool
    pool.committed_bytes = daemon.memory.segments[pool.segment].committed_bytes = pool.size
    return pool


def reserve(pool, *sizes):
    waiters = [Waiter(size, "test") for size in sizes]
    for waiter in waiters:
        pool.reserve(waiter)
    return waiters


def test_a_small_caller_does_not_overtake_a_large_one(pool):
    first, waiters = pool.reserve_now(60_000), reserve(pool, 70_000, 10)
    assert [waiter.result for waiter in waiters] == [None, None] and pool.reserve_now(10) is None
    drop([first])
    assert [waiter.result.size for waiter in waiters] == [70_000, 10]


def test_a_caller_that_gives_up_lets_the_next_one_through(pool):
    pool.reserve_now(60_000)
    large, small = reserve(pool, 70_000, 10)
    pool.cancel(large)
    assert large.result is None and small.result.size == 10


def test_a_payload_that_can_never_fit_is_refused_at_once_with_both_sizes(pool):
    (waiter,) = reserve(pool, 200 << 10)
    assert not isinstance(waiter.result, Slot)
    assert all(words in waiter.result.message for words in ("200 KiB", "100 KiB", "raise send_pool"))
