"""Whether a measured combination departs from the sum of its singles, gene by gene and as a whole.

Effects that add in log rates do not add in `log1p` values, nor the other way round. So where the values are
such, a departure must hold on both scales and halfway between them.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import fdtrc

from crl_core.arrays import Matrix, Vector
from crl_core.combinations.contrasts import Contrast
from crl_core.effects.tables import from_student, simes, two_sided
from crl_core.inference.rates import q_values

# A member's direction keeps the genes that it moves by this many standard errors.
CLEAR_Z = 2.0
# A mean of `log1p` values is only roughly that of a rate, so the gap between the scales is this uncertain.
SLACK = 0.5
DEPTH_STEPS = 4


class _Scale(NamedTuple):
    """residual: (genes,), with its `slopes` on the contrast's rows. slack: how far the scale may be off."""

    residual: Vector
    slopes: Matrix
    slack: Vector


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
    scales = [_Scale(np.sum(slopes * values, axis=0), slopes, np.zeros(values.shape[1]))]
    if denoised is not None:
        bent = _in_log_rates(contrast, denoised)
        scales += [bent, _Scale(*(np.add(*ends) / 2 for ends in zip(scales[0], bent, strict=True)))]
    t = np.array(
        [x / np.sqrt(np.sum(each**2 * contrast.widest, axis=0) + slack**2) for x, each, slack in scales]
    )
    least = np.where(t.min(axis=0) > 0, t.min(axis=0), np.minimum(t.max(axis=0), 0))
    q_value = q_values(two_sided(from_student(least, 1 / contrast.doubt)))
    dense = [[] if patterns is None else _by_directions(contrast, scale, patterns) for scale in scales]
    tests = np.array([[*simes(q_value[None]), *each] for each in dense])
    return Departure(q_value, float(tests[0, 0]), float(simes(q_values(tests)).max()))


def _in_log_rates(contrast: Contrast, denoised: Matrix) -> _Scale:
    """The members' fold changes multiply. That changes the total too, by which all rates are then divided."""
    means, measured = denoised.clip(0, 30), contrast.values[-1]
    # A fold change from a rate that is within its error of zero says nothing.
    pseudo, powers = np.sqrt(contrast.errors[:-1].sum(axis=0)), np.r_[2 - len(means), np.ones(len(means) - 1)]
    rates = np.expm1(means) + pseudo
    rate = np.prod(rates ** powers[:, None], axis=0)
    before = np.log1p(np.maximum(rate - pseudo, 0))
    for _ in range(DEPTH_STEPS):
        expected = np.log1p(np.maximum(rate - pseudo, 0))
        slopes = np.vstack([-powers[:, None] * rate / rates * np.exp(means - expected), np.ones(len(rate))])
        residual = measured - expected + np.sum(slopes[:-1] * (contrast.values[:-1] - denoised), axis=0)
        slack, depth = SLACK * np.hypot(before - powers @ means, expected - before), -np.expm1(-expected)
        weights = depth / (np.sum(slopes**2 * contrast.errors, axis=0) + slack**2)
        rate *= np.exp(np.clip(weights @ residual / (weights @ depth + 1e-30), -2, 2))
    return _Scale(residual, slopes, slack)


def _by_directions(contrast: Contrast, scale: _Scale, patterns: Matrix) -> list[float]:
    """The p-values of Wald tests along the members' own changes, and along the `patterns`.

    Each mean less its regression on the residual is independent of it, and so can choose a direction.
    """
    errors, (residual, slopes, slack) = contrast.errors, scale
    variance = np.sum(slopes**2 * errors, axis=0)
    apart = contrast.values - slopes * errors * residual / variance
    changes, noise = apart[1:-1] - apart[0], errors[1:-1] + errors[0]
    own = changes * np.maximum(1 - CLEAR_Z**2 * noise / (changes**2 + 1e-300), 0) / variance
    found = []
    for directions in (own, patterns):
        directions = directions[directions.any(axis=1)]
        if len(directions):
            directions = directions / np.sqrt(directions**2 @ variance)[:, None]
            # The scale may be off in all genes at once.
            off = np.diag((directions @ slack) ** 2 + directions**2 @ slack**2)
            spectrum, axes = np.linalg.eigh(contrast.covariance(directions, slopes) + off)
            kept = spectrum > 1e-6
            squares = (directions @ residual @ axes[:, kept]) ** 2 / spectrum[kept]
            found.append(fdtrc(kept.sum(), contrast.freedom, squares.mean()))
        else:
            found.append(np.nan)
    return found
