import os
import subprocess
import sys
from pathlib import Path

from tests.client.handlers import HANDLER
from tests.compatibility.release import unpack_release
from tests.support.cluster import PATIENCE_S, role


def test_the_released_client_works_with_the_current_pipeline(cluster, tmp_path):
    release = unpack_release(tmp_path / "release")
    roles = [role(name, HANDLER, options={"role": name}) for name in ("first", "last")]
    cluster.start(*roles, controller={"buffer": "8MiB"})
    command = [sys.executable, Path(__file__).with_name("released_program.py"), cluster.address]
    env = os.environ | {"PYTHONPATH": str(release)}
    subprocess.run(command, cwd=release, env=env, check=True, timeout=PATIENCE_S)
