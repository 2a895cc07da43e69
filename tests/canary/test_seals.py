import pytest
from msgspec.structs import replace

from disagg_transfer.wire.client import Result
from disagg_transfer.wire.worker import Assign
from tests.canary.cores import SIZE, Cores, payload


def watch_assigns(cores, name, change=None):
    """Returns the list that gathers the payloads assigned to a worker. `change` strikes the next one."""
    seen = []

    def on_the_way(to, message):
        if to == name and isinstance(message, Assign):
            seen.append(message.inputs[0].payload)
            if change and len(seen) == 1:
                change(message)

    cores.on_the_way = on_the_way
    return seen


def hand_on_again_if_asked(cores, size):
    """Whichever way the request recovers, role b must get just what role a last handed on."""
    sent = cores["a-0"].work(size)
    if again := cores["a-0"].take():
        sent = cores["a-0"].finish(again, size)
    assert cores["b-0"].inputs(cores["b-0"].take()) == sent


@pytest.mark.parametrize("size", [10, SIZE])
def test_each_seal_names_request_hop_and_attempt_and_is_chained_to_the_one_before(size):
    cores, seals = Cores({"a": 1, "b": 1, "c": 1}), []
    cores.on_the_way = lambda _, message: (
        isinstance(message, Assign) and seals.append(message.inputs[0].payload.seal)
    )
    cores.submit("r")
    cores["a-0"].work(size)
    cores["b-0"].work(size)
    cores["c-0"].work(10)
    seals.append(cores.heard(Result)[0].payload.seal)
    assert [(seal.token.strip(), seal.maker, seal.attempt) for seal in seals] == [
        (b"r", n, 1) for n in range(4)
    ]
    assert [seal.previous for seal in seals[1:]] == [seal.digest for seal in seals[:-1]]
    assert len({seal.digest for seal in seals}) == 4


def test_a_job_that_runs_again_seals_its_output_with_the_next_attempt():
    cores = Cores()
    seen = watch_assigns(cores, "b-0", lambda assign: setattr(assign.inputs[0].payload, "seal", None))
    cores.submit()
    hand_on_again_if_asked(cores, 10)
    assert seen[1].seal.attempt == 2


@pytest.mark.parametrize("size", [10, SIZE])
@pytest.mark.parametrize(
    ("field", "value", "kind"),
    [
        ("token", b"another request", "seal"),
        ("maker", 2, "seal"),
        ("attempt", 2, "seal"),
        ("stamp", 1, "seal"),
        ("checksums", bytes(8), "seal"),
        ("digest", 1, "seal"),
        ("previous", 1, "chain"),
    ],
)
def test_a_seal_with_any_field_changed_is_a_violation(size, field, value, kind):
    cores = Cores()
    watch_assigns(cores, "b-0", lambda assign: setattr(assign.inputs[0].payload.seal, field, value))
    cores.submit()
    hand_on_again_if_asked(cores, size)
    assert cores.violations("kind", "worker") == [(kind, "b-0")]


def test_a_payload_without_a_seal_is_a_violation():
    cores = Cores()
    watch_assigns(cores, "b-0", lambda assign: setattr(assign.inputs[0].payload, "seal", None))
    cores.submit()
    hand_on_again_if_asked(cores, SIZE)
    assert cores.violations("kind", "expected", "found") == [("seal", "a seal", "none")]


@pytest.mark.parametrize(
    ("spoil", "kind"),
    [
        (lambda data: bytes([data[0] ^ 1]) + data[1:], "checksum"),
        (lambda data: data.replace(b"data", b"date"), "checksum"),
        (lambda data: data[:-1], "seal"),
        (lambda data: payload(7, 10), "stale"),
    ],
    ids=["damaged", "manifest", "truncated", "stale"],
)
def test_bad_bytes_under_a_good_seal_never_reach_the_handler(spoil, kind):
    def change(assign):
        data = spoil(assign.inputs[0].payload.data)
        assign.inputs[0].payload = replace(assign.inputs[0].payload, data=data, size=len(data))

    cores = Cores()
    watch_assigns(cores, "b-0", change)
    cores.submit()
    hand_on_again_if_asked(cores, 10)
    assert cores.violations("kind") == [(kind,)]


def test_another_requests_payload_is_caught_though_it_comes_with_its_own_seal():
    cores = Cores()
    seen = watch_assigns(cores, "b-0")
    cores.submit("earlier")
    cores["a-0"].work(10)
    cores["b-0"].work(10)
    watch_assigns(cores, "b-0", lambda assign: setattr(assign.inputs[0], "payload", seen[0]))
    cores.submit("later")
    hand_on_again_if_asked(cores, 10)
    assert cores.violations("kind", "request_id") == [("seal", "later")]
