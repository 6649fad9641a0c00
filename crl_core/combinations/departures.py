"""Whether a measured combination departs from the sum of its singles, gene by gene and as a whole.

Effects that add in log rates do not add in `log1p` values, nor the other way round. So where the values are
such, a departure must hold on both scales and halfway between them.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import fdtrc

from crl_core.arrays import Matrix, Vector
from crl_core.combinations.contrasts import Contrast
from crl_core.effects.tables import from_student, simes, two_sided
from crl_core.inference.rates import q_values

# A member's direction keeps the genes that it moves by this many standard errors.
CLEAR_Z = 2.0


@dataclass(frozen=True)
class Departure:
    """q_value: (genes,). by_genes: Simes's p-value for them all. p_value: that with the dense tests."""

    q_value: Vector
    by_genes: float
    p_value: float


def departure(contrast: Contrast, denoised: Matrix | None, patterns: Matrix | None) -> Departure:
    """denoised: the controls' and the members' means (1 + r, genes), if they are `log1p` values.

    patterns: (n, genes), directions that have none of the contrast's noise. With None, only genes are tested.
    """
    values, r = contrast.values, len(contrast.values) - 2
    slopes = np.r_[r - 1, -np.ones(r), 1][:, None] * np.ones(values.shape)
    scales = [(np.sum(slopes * values, axis=0), slopes)]
    if denoised is not None:
        expected, bent = _in_log_rates(denoised, np.sqrt(contrast.errors[:-1].sum(axis=0)))
        bent = np.vstack([bent, slopes[-1]])
        residual = values[-1] - expected + np.sum(bent[:-1] * (values[:-1] - denoised), axis=0)
        # Fold changes that multiply change the total too, by which all rates are then divided.
        depth, weights = -np.expm1(-expected), 1 / np.sum(bent**2 * contrast.errors, axis=0)
        residual -= depth * (depth * weights @ residual) / (depth * weights @ depth + 1e-30)
        scales += [(residual, bent), ((residual + scales[0][0]) / 2, (bent + slopes) / 2)]
    t = np.array([residual / np.sqrt(np.sum(each**2 * contrast.widest, axis=0)) for residual, each in scales])
    least = np.where(t.min(axis=0) > 0, t.min(axis=0), np.minimum(t.max(axis=0), 0))
    q_value = q_values(two_sided(from_student(least, 1 / contrast.doubt)))
    dense = [[] if patterns is None else _by_directions(contrast, *scale, patterns) for scale in scales]
    tests = np.array([[*simes(q_value[None]), *each] for each in dense])
    return Departure(q_value, float(tests[0, 0]), float(simes(q_values(tests)).max()))


def _in_log_rates(means: Matrix, pseudo: Vector) -> tuple[Vector, Matrix]:
    """The mean at which the members' fold changes multiply, and minus its slopes on the rows of `means`.

    pseudo: added to each rate, since a fold change from a rate that is within its error of zero says nothing.
    """
    means = means.clip(0, 30)
    rates, powers = np.expm1(means) + pseudo, np.r_[2 - len(means), np.ones(len(means) - 1)][:, None]
    rate = np.prod(rates**powers, axis=0)
    expected = np.log1p(np.maximum(rate - pseudo, 0))
    return expected, -powers * rate / rates * np.exp(means - expected)


def _by_directions(contrast: Contrast, residual: Vector, slopes: Matrix, patterns: Matrix) -> list[float]:
    """The p-values of Wald tests along the members' own changes, and along the `patterns`.

    Each mean less its regression on the residual is independent of it, and so can choose a direction.
    """
    errors = contrast.errors
    variance = np.sum(slopes**2 * errors, axis=0)
    apart = contrast.values - slopes * errors * residual / variance
    changes, noise = apart[1:-1] - apart[0], errors[1:-1] + errors[0]
    own = changes * np.maximum(1 - CLEAR_Z**2 * noise / (changes**2 + 1e-300), 0) / variance
    found = []
    for directions in (own, patterns):
        directions = directions[directions.any(axis=1)]
        if len(directions):
            directions = directions / np.sqrt(directions**2 @ variance)[:, None]
            spectrum, axes = np.linalg.eigh(contrast.covariance(directions, slopes))
            kept = spectrum > 1e-6
            squares = (directions @ residual @ axes[:, kept]) ** 2 / spectrum[kept]
            found.append(fdtrc(kept.sum(), contrast.freedom, squares.mean()))
        else:
            found.append(np.nan)
    return found
