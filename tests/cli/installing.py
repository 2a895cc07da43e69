"""What the tests of installing share."""

import contextlib
import os
import shutil
import subprocess

from tests.support.cluster import ROOT


def output_of(*command, cwd):
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    return subprocess.check_output(list(map(str, command)), cwd=cwd, env=environment, text=True)


@contextlib.contextmanager
def conda_prefix(folder, *packages):
    assert shutil.which("micromamba"), "micromamba must be on the PATH"
    prefix = folder / "environment"
    create = ["micromamba", "create", "--yes", "--quiet", "--override-channels", "--channel", "conda-forge"]
    try:
        output_of(*create, "--prefix", prefix, *packages, cwd=folder)
        yield prefix
    finally:
        shutil.rmtree(prefix, ignore_errors=True)  # it can take gigabytes, and pytest would keep it


def repository_of_package(folder):
    """A repository with the working tree's package, uncommitted changes included."""
    shutil.copytree(ROOT / "disagg_transfer", folder / "disagg_transfer")
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    git = ("git", "-c", "user.name=Test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false")
    for step in (["init", "--quiet"], ["add", "."], ["commit", "--quiet", "--no-verify", "-m", "Source"]):
        output_of(*git, *step, cwd=folder)
    return folder
