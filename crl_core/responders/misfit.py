"""Where the cells contradict the responder model. A flag needs both significance and a size that matters."""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import null_space
from scipy.special import chdtrc, ndtri

from crl_core.arrays import Index, Mask, Matrix
from crl_core.environments import Environments
from crl_core.responders.edges import MISFIT_LEVEL
from crl_core.responders.model import Mechanisms

# A perturbation strays if more of its squared shift than this lies off its program's direction.
MAX_STRAY_SHARE = 0.25
# A variance across the program's direction may differ from the controls' by this factor, beyond chance.
MAX_VARIANCE_RATIO = 1.5
# The excess kurtosis of a Laplace distribution; beyond it outliers can pass for responders.
MAX_KURTOSIS = 3.0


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


def _spreads(x: Matrix, axis: Matrix) -> bool:
    """Whether a variance across the axis lies well outside the Marchenko-Pastur range of white cells."""
    across = (x - x.mean(axis=0)) @ null_space(axis[None])
    variances, chance = np.linalg.eigvalsh(across.T @ across / len(x)), np.sqrt(len(axis) / len(x))
    low, high = max(1 - chance, 0) ** 2 / MAX_VARIANCE_RATIO, (1 + chance) ** 2 * MAX_VARIANCE_RATIO
    return bool((np.abs(variances) < low).any() or (variances > high).any())


def find_misfit(data: Environments, model: Mechanisms) -> Misfit:
    """Compare each group of cells with what the model expects of it, in the model's coordinates."""
    axis, x = model.axis, model.whiten(data.values)
    program, level = np.r_[-1, data.node][data.environment], MISFIT_LEVEL / len(data.node)
    along = x[program < 0] @ axis.T
    along -= along.mean(axis=0)
    kurtosis = (along**4).mean(axis=0) / along.var(axis=0) ** 2 - 3
    return Misfit(
        np.array([_strays(x[data.environment == m + 1], axis[i], level) for m, i in enumerate(data.node)]),
        np.array([_spreads(x[program == i], a) for i, a in enumerate(axis)]),
        kurtosis > max(MAX_KURTOSIS, -ndtri(level) * np.sqrt(24 / len(along))),
    )
