"""Damage between a client and the controller, done by a relay on loopback."""

import contextlib
import math
import select
import socket
import threading

import pytest

from disagg_transfer import Client, RequestFailed
from tests.canary.handlers import RUN
from tests.support.cluster import PATIENCE_S, role

SIZES = [1000, 3 << 20]  # in one message, and in chunks


class Relay:
    """For one connection. It changes a byte in the next `damage[direction]` reads that hold a RUN."""

    def __init__(self, address):
        self.damage = {"input": 0, "result": 0}
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"tcp://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._serve, args=[int(address.rpartition(":")[2])], daemon=True).start()

    def _serve(self, port):
        with self._listener:
            near, _ = self._listener.accept()
        with near, socket.create_connection(("127.0.0.1", port)) as far, contextlib.suppress(ConnectionError):
            ways = {near: (far, "input"), far: (near, "result")}
            while data := (source := select.select(ways, [], [])[0][0]).recv(1 << 20):
                target, direction = ways[source]
                if self.damage[direction] and RUN in data:
                    self.damage[direction] -= 1
                    data = data.replace(RUN, RUN[:16] + b"\0" + RUN[17:], 1)
                target.sendall(data)


@pytest.fixture(scope="module")
def pipeline(module_cluster):
    return module_cluster.start(role("echo", "tests.canary.handlers:echo"))


@pytest.fixture
def relay(pipeline):
    return Relay(pipeline.address)


@pytest.fixture
def client(relay):
    with Client(relay.address, connect_timeout=PATIENCE_S) as client:
        yield client


def finders(client, request_id):
    return [each["worker"] for each in client.violations() if each["request_id"] == request_id]


@pytest.mark.parametrize("size", SIZES)
def test_a_damaged_result_is_never_returned_and_the_request_runs_again(relay, client, size):
    relay.damage["result"], inputs = 1, {"data": RUN[:1] * size}
    assert client.run(inputs, request_id=f"result {size}", timeout=PATIENCE_S) == inputs
    assert finders(client, f"result {size}") == ["client"]


@pytest.mark.parametrize("size", SIZES)
def test_an_input_damaged_on_its_way_is_sent_again(relay, client, size):
    relay.damage["input"], inputs = 1, {"data": RUN[:1] * size}
    assert client.run(inputs, request_id=f"input {size}", timeout=PATIENCE_S) == inputs
    assert set(finders(client, f"input {size}")) == {"echo-0"}


def test_params_damaged_on_their_way_are_sent_again(relay, client):
    relay.damage["input"] = 1
    assert client.run({}, params={"result": {"data": RUN}}, request_id="params") == {"data": RUN}
    assert finders(client, "params") == ["controller"]


@pytest.mark.parametrize("lingers", [False, True], ids=["a request that is over", "one that still runs"])
def test_a_damaged_event_is_never_yielded_and_the_request_runs_again(relay, client, lingers):
    relay.damage["result"] = 1
    request = client.submit({}, params={"events": 3, "lingers": lingers}, timeout=PATIENCE_S)
    assert [event.value for event in request.events()] == [RUN] * 3
    assert finders(client, request.request_id) == ["client"]


def test_a_link_that_damages_every_event_fails_the_request(relay, client):
    relay.damage["result"] = math.inf
    with pytest.raises(RequestFailed, match="an event was damaged"):
        next(client.submit({}, params={"events": 1}, timeout=PATIENCE_S).events())


@pytest.mark.parametrize(("direction", "finder"), [("result", "echo-0"), ("input", "controller")])
def test_params_and_events_are_checked_between_the_controller_and_a_worker(cluster, direction, finder):
    cluster.configure(role("echo", "tests.canary.handlers:echo")).start_controller()
    cluster.client.status()
    relay = Relay(cluster.address)
    cluster.config_file.write_text(cluster.config_file.read_text().replace(cluster.address, relay.address))
    cluster.start_worker("echo", "echo-0")
    cluster.wait_for_state("echo-0", "ready")
    relay.damage[direction] = 1
    request = cluster.client.submit({}, params={"events": 2, "result": {"data": RUN}}, timeout=PATIENCE_S)
    assert [event.value for event in request.events()] == [RUN] * 2
    assert request.result() == {"data": RUN}
    assert finders(cluster.client, request.request_id) == [finder]


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize(("direction", "finder"), [("input", "echo-0"), ("result", "client")])
def test_a_link_that_always_does_damage_fails_the_request_after_max_attempts(
    pipeline, relay, client, direction, finder, size
):
    relay.damage[direction], request_id = math.inf, f"always {direction} {size}"
    with pytest.raises(RequestFailed, match="checksum violation") as raised:
        client.run({"data": RUN[:1] * size}, request_id=request_id, max_attempts=2, timeout=PATIENCE_S)
    assert (raised.value.kind, raised.value.role) == ("corrupt", "echo")
    assert finders(client, request_id) == [finder] * 2
    pipeline.wait_until_empty()
