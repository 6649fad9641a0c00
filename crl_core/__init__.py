"""The mathematics of crlflow: arrays in, named results out.

The names in `__all__` are the public API. Every submodule is private.
"""

from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from crl_core.errors import InputError

if TYPE_CHECKING:
    from crl_core.environments import Environments
    from crl_core.fits import Fit, FitOptions
    from crl_core.library import Analysis, analyse, recover
    from crl_core.metrics import mcc, shd
    from crl_core.sampling.langevin import sample
    from crl_core.simulation.experiments import Design, simulate

# Loaded on first use, so that importing the package does not import NumPy.
_HOMES = {
    "Analysis": "library",
    "Design": "simulation.experiments",
    "Environments": "environments",
    "Fit": "fits",
    "FitOptions": "fits",
    "analyse": "library",
    "mcc": "metrics",
    "recover": "library",
    "sample": "sampling.langevin",
    "shd": "metrics",
    "simulate": "simulation.experiments",
}
__all__ = ["InputError", *_HOMES]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'crl_core' has no attribute '{name}'")
    return resolve_name(f"crl_core.{_HOMES[name]}:{name}")


def __dir__() -> list[str]:
    return __all__
