"""A placebo for the edges that rest on covariances: the user's own controls, merely shifted."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from crl_core.environments import Environments, Noise
from crl_core.fits import Fit, FitOptions
from crl_core.inference.stability import Checks
from crl_core.layout import MIN_CELLS

PLACEBO = "a placebo of shifted controls"
# One false edge there withholds all, so it is called at this share of the error rate.
STRICTER = 0.1


def shifted_controls(data: Environments, rng: np.random.Generator) -> Environments | None:
    """Half of the controls, and the others dealt to the nodes and given their mean shifts. None if too few.

    Cells of one guide or well mostly stay together, so that what they share can pass for an effect.
    """
    controls = rng.permutation(np.flatnonzero(data.environment == 0))
    if (each := len(controls) // 2 // data.nodes) < MIN_CELLS:
        return None
    if data.units is not None and data.units.shape[1]:
        unit = max((np.unique(kind, return_inverse=True)[1] for kind in data.units[controls].T), key=np.max)
        controls = controls[np.argsort(rng.permutation(unit.max() + 1)[unit], kind="stable")]
    dealt = 1 + np.arange(len(controls)) // each
    dealt[dealt > data.nodes] = 0
    means = data.moments().means[np.r_[0, data.leaders]]
    columns = {name: getattr(data, name) for name in ("batch", "units", "spare")}
    return replace(
        data,
        values=data.values[controls] + (means - means[0])[dealt],
        environment=dealt,
        node=np.arange(data.nodes),
        noise=data.noise and Noise.uniform(data.noise.control, data.nodes),
        environment_names=None,
        **{name: held[controls] for name, held in columns.items() if held is not None},
    )


def with_placebo(
    checks: Checks, data: Environments, fit: Callable[[Environments, FitOptions], Fit], options: FitOptions
) -> Checks:
    """No edge survives if the same `fit` finds one where no dependence was changed."""
    if (placebo := shifted_controls(data, np.random.default_rng(options.seed))) is None:
        return checks
    is_quiet = not fit(placebo, replace(options, fdr=options.fdr * STRICTER)).edges.any()
    return replace(
        checks,
        passed=checks.passed | {PLACEBO: np.full(checks.support.shape, is_quiet)},
        method=f"{checks.method} The same fit had to find no edge in {PLACEBO}.",
    )
