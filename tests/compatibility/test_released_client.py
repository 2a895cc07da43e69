import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.client.handlers import HANDLER
from tests.compatibility.release import unpack_release
from tests.support.cluster import PATIENCE_S, role

CHAIN = {"first": "@client", "last": "first"}
GRAPH = {"first": "@client", "left": "first", "right": "first", "last": ["left", "right"]}


@pytest.mark.parametrize(("after", "arguments"), [(CHAIN, []), (GRAPH, ["graph"])], ids=["chain", "graph"])
def test_the_released_client_works_with_the_current_pipeline(cluster, tmp_path, after, arguments):
    release = unpack_release(tmp_path / "release")
    roles = [role(name, HANDLER, options={"role": name}, after=after[name]) for name in after]
    cluster.start(*roles, controller={"buffer": "8MiB"})
    command = [sys.executable, Path(__file__).with_name("released_program.py"), cluster.address, *arguments]
    env = os.environ | {"PYTHONPATH": str(release)}
    subprocess.run(command, cwd=release, env=env, check=True, timeout=PATIENCE_S)


def test_a_released_worker_or_runner_is_refused_and_told_what_to_upgrade(cluster, tmp_path):
    release = {"PYTHONPATH": str(unpack_release(tmp_path / "release"))}
    cluster.start(role("model", None))
    worker = ["-m", "disagg_transfer", "worker", "-c", cluster.config_file, "--role", "model"]
    runner = ["-c", "import disagg_transfer; disagg_transfer.Runner.attach('model-0')"]
    for name, arguments in {"worker": worker, "runner": runner}.items():
        assert cluster.spawn(name, [sys.executable, "-P", *arguments], release).wait(PATIENCE_S) == 1
        assert f"upgrade disagg-transfer for the {name}" in cluster.log(name)
