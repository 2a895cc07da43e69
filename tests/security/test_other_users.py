"""Without keys, a loopback pipeline admits its own user and root, and tells the others what to do."""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from disagg_transfer import Client
from tests.compatibility.release import unpack_release
from tests.support.cluster import PATIENCE_S, ROOT, role
from tests.support.prerequisites import find_tool, unavailable

OWNER, STRANGER = 54321, 54324
ADVICE = "keygen.*insecure = true"
CLIENT = """
import sys
from disagg_transfer import Client, Unreachable
try:
    print(Client(sys.argv[1], connect_timeout=None).status()["pipeline"])
except Unreachable as error:
    print(error)
"""
PLAIN_CLIENT = """
import sys
from tests.protocol.plain_client import PlainClient
with PlainClient(sys.argv[1]) as client:
    client.send(sys.argv[2], version=1, grant=1)
    print(client.receive(sys.argv[3]))
"""


def as_user(user):
    """It may read any file, since this Python may lie in root's home."""
    if os.geteuid() != 0:
        unavailable("acting as other users needs root")
    ids = [f"--reuid={user}", f"--regid={user}", "--clear-groups"]
    return [find_tool("setpriv"), *ids, "--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]


def said(user, program, *arguments, folder=ROOT):
    command = [*as_user(user), sys.executable, "-c", program, *arguments]
    return subprocess.check_output(command, cwd=folder, text=True, timeout=PATIENCE_S).strip()


@pytest.fixture(scope="module")
def pipeline(module_cluster):
    """OWNER's. The test's own client is root's, which is let in if it trusts OWNER."""
    prefix = as_user(OWNER)
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        module_cluster.runtime_dir = Path(folder)
        module_cluster.runtime_dir.chmod(0o1777)
        module_cluster.config_file = Path(folder, "pipeline.toml")
        module_cluster.configure(role("only", None)).start_controller(prefix=prefix)
        module_cluster.start_worker("only", "only-0", prefix=prefix)
        with Client(
            module_cluster.address, connect_timeout=PATIENCE_S, insecure=True
        ) as module_cluster.client:
            module_cluster.wait_for_state("only-0", "starting")
            yield module_cluster


@pytest.mark.parametrize("version", ["current", "released"])
def test_a_client_is_let_in_or_told_at_once_how_to_be(pipeline, tmp_path, version):
    folder = ROOT if version == "current" else unpack_release(tmp_path)
    assert said(OWNER, CLIENT, pipeline.address, folder=folder) == "default"
    assert re.search(ADVICE, said(STRANGER, CLIENT, pipeline.address, folder=folder))


def test_a_client_written_from_the_docs_needs_no_set_up(pipeline):
    assert "default" in said(OWNER, PLAIN_CLIENT, pipeline.address, "hello", "welcome")
    assert re.search(ADVICE, said(STRANGER, PLAIN_CLIENT, pipeline.address, "hello", "refused"))


def test_a_daemon_s_port_refuses_another_user(pipeline):
    address = pipeline.worker("only-0")["address"]
    assert re.search(ADVICE, said(STRANGER, PLAIN_CLIENT, address, "pushing", "refused"))


def test_another_user_s_worker_stops_with_the_reason(pipeline):
    folder = pipeline.runtime_dir / "stranger"
    worker = pipeline.start_worker("only", "posing", "--runtime-dir", folder, prefix=as_user(STRANGER))
    assert worker.wait(PATIENCE_S) != 0
    assert re.search(ADVICE, pipeline.log("posing"))
    assert pipeline.worker("posing") == {}


def test_insecure_lets_another_user_in(cluster):
    as_user(STRANGER)
    cluster.configure(role("only", None), security={"insecure": True}).start_controller()
    assert "default" in said(STRANGER, PLAIN_CLIENT, cluster.address, "hello", "welcome")
