"""Runners send to one another by worker name and key, with no request."""

import contextlib

import numpy as np
import pytest

from disagg_transfer import (
    ConfigError,
    DuplicateRequest,
    Lost,
    Pages,
    PayloadError,
    RequestTimedOut,
    Unreachable,
)
from tests.runner.helpers import (
    MIB,
    attach,
    attached,
    books_are_clear,
    in_background,
    interrupted,
    noise,
    on_each,
    wait_for_usage,
)
from tests.support.cluster import PATIENCE_S, role, wait_until


@contextlib.contextmanager
def pair_in(cluster, **transfer):
    roles = (role(name, None, overflow="48MiB") for name in "ab")
    cluster.start(*roles, transfer=transfer, controller={"worker_timeout": "60s"})
    with attached(cluster, "a-0") as (a,), attached(cluster, "b-0") as (b,):
        yield a, b


@pytest.fixture(scope="module")
def shared_pair(module_cluster):
    with pair_in(module_cluster) as runners:
        yield runners


@pytest.fixture
def pair(module_cluster, shared_pair):
    yield shared_pair
    wait_until(lambda: books_are_clear(module_cluster), "empty pools")


@pytest.mark.parametrize("size", [10, MIB, 20 * MIB])
@pytest.mark.parametrize("target", ["b-0", "a-0"], ids=["another", "itself"])
def test_a_payload_waits_until_it_is_claimed_once(pair, size, target):
    sender, receiver = pair[0], pair[target == "b-0"]
    sent = noise(size)
    sender.send(target, "key", {"x": sent, "n": (1, None)})
    sent[:] = 0
    np.testing.assert_equal(receiver.receive("key", 0), {"x": noise(size), "n": (1, None)})
    with pytest.raises(TimeoutError, match="'key'"):
        receiver.receive("key", 0.05)


def test_receivers_that_wait_each_get_their_own_key(pair):
    a, b = pair
    receiving = [in_background(b.receive, f"key{seed}") for seed in range(6)]
    on_each(reversed(range(6)), lambda seed: a.send("b-0", f"key{seed}", {"x": noise(MIB, seed)}))
    for seed, future in enumerate(receiving):
        assert (future.result(PATIENCE_S)["x"] == noise(MIB, seed)).all()


def test_an_unclaimed_payload_does_not_keep_a_later_one_out_of_a_full_pool(pair):
    for seed in (1, 2):
        pair[0].send("b-0", f"large{seed}", {"x": noise(12 * MIB, seed)}, timeout=30)
    for seed in (2, 1):
        assert (pair[1].receive(f"large{seed}", 0)["x"] == noise(12 * MIB, seed)).all()


def test_a_receive_that_was_interrupted_claims_nothing(pair):
    with interrupted():
        pair[1].receive("again")
    pair[1].take(1, 0)  # the daemon has read all that came before
    pair[0].send("b-0", "again", {"n": 1})
    assert pair[1].receive("again", 0) == {"n": 1}


def test_pages_can_be_sent_and_what_is_received_counts_as_kept(module_cluster, pair):
    cache = noise(4 * MIB).reshape(64, -1)
    pair[0].send("b-0", "pages", {"kv": Pages(cache, [9, 2, 40])})
    received = pair[1].receive("pages")
    wait_for_usage(module_cluster, "b-0", "kept_bytes", lambda size: size > received["kv"].nbytes)
    assert (received["kv"] == cache[[9, 2, 40]]).all()


def test_a_key_that_is_unclaimed_cannot_be_used_again(pair):
    a, b = pair
    a.send("b-0", "twice", {"x": noise(MIB, 1)})
    with pytest.raises(DuplicateRequest, match="unclaimed payload with the key 'twice'"):
        a.send("b-0", "twice", {"x": noise(MIB, 2)})
    assert (b.receive("twice")["x"] == noise(MIB, 1)).all()


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (("c-0", "key", {"x": noise(MIB)}), Unreachable, "no worker named 'c-0'"),
        (("a-0", "key", {"x": np.zeros(25 * MIB, "u1")}), PayloadError, "must fit overflow .* twice"),
        (("b-0", "", {}), ValueError, "key must have"),
        (("b-0", 7, {}), TypeError, "key must be a str"),
        (("b-0", "key", {"x": object()}), PayloadError, r"\['x'\]"),
        (("b-0", "key", None), PayloadError, "dict"),
        (("b-0", "key", {"x": np.zeros(49 * MIB, "u1")}), PayloadError, r"payload of 49.*overflow 48"),
    ],
)
def test_a_send_that_cannot_work_says_why(pair, arguments, error, message):
    with pytest.raises(error, match=message):
        pair[0].send(*arguments)


