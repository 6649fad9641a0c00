import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import crl_core
import crlflow
from crlflow import keys, pipeline

ROOT = Path(__file__).parents[2]


def test_every_package_goes_into_the_wheel():
    homes = {"crl_core": "crl_core", "flows": "crlflow", "tasks": "crlflow.tasks", "data": "crlflow.data"}
    found = {
        ".".join([name, *file.parent.relative_to(ROOT / folder).parts])
        for folder, name in homes.items()
        for file in (ROOT / folder).rglob("*.py")
    }
    assert found == set(
        tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    )


@pytest.mark.parametrize("package", [crlflow, crl_core])
def test_the_public_names_exist_and_are_documented(package):
    manual = (ROOT / "docs" / "python.md").read_text()
    for name in package.__all__:
        assert getattr(package, name).__doc__
        assert f"`{name}" in manual


def test_no_stage_depends_on_the_source_of_a_later_one():
    modules = list(map(pipeline.module_of, pipeline.STAGES))
    for position, module in enumerate(modules):
        assert not set(modules[position + 1 :]) & set(keys.reachable(module)), module


def test_keys_follow_lazy_registries():
    assert "crl_core.scores.gaussian" in keys.reachable("crlflow.tasks.scores")


def test_the_command_line_and_the_keys_load_no_heavy_library():
    program = (
        "import sys, crlflow.cli.commands, crlflow.api.analysis; from crlflow import keys, pipeline;"
        "[keys.key(module, {}) for module in map(pipeline.module_of, pipeline.STAGES)];"
        "print([name for name in ('numpy', 'prefect', 'dask', 'zarr') if name in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[]"
