"""Programs too weak for the responder model.

Real controls are skewed and have outliers. Given a weak effect, a mixture gains more by describing
those, as a few "responders" in some unrelated direction, than by describing the effect. Such programs
are left out of the joint fit and taken as plain shifts.
"""

from dataclasses import replace

import numpy as np
from scipy.special import chdtri, expit

from crl_core.arrays import Index, Mask, Matrix
from crl_core.environments import Environments
from crl_core.preprocessing.normalisation import group_sums
from crl_core.responders.closed_form import starting_mechanisms
from crl_core.responders.edges import MISFIT_LEVEL
from crl_core.responders.model import Likelihood, Mechanisms, cell_terms, maximise

# A fitted direction has wandered off if it misses more than this share of its cells' squared mean shift.
MAX_MISSED = 0.5
# If no perturbation of a program has more responders than this, they cannot be told from outliers.
MIN_FRACTION = 0.2
# A mechanism has two parameters a factor, and its tests lose their level with fewer responders.
RESPONDERS_PER_FACTOR = 5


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
