"""The examples in docstrings.

pytest's own collection would import `data/`, `tasks/` and `flows/` by their folders' names, as second copies.
"""

import doctest
import importlib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
INSTALLED_AS = {"crl_core": "crl_core", "flows": "crlflow", "tasks": "crlflow.tasks", "data": "crlflow.data"}
MODULES = [
    ".".join([package, *file.relative_to(ROOT / folder).with_suffix("").parts]).removesuffix(".__init__")
    for folder, package in INSTALLED_AS.items()
    for file in sorted((ROOT / folder).rglob("*.py"))
    if ">>> " in file.read_text(encoding="utf-8")
]


@pytest.mark.parametrize("name", MODULES)
def test_the_examples_in_docstrings_hold(name):
    outcome = doctest.testmod(importlib.import_module(name), verbose=False)
    assert outcome.attempted and not outcome.failed
