"""Gene programs, their causal graph and predicted combinations from a Perturb-seq screen.

The names in `__all__` are the public API. Every other submodule is private.
"""

import importlib
from typing import TYPE_CHECKING, Any

from crl_core.errors import InputError

if TYPE_CHECKING:
    from crlflow import pl
    from crlflow.api.analysis import analyse
    from crlflow.api.comparison import compare
    from crlflow.api.result import Result
    from crlflow.api.simulation import simulate

__all__ = ["InputError", "Result", "analyse", "compare", "pl", "simulate"]

# Loaded on first use, so that the command line and the workers import only what they need.
_HOMES = {"Result": "result", "analyse": "analysis", "compare": "comparison", "simulate": "simulation"}


def __getattr__(name: str) -> Any:
    if name == "pl":
        return importlib.import_module("crlflow.pl")
    if name not in _HOMES:
        raise AttributeError(f"module 'crlflow' has no attribute '{name}'")
    return getattr(importlib.import_module(f"crlflow.api.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
