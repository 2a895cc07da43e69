"""conda-forge's Pythons are built against an old C library, and lack some of the standard library's names."""

import ast
import re

import pytest

from tests.support.cluster import ROOT

# What `dir` of each module shows on a Python built on Debian 12, and not on conda-forge's.
MISSING = re.compile(
    r"""os\.(memfd_create|pidfd_open|P_PIDFD|PIDFD_\w+|MFD_\w+|RWF_\w+|copy_file_range|CLONE_NEW(CGROUP|TIME)
        |POSIX_SPAWN_CLOSEFROM|TFD_TIMER_CANCEL_ON_SET)
    |fcntl\.(F_\w*SEAL\w*|F_\w+_RW_HINT|RWH_\w+)
    |mmap\.MADV_FREE
    |select\.EPOLLEXCLUSIVE
    |signal\.pidfd_send_signal
    |socket\.(IPPROTO_MPTCP|IPV6_(DONTFRAG|PATHMTU|RECVPATHMTU)|SO_(BINDTOIFINDEX|INCOMING_CPU)
        |TCP_(CC_INFO|FASTOPEN_\w+|INQ|MD5SIG_EXT|NOTSENT_LOWAT|REPAIR_WINDOW|SAVED?_SYN|TX_DELAY|ULP
        |ZEROCOPY_RECEIVE))""",
    re.VERBOSE,
)


def missing_names(source):
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
            names.append(f"{node.value.id}.{node.attr}")
        elif isinstance(node, ast.ImportFrom):
            names += [f"{node.module}.{alias.name}" for alias in node.names]
    return list(filter(MISSING.fullmatch, names))


@pytest.mark.parametrize("source", ["os.memfd_create('a')", "from fcntl import F_ADD_SEALS"])
def test_a_missing_name_is_noticed(source):
    assert missing_names(source)


@pytest.mark.parametrize(
    "folder", ["disagg_transfer", "benchmarks", "configs", "docker", "examples", "tests"]
)
def test_no_code_uses_a_name_that_conda_forge_lacks(folder):
    found = {path: missing_names(path.read_text()) for path in (ROOT / folder).rglob("*.py")}
    assert {path: names for path, names in found.items() if names} == {}
