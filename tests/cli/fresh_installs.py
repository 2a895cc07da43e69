"""The package on conda-forge's Pythons, with real downloads. `make test-installs` runs it, with micromamba.

pytest collects this file only when it is named. torch comes from conda-forge too, whose CPU build is a
fraction of the size of PyPI's.
"""

import contextlib
import subprocess
import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from tests.cli.installing import conda_prefix, output_of, repository_of_package
from tests.support.cluster import ROOT

pytestmark = pytest.mark.timeout(3600)

PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
CLAIMED = list(SpecifierSet(PYPROJECT["project"]["requires-python"]).filter(f"3.{n}" for n in range(100)))
MOST_USED = "3.12"
TEST_TOOLS = ["pytest", "pytest-timeout", "hypothesis", "pyyaml"]
# Between them, these use every dependency.
TESTS_ON_FLOORS = [
    "tests/handlers/test_torch_modes.py",  # first, since torch 2.4's fake tensors leave a flag on for good
    "tests/payload",
    "--ignore=tests/payload/test_recipes.py",  # they need transformers, which needs a later torch
    "tests/cli/test_files.py",
    "tests/cli/test_mistakes.py",
    "tests/cli/test_talking.py",
    "tests/monitoring/test_metrics.py",
    "tests/security/test_decoders.py",
    "tests/security/test_keys.py",
]


def floors():
    requirements = PYPROJECT["build-system"]["requires"] + PYPROJECT["project"]["dependencies"]
    found = {}
    for requirement in map(Requirement, requirements):
        lowest = (each.version for each in requirement.specifier if each.operator in (">=", "=="))
        (found[requirement.name],) = lowest
    return found


@contextlib.contextmanager
def conda_python(folder, *packages):
    with conda_prefix(folder, "pip", *packages) as prefix:
        yield prefix / "bin/python"


def pip(python, *arguments):
    output_of(python, "-m", "pip", "--quiet", *arguments, cwd=python.parent)


def check_wheel_and_git_url(python, folder, *build_flags):
    source = repository_of_package(folder / "source")
    pip(python, "wheel", "--no-deps", *build_flags, "--wheel-dir", folder, source)
    (wheel,) = folder.glob("*.whl")
    for requirement, flags in [(wheel, ["--transport", "tcp"]), (f"git+{source.as_uri()}", [])]:
        pip(python, "install", *build_flags, requirement)
        said = output_of(python.with_name("disagg-transfer"), "demo", "--requests", 2, *flags, cwd=folder)
        assert "All 2 answers were right." in said
        pip(python, "uninstall", "--yes", "disagg-transfer")


@pytest.mark.parametrize("version", sorted({CLAIMED[0], MOST_USED, CLAIMED[-1]}))
def test_the_demo_runs_with_the_newest_dependencies(version, tmp_path):
    with conda_python(tmp_path, f"python={version}", "pytorch=*=cpu*") as python:
        check_wheel_and_git_url(python, tmp_path)


def test_the_demo_and_tests_run_with_every_dependency_at_its_floor(tmp_path):
    versions = floors()
    torch = f"pytorch=={versions.pop('torch')}=cpu*"
    pins = [f"{name}=={version}" for name, version in versions.items()]
    with conda_python(tmp_path, f"python={CLAIMED[0]}", torch) as python:
        pip(python, "install", "--only-binary", ":all:", *pins, *TEST_TOOLS)
        check_wheel_and_git_url(python, tmp_path, "--no-build-isolation")
        pip(python, "install", "--no-index", *pins)  # fails if anything has moved one
        command = [python, "-m", "pytest", "--quiet", "-m", "not rdma", *TESTS_ON_FLOORS]
        subprocess.run(command, cwd=ROOT, check=True)
