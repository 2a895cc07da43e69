"""The released commit, from git history."""

import io
import subprocess
import tarfile

from tests.support.cluster import ROOT
from tests.support.prerequisites import find_tool, unavailable

COMMIT = "320faa65b188a1efe5c5584076b0bb6262f7ac42"


def unpack_release(folder):
    """Returns `folder`, from which a Python that is started there imports the released package."""
    command = [find_tool("git"), "-C", ROOT, "archive", COMMIT, "disagg_transfer"]
    archive = subprocess.run(command, capture_output=True)
    if archive.returncode:
        unavailable(f"the release is not in this checkout's history: {archive.stderr.decode().strip()}")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        for member in filter(tarfile.TarInfo.isfile, files):
            (folder / member.name).parent.mkdir(parents=True, exist_ok=True)
            (folder / member.name).write_bytes(files.extractfile(member).read())
    return folder