@pytest.mark.parametrize("size", [10, MIB])
def test_a_send_that_timed_out_never_arrives_and_a_retry_replaces_it(module_cluster, pair, size):
    a, b = pair
    receiving = in_background(b.receive, "late")
    with module_cluster.frozen("b-0"), pytest.raises(RequestTimedOut):
        a.send("b-0", "late", {"x": noise(size, 1)}, timeout=0.3)
    a.send("b-0", "late", {"x": noise(size, 2)})
    assert (receiving.result(PATIENCE_S)["x"] == noise(size, 2)).all()
    del receiving
    assert not b.discard("late")


def test_nor_does_one_that_was_interrupted(module_cluster, pair):
    a, b = pair
    with module_cluster.frozen("b-0"), interrupted():
        a.send("b-0", "interrupted", {"n": 1})
    a.send("b-0", "interrupted", {"n": 2})
    assert b.receive("interrupted", 0) == {"n": 2}


def test_a_discarded_payload_frees_its_slot_and_its_key(pair):
    a, b = pair
    a.send("b-0", "unwanted", {"x": noise(MIB)})
    assert (a.discard("unwanted"), b.discard("unwanted"), b.discard("unwanted")) == (False, True, False)
    a.send("b-0", "unwanted", {"n": 2})
    assert b.receive("unwanted", 0) == {"n": 2}


@pytest.mark.parametrize("end", ["interrupt", "timeout"])
def test_a_receive_that_ends_before_its_answer_comes_loses_nothing(module_cluster, pair, end):
    a, b = pair
    a.send("b-0", "waiting", {"x": noise(MIB)})
    with module_cluster.frozen("b-0"), interrupted() if end == "interrupt" else pytest.raises(TimeoutError):
        b.receive("waiting", None if end == "interrupt" else 0.1)
    assert (b.receive("waiting", PATIENCE_S)["x"] == noise(MIB)).all()


def test_a_receive_times_out_behind_a_thread_that_a_frozen_daemon_blocks(module_cluster, pair):
    a, b = pair
    with module_cluster.frozen("a-0"):
        sends = [
            in_background(a.send, "b-0", f"k{n}", {"x": bytes(60_000)}) for n in range(16)
        ]  # a full socket
        for _ in range(2):
            with pytest.raises(TimeoutError):
                a.receive("none", 0.1)
    for n, send in enumerate(sends):
        send.result(PATIENCE_S)
        assert b.discard(f"k{n}")


@pytest.mark.parametrize("same_host", [True, False], ids=["same_host", "tcp"])
def test_workers_that_have_met_send_while_the_controller_is_down(cluster, same_host):
    with pair_in(cluster, same_host=same_host) as (a, b):
        with cluster.frozen("controller"), pytest.raises(RequestTimedOut):
            a.send("b-0", "to a stranger", {}, timeout=0.3)
        a.send("b-0", "first", {"x": noise(MIB)})
        cluster.kill("controller")
        wait_until(lambda: all("lost the controller" in cluster.log(name) for name in ("a-0", "b-0")))
        for size in (10, MIB, 12 * MIB):
            a.send("b-0", "there", {"x": noise(size)}, timeout=30)
            b.send("a-0", "back", b.receive("there", 0), timeout=30)
            assert (a.receive("back", 0)["x"] == noise(size)).all()
        assert (b.receive("first", 0)["x"] == noise(MIB)).all() and not b.discard("to a stranger")
        cluster.start_controller()


def test_a_borrowed_payload_that_nobody_claims_expires(cluster):
    with pair_in(cluster, same_host=True, unclaimed_timeout="300ms") as (a, b):
        a.send("b-0", "forgotten", {"x": noise(MIB)})
        wait_until(lambda: "nobody claimed the payload 'forgotten'" in cluster.log("b-0"))
        with pytest.raises(Lost, match="'forgotten' is lost: nobody claimed it"):
            b.receive("forgotten")
        with pytest.raises(
            TimeoutError
        ):  # it was told once, and may now wait for the payload to be sent again
            b.receive("forgotten", 0)
        cluster.wait_until_empty()
        assert list(cluster.worker("b-0")["received_bytes"]) == ["same_host"]


def test_a_payload_that_died_with_its_receivers_daemon_is_lost_and_a_handler_cannot_receive(cluster):
    cluster.start(role("a", None), role("b", None), role("c"), transfer={"same_host": True})
    with attach(cluster, "a-0") as a, attach(cluster, "b-0") as b:
        with pytest.raises(ConfigError, match="role c has a handler"):
            a.send("c-0", "key", {})
        for key in ("claimed", "sent again", "unclaimed"):  # the daemon dies the moment the last is sent
            a.send("b-0", key, {"n": 1})
            if key == "claimed":
                b.receive(key)
        cluster.kill("b-0")
        cluster.start_worker("b", "b-0")
        with pytest.raises(Lost, match="daemon of worker b-0 ended"):
            b.receive("unclaimed", PATIENCE_S)
        with pytest.raises(TimeoutError):
            b.receive("claimed", 0)
        a.send("b-0", "sent again", {"n": 2})
        assert b.receive("sent again", 0) == {"n": 2}
