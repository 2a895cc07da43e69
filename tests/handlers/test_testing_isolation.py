"""Under `testing`, a role sees what it would see in a process of its own."""

import os
import random
import sys

import numpy as np
import pytest
import torch

from disagg_transfer import testing

HANDLERS = """
import dataclasses, os, torch
from disagg_transfer import register_type

AT_IMPORT = os.environ.get("FLAVOUR")


@dataclasses.dataclass
class Box:
    size: int


register_type(Box, "isolation.Box", vars, lambda fields: Box(**fields))


class Report:
    def __init__(self):
        self.at_start = os.environ.get("FLAVOUR")

    def __call__(self, job):
        seen = [AT_IMPORT, self.at_start, os.environ.get("FLAVOUR"), str(torch.ones(1).dtype)]
        assert job.inputs.get("box", Box(1)) == Box(1)
        return {"seen": [*job.inputs.get("seen", []), seen], "box": Box(1)}
"""


@pytest.fixture
def pipeline_of(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    (tmp_path / "plain_role.py").write_text(HANDLERS)
    (tmp_path / "double_role.py").write_text(
        "import torch\nfrom plain_role import Report\ntorch.set_default_dtype(torch.float64)"
    )

    def pipeline_of(*roles):
        tables = [
            f'[[roles]]\nname = "role{index}"\nhandler = "{module}:Report"\nenv = {{ {env} }}\n'
            for index, (module, env) in enumerate(roles)
        ]
        (file := tmp_path / "pipeline.toml").write_text("".join(tables))
        return file

    yield pipeline_of
    torch.set_default_dtype(torch.float32)
    for name in ("plain_role", "double_role"):
        sys.modules.pop(name, None)


def test_each_role_has_its_env_from_its_import_on(pipeline_of):
    file = pipeline_of(("plain_role", 'FLAVOUR = "a"'), ("plain_role", ""), ("plain_role", 'FLAVOUR = "b"'))
    for _ in range(2):
        seen = testing.run(file, {}).result["seen"]
        assert [each[:3] for each in seen] == [["a"] * 3, [None] * 3, ["b"] * 3]
    assert "FLAVOUR" not in os.environ


def test_a_role_s_pythonpath_counts(pipeline_of, tmp_path):
    (tmp_path / "library").mkdir()
    (tmp_path / "library/far_role.py").write_text("from plain_role import Report")
    assert testing.run(pipeline_of(("far_role", f'PYTHONPATH = "{tmp_path}/library"')), {}).result["seen"]
    with pytest.raises(ModuleNotFoundError):
        testing.run(pipeline_of(("far_role", "")), {})


@pytest.mark.parametrize("imported_by_the_test", [False, True])
def test_a_dtype_that_a_module_sets_holds_in_the_roles_that_import_it(pipeline_of, imported_by_the_test):
    file = pipeline_of(("double_role", ""), ("plain_role", ""), ("double_role", ""))
    if imported_by_the_test:
        __import__("double_role")
    before = torch.get_default_dtype()
    for _ in range(2):
        dtypes = [each[3] for each in testing.run(file, {}).result["seen"]]
        assert dtypes == ["torch.float64", "torch.float32", "torch.float64"]
    assert torch.get_default_dtype() == before


def test_an_ordinary_role_runs_the_module_that_the_test_has_patched(pipeline_of, monkeypatch):
    module = __import__("plain_role")
    monkeypatch.setattr(module, "AT_IMPORT", "patched")
    result = testing.run(pipeline_of(("plain_role", "")), {}).result
    assert (result["seen"][0][0], result["box"]) == ("patched", module.Box(1))


SETTINGS = {
    "dtype": (torch.set_default_dtype, torch.get_default_dtype, torch.float64),
    "device": (torch.set_default_device, lambda: torch.empty(0).device, torch.device("meta")),
    "grad": (torch.set_grad_enabled, torch.is_grad_enabled, False),
    "precision": (torch.set_float32_matmul_precision, torch.get_float32_matmul_precision, "medium"),
    "variable": (lambda value: os.environ.update(FLAVOUR=value), lambda: os.environ.get("FLAVOUR"), "a"),
    "folder": (os.chdir, os.getcwd, "/"),
}


@pytest.mark.parametrize(("change", "read", "value"), SETTINGS.values(), ids=SETTINGS)
def test_what_a_handler_sets_stays_with_its_role(change, read, value):
    before = read()
    seen = []

    def first(job):
        seen.append(read())
        change(value)
        return {}

    def second(job):
        seen.append(read())
        return {}

    with testing.Pipeline([first, second]) as pipeline:
        pipeline.run({})
        pipeline.run({})
    assert [*seen, read()] == [before, before, value, before, before]


@pytest.mark.parametrize(
    ("seed", "draw"),
    [
        (torch.manual_seed, lambda: torch.rand(4).tolist()),
        (np.random.seed, np.random.rand),
        (random.seed, random.random),
    ],
)
def test_one_role_s_seed_does_not_reach_the_next(seed, draw):
    def first(job):
        seed(0)
        return {}

    first_run, second_run = (testing.run([first, lambda job: {"drawn": draw()}], {}) for _ in range(2))
    assert first_run.result != second_run.result
