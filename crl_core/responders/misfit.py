"""Where the responder model does not hold. A flag needs both significance and a size that matters.

Real controls are skewed and have outliers. Given a weak effect, a mixture gains more by describing those, as
a few "responders" in some unrelated direction, than by describing the effect. Such programs are left out of
the joint fit and taken as plain shifts.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg import null_space
from scipy.special import chdtrc, chdtri, expit, ndtri

from crl_core.arrays import Index, Mask, Matrix
from crl_core.environments import Environments
from crl_core.linalg import spreads_across
from crl_core.preprocessing.normalisation import group_sums
from crl_core.responders.closed_form import starting_mechanisms
from crl_core.responders.edges import MISFIT_LEVEL
from crl_core.responders.model import Likelihood, Mechanisms, cell_terms, maximise

# A perturbation strays if more of its squared shift than this lies off its program's direction.
MAX_STRAY_SHARE = 0.25
# The excess kurtosis of a Laplace distribution; beyond it outliers can pass for responders.
MAX_KURTOSIS = 3.0
# A fitted direction has wandered off if it misses more than this share of its cells' squared mean shift.
MAX_MISSED = 0.5
# If no perturbation of a program has more responders than this, they cannot be told from outliers.
MIN_FRACTION = 0.2
# A mechanism has two parameters a factor, and its tests lose their level with fewer responders.
RESPONDERS_PER_FACTOR = 5


@dataclass(frozen=True)
class Misfit:
    strays: Mask  # (perturbations,): its mean moves off its program's direction
    spreads: Mask  # (programs,): its cells' variance changes in further directions
    heavy_tails: Mask  # (programs,): the controls are far from Gaussian along it

    def programs(self, node: Index) -> Mask:
        """Those whose mechanism does not describe their cells."""
        return (np.bincount(node, self.strays) > 0) | self.spreads | self.heavy_tails


def _strays(x: Matrix, axis: Matrix, level: float) -> bool:
    """Across its program a perturbation's cells should have mean zero, with unit variance."""
    squares, freedom = len(x) * ((x.mean(axis=0) @ null_space(axis[None])) ** 2).sum(), len(axis) - 1
    share = (squares - freedom) / (len(x) * (x.mean(axis=0) ** 2).sum())
    return bool(share > MAX_STRAY_SHARE and chdtrc(freedom, squares) < level)


def find_misfit(data: Environments, model: Mechanisms) -> Misfit:
    """Compare each group of cells with what the model expects of it, in the model's coordinates."""
    axis, x = model.axis, model.whiten(data.values)
    program, level = np.r_[-1, data.node][data.environment], MISFIT_LEVEL / len(data.node)
    along = x[program < 0] @ axis.T
    along -= along.mean(axis=0)
    kurtosis = (along**4).mean(axis=0) / along.var(axis=0) ** 2 - 3
    return Misfit(
        np.array([_strays(x[data.environment == m + 1], axis[i], level) for m, i in enumerate(data.node)]),
        np.array([spreads_across(x[program == i], a) for i, a in enumerate(axis)]),
        kurtosis > max(MAX_KURTOSIS, -ndtri(level) * np.sqrt(24 / len(along))),
    )


def restricted(data: Environments, programs: Mask) -> Environments:
    """The controls and the chosen programs' cells, numbered afresh."""
    kept = np.r_[True, programs[data.node]]
    rows = kept[data.environment]
    environment = (np.cumsum(kept) - 1)[data.environment[rows]]
    node = (np.cumsum(programs) - 1)[data.node[kept[1:]]]
    return Environments(
        data.values[rows], environment, node, units=None if data.units is None else data.units[rows]
    )


def oriented(model: Mechanisms, node: Index) -> Mechanisms:
    """Turn each program so that its first perturbation raises it. The likelihood does not change."""
    first = np.unique(node, return_index=True)[1]
    sign = np.where(model.displacement(node)[first] < 0, -1.0, 1.0)
    return replace(
        model,
        direction=sign[:, None] * model.direction,
        reading=sign[:, None] * model.reading,
        shift=sign[node] * model.shift,
    )


def mean_shifts(model: Mechanisms, data: Environments) -> Matrix:
    """Each perturbation's whitened mean against the controls', in standard errors. Returns (m, k)."""
    counts = data.counts[:, None]
    means = group_sums(model.whiten(data.values), data.environment, len(counts)) / counts
    return (means[1:] - means[0]) / np.sqrt(1 / counts[1:] + 1 / counts[0])


def _fits_controls(model: Mechanisms, data: Environments) -> Mask:
    """Whether a program's mixtures describe the controls better than the controls' own Gaussian does."""
    x, gains = model.whiten(data.samples(0)), np.zeros(len(data.node))
    old, read = model.axis @ x.T, model.reading @ x.T
    for m, i in enumerate(data.node):
        gains[m] = cell_terms(model, data.node, np.full(len(x), m), old[i], read[i]).log_ratio.mean()
    return np.bincount(data.node, gains * data.counts[1:]) > 0


def _wandered(model: Mechanisms, data: Environments) -> Mask:
    shifts = mean_shifts(model, data)
    squares = np.bincount(data.node, (shifts**2).sum(axis=1))
    across = squares - np.bincount(data.node, (shifts * model.axis[data.node]).sum(axis=1) ** 2)
    freedom = np.bincount(data.node) * (shifts.shape[1] - 1)
    return (across > chdtri(freedom, MISFIT_LEVEL)) & (across - freedom > MAX_MISSED * (squares - freedom))


def fit_firm(data: Environments) -> tuple[Mechanisms, Mask, bool]:
    """Fit the programs that can be fitted. Returns their model, which they are, and whether it converged."""
    needed = RESPONDERS_PER_FACTOR * data.values.shape[1]
    firm, converged = np.bincount(data.node, data.counts[1:]) >= needed, True
    model = starting_mechanisms(Likelihood(data)).of(firm, data.node)
    while firm.any():
        part = restricted(data, firm)
        model, converged = maximise(Likelihood(part), model)
        rare = np.bincount(part.node, expit(model.log_odds) > MIN_FRACTION) == 0
        few = np.bincount(part.node, part.counts[1:] * expit(model.log_odds)) < needed
        weak = rare | few | _fits_controls(model, part) | _wandered(model, part)
        model = oriented(model, part.node).of(~weak, part.node)
        firm[firm] = ~weak
        if not weak.any():
            break
    return model, firm, converged


def with_shifts(model: Mechanisms, data: Environments, firm: Mask) -> Mechanisms:
    """The firm programs' model, extended to the others as shifts along their cells' leading mean."""
    shifts, direction = mean_shifts(model, data), np.zeros((data.nodes, len(model.mean)))
    for i in np.flatnonzero(~firm):
        own = shifts[data.node == i]
        leading = np.linalg.svd(own, full_matrices=False)[2][0]
        direction[i] = np.copysign(1, leading @ own[0]) * leading
    reading, own = direction.copy(), np.zeros((3, len(data.node)))
    direction[firm], reading[firm] = model.direction, model.reading
    own[:, firm[data.node]] = model.log_sharpness, model.shift, model.log_odds
    return Mechanisms(model.mean, model.whitening, direction, reading, *own)
