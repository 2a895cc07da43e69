"""Each guide's files and commands, as they stand on the page. A namespace keeps the page's ports free."""

import re

import pytest

from tests.guides.reader import GUIDES, Host, Reader
from tests.rdma.starting import EMULATED_START_S
from tests.support.namespaces import Network

TWO_HOSTS = GUIDES / "two-hosts.md"
ON_ONE_HOST = sorted(set(GUIDES.glob("*.md")) - {TWO_HOSTS})
FIRST_ADDRESS = "192.0.2.1"
# Times, rates, and the bars of a trace.
VARYING = {"find-why-it-is-slow.md": r"\d+\.\d+(?: [mµ]?s\b)?|\d+ ?(?:%|[mµ]?s\b)|[█|]+"}


def download_models(page):
    """The namespace has no route to the hub."""
    for model in set(re.findall(r'model = "(\S+/\S+)"', page)):
        from huggingface_hub import snapshot_download

        snapshot_download(model, allow_patterns=["*.json", "*.model", "model.safetensors"])


def apart(cluster):
    """A prefix that hides the other workers' sockets, by which a worker would find that they share a host."""
    cluster.runtime_dir.mkdir(exist_ok=True)
    script = 'mount -t tmpfs -o mode=700 tmpfs "$0" && exec "$@"'
    return ["unshare", "--mount", "sh", "-c", script, cluster.runtime_dir]


@pytest.mark.timeout(300)
@pytest.mark.parametrize("guide", ON_ONE_HOST, ids=lambda path: path.stem)
def test_a_guide_leads_to_what_it_shows(cluster, guide):
    page = guide.read_text()
    download_models(page)
    with Network(1) as network:
        host = Host(network.hosts[0].prefix, {"HF_HUB_OFFLINE": "1"})
        reader = Reader(cluster, {"": host}, varying=VARYING.get(guide.name))
        reader.follow(page)
    assert len(reader.commands) == page.count("\n$ ") > 0


def test_two_hosts_without_rdma(cluster):
    with Network(2) as network:
        first, second = network.hosts
        page = TWO_HOSTS.read_text().replace(FIRST_ADDRESS, first.address)
        hosts = {
            "first": Host([*first.prefix, *apart(cluster)]),
            "second": Host([*second.prefix, *apart(cluster)]),
        }
        Reader(cluster, hosts).follow(page.replace("rdma", "tcp"))
        assert second.received_bytes() > 8_000_000


@pytest.mark.rdma
@pytest.mark.slow
def test_two_hosts_with_rdma(cluster, soft_roce):
    page = TWO_HOSTS.read_text().replace(FIRST_ADDRESS, soft_roce.address)
    hosts = dict.fromkeys(("first", "second"), Host(apart(cluster)))
    before = soft_roce.sent_packets()
    Reader(cluster, hosts, patience_s=EMULATED_START_S).follow(page)
    assert soft_roce.sent_packets() - before > 8_000_000 // 4096
