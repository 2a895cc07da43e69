"""Mooncake's ports have no authentication: when they open, who may connect, and what can be reached."""

import json
import re
import subprocess
import sys

import pytest

from disagg_transfer import RequestFailed
from disagg_transfer.client.loop_thread import loop_thread
from tests.faults.pipeline import LARGE, MIB, Pipeline
from tests.runner.helpers import attach, noise
from tests.security.test_listening import open_ports
from tests.support.cluster import COMMAND, wait_until
from tests.support.prerequisites import find_tool

DATA_PORTS = range(15000, 17001)
ASKS_FOR_BUFFERS = """
import json, socket, struct, sys
with socket.create_connection((sys.argv[1], int(sys.argv[2])), 30) as link:
    question = b"\\x01{}"  # Mooncake's handshake: a length, a kind and JSON
    link.sendall(struct.pack("<Q", len(question)) + question)
    answer = link.makefile("rb").read()
print(json.dumps(json.loads(answer[9:]).get("buffers") or []))
"""


@pytest.fixture
def pipeline(cluster):
    pipeline = Pipeline(cluster)
    with pipeline.resources:
        yield pipeline


def data_ports(pipeline, *names):
    found = set()
    for name in names:
        prefix = pipeline.hosts[name].prefix if pipeline.hosts else []
        listing = subprocess.check_output([*prefix, find_tool("ss"), "-Hltnp"], text=True)
        own = re.findall(rf":(\d+) .*pid={pipeline.cluster.processes[name].pid},", listing)
        found |= {port for port in own if int(port) in DATA_PORTS}
    return found


def reachable_sizes(pipeline, name, asker):
    """Of the ranges that this daemon's Mooncake tells any caller of, and lets it read and write."""
    session = re.search(r"Mooncake listens at (\S+):(\d+)", pipeline.cluster.log(name)).groups()
    command = [*pipeline.hosts[asker].prefix, sys.executable, "-c", ASKS_FOR_BUFFERS, *session]
    return [buffer["length"] for buffer in json.loads(subprocess.check_output(command))]


def test_workers_on_one_host_open_none_whatever_happens(pipeline):
    cluster = pipeline.start(path="same_host", b={"overflow": "32MiB"}, a={"overflow": "32MiB"}).cluster
    for size in (MIB, LARGE, 20 * MIB):  # lent; past half of the pool; past half of the overflow
        pipeline.submit(size).succeeds("same_host")
    doctor = [*COMMAND, "doctor", "-c", cluster.config_file]
    assert "write from a-0 to b-0: it arrived intact" in subprocess.check_output(doctor, text=True)

    with cluster.frozen("b-0"):  # so that it finds the sender dead
        orphan = pipeline.submit().reaches("b_transferring")
        cluster.kill("a-0")
    pipeline.add("a-0")
    orphan.succeeds("same_host")
    assert data_ports(pipeline, "a-0", "b-0") == set()


def test_nor_does_a_direct_transfer_to_a_neighbour_or_to_oneself(pipeline):
    cluster = pipeline.start(path="same_host", a={"handler": None}, b={"handler": None}).cluster
    with attach(cluster, "a-0") as a, attach(cluster, "b-0") as b:
        for name, receiver in (("a-0", a), ("b-0", b)):
            a.send(name, "key", {"x": noise(MIB)})
            assert (receiver.receive("key", 0)["x"] == noise(MIB)).all()
    assert data_ports(pipeline, "a-0", "b-0") == set()


def start_apart(pipeline, *flags):
    """On hosts that cannot share memory, with settings under which they would."""
    pipeline.start_on_hosts("a-0", "b-0", path="same_host")
    pipeline.cluster.kill("b-0")
    pipeline.cluster.wait_for_state("b-0", "gone")
    own_runtime_dir = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs tmpfs "$0" && exec "$@"']
    pipeline.add("b-0", flags=flags, prefix=[*own_runtime_dir, pipeline.cluster.runtime_dir])


def test_between_hosts_they_open_with_the_first_push_and_only_granted_slots_can_be_reached(pipeline):
    start_apart(pipeline)
    pipeline.submit(10).succeeds("inline")
    assert data_ports(pipeline, "a-0", "b-0") == set()

    request, _ = pipeline.start_a_slow_push()
    (granted,) = reachable_sizes(pipeline, "b-0", "a-0")
    assert LARGE < granted < LARGE + 1024
    pipeline.hosts["a-0"].unthrottle()
    request.succeeds("tcp")
    # What is left are the slots that are granted ahead.
    assert max(reachable_sizes(pipeline, "b-0", "a-0"), default=0) < 3 * MIB

    # A sender admits nobody, until it is a receiver too.
    loop_thread.wait(pipeline.client._client._probe("b-0", "a-0"))
    assert reachable_sizes(pipeline, "a-0", "b-0") == []


def test_only_a_registered_worker_that_pushes_may_connect(pipeline):
    start_apart(pipeline)
    pipeline.submit().succeeds("tcp")
    hosts, ports = pipeline.hosts, data_ports(pipeline, "b-0")
    if "the kernel refuses a filter" in pipeline.cluster.log("b-0"):
        pytest.skip("this kernel lets only privileged processes filter a TCP socket")
    assert len(ports) == 2
    assert open_ports(hosts["a-0"], hosts["b-0"].address, ports) == ports
    assert open_ports(hosts["controller"], hosts["b-0"].address, ports) == set()
    assert open_ports(hosts["b-0"], hosts["b-0"].address, ports) == set()
    pipeline.cluster.kill("a-0")
    wait_until(
        lambda: not open_ports(hosts["a-0"], hosts["b-0"].address, ports), "its address to be shut out"
    )


def test_a_hop_says_why_mooncake_did_not_start_and_the_worker_lives_on(pipeline):
    start_apart(pipeline, "--data-ports", "18000-18001")
    taker = (
        "import socket, time; s = [socket.create_server(('', p)) for p in (18000, 18001)]; time.sleep(600)"
    )
    pipeline.cluster.spawn("taker", [*pipeline.hosts["b-0"].prefix, sys.executable, "-c", taker])
    wait_until(lambda: ":18001" in pipeline.hosts["b-0"].run("ss", "-Hltn"))
    with pytest.raises(RequestFailed, match=r"(?s)Mooncake did not start on b-0.*--data-ports"):
        pipeline.submit(max_attempts=1).result()
    pipeline.cluster.kill("taker")
    pipeline.submit().succeeds("tcp")
