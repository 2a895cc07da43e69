"""What another host can reach. The hosts are network namespaces with no route to anywhere else."""

import re
import subprocess
import sys

import pytest

from disagg_transfer import Client
from disagg_transfer.wire.keys import write_keys
from tests.support.cluster import PATIENCE_S, role, wait_until
from tests.support.namespaces import Network

OPEN_PORTS = """
import socket, sys
_, address, *ports = sys.argv
socket.setdefaulttimeout(1)
family = socket.AF_INET6 if ":" in address else socket.AF_INET
print(*(port for port in ports if socket.socket(family).connect_ex((address, int(port))) == 0))
"""


@pytest.fixture
def hosts():
    with Network(2) as network:
        yield network.hosts


def listening_ports(host):
    return set(re.findall(r"^LISTEN +\d+ +\d+ +\S+:(\d+)", host.run("ss", "-Hltn"), re.MULTILINE))


def open_ports(seen_from, address, ports):
    command = [*seen_from.prefix, sys.executable, "-c", OPEN_PORTS, address, *ports]
    return set(subprocess.check_output(command, text=True).split())


def start_on(host, cluster, address, **sections):
    cluster.configure(role("only", None), controller={"address": f"tcp://{address}:5570"}, **sections)
    cluster.start_controller(prefix=host.prefix)
    cluster.start_worker("only", "only-0", prefix=host.prefix)
    wait_until(lambda: "only-0 joined" in cluster.log("controller"), "the worker")
    ports = listening_ports(host)
    control = {port for port in ports if not 15000 <= int(port) <= 17000}
    assert (len(control), len(ports)) == (2, 4), "the controller's, the daemon's, and Mooncake's two"
    return control, ports


def test_no_port_of_a_loopback_pipeline_can_be_reached_from_another_host(cluster, hosts):
    here, elsewhere = hosts
    control, ports = start_on(here, cluster, "127.0.0.1")
    assert open_ports(here, "127.0.0.1", control) == control
    assert open_ports(elsewhere, here.address, ports) == set()
    assert open_ports(elsewhere, here.ipv6_address, ports) == set()


@pytest.mark.parametrize("permission", ["keys", "insecure"])
def test_with_permission_a_pipeline_listens_on_its_one_interface(cluster, hosts, permission):
    here, elsewhere = hosts
    keys = {"key_file": str(write_keys(cluster.folder)[0])}
    control, ports = start_on(
        here, cluster, here.address, security=keys if permission == "keys" else {"insecure": True}
    )
    assert open_ports(elsewhere, here.address, control) == control
    assert open_ports(here, "127.0.0.1", ports) == set()


@pytest.mark.parametrize("who", ["controller", "controller on every address", "daemon"])
def test_listening_beyond_loopback_needs_keys_or_insecure(cluster, hosts, who):
    here = hosts[0]
    bind = {"controller": f"tcp://{here.address}:5570", "controller on every address": "tcp://0.0.0.0:5570"}
    cluster.configure(role("only", None), controller={"bind": bind.get(who)})
    if who == "daemon":
        process = cluster.start_worker("only", "daemon", "--host", here.address, prefix=here.prefix)
    else:
        process = cluster.start_controller(prefix=here.prefix)
    assert process.wait(PATIENCE_S) != 0
    assert re.search("would let other hosts in.*keygen.*insecure = true", cluster.log(who.split()[0]))


def debian_hosts_file(cluster, host, head_address):
    """A prefix under which the name `head` has that address."""
    file = cluster.folder / f"hosts-{head_address}"
    file.write_text(f"127.0.0.1 localhost\n{head_address} head\n")
    return [*host.prefix, "unshare", "--mount", "sh", "-c", 'mount --bind "$0" /etc/hosts && exec "$@"', file]


def start_a_head(cluster, head, **controller):
    settings = {"address": "tcp://head:5570", **controller}
    cluster.configure(role("a"), role("b"), controller=settings, security={"insecure": True})
    on_head = debian_hosts_file(cluster, head, "127.0.1.1")
    cluster.start_controller(prefix=on_head)
    wait_until(lambda: "listening on" in cluster.log("controller"), "the controller")
    return on_head


def test_a_head_whose_own_name_is_loopback_serves_a_remote_worker(cluster):
    with Network(2) as network:
        head, remote = network.hosts
        address = cluster.address
        on_head = start_a_head(cluster, head, bind="tcp://0.0.0.0:5570")
        cluster.start_worker("a", "a-0", prefix=on_head)
        cluster.start_worker("b", "b-0", prefix=debian_hosts_file(cluster, remote, head.address))
        network.forward(int(address.rpartition(":")[2]), head, 5570)
        with Client(address, connect_timeout=PATIENCE_S) as cluster.client:
            assert cluster.run_oracle([1 << 20, 8]) == ["inline", "tcp"]


@pytest.mark.parametrize("order", [("a-0", "b-0"), ("b-0", "a-0")])
def test_if_its_address_is_in_doubt_the_second_worker_is_refused_with_the_cure(cluster, hosts, order):
    head, remote = hosts
    head.ip("address add 10.77.1.1/24 dev eth0")
    prefixes = {
        "a-0": start_a_head(cluster, head, bind="tcp://0.0.0.0:5570"),
        "b-0": debian_hosts_file(cluster, remote, head.address),
    }
    first, second = order
    cluster.start_worker(first[0], first, prefix=prefixes[first])
    wait_until(lambda: f"{first} joined" in cluster.log("controller"), "the first worker")
    assert cluster.start_worker(second[0], second, prefix=prefixes[second]).wait(PATIENCE_S) == 1
    assert re.search(r"a-0 tells its peers to dial tcp://127\..*Start a-0 with --host", cluster.log(second))


def test_a_controller_says_when_its_name_keeps_it_on_loopback(cluster, hosts):
    start_a_head(cluster, hosts[0])
    wait_until(lambda: re.search(r'no other host can connect.*bind = "', cluster.log("controller")))
