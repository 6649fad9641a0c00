"""Learning from measured combinations what the singles alone get wrong, and by how much they still miss."""

from dataclasses import replace
from itertools import compress

import numpy as np
from scipy.special import ndtri

from crl_core.arrays import Matrix
from crl_core.combinations.corrections import Correction, Sets, kernel, losses
from crl_core.combinations.denoising import Singles
from crl_core.combinations.forecasts import LEVEL, SURPRISE, Forecast
from crl_core.combinations.means import Means

# Leave-one-out chooses among these. The last is as good as learning nothing.
RIDGES = np.r_[2.0 ** np.arange(-3, 7), 1e6]
# With fewer, leave-one-out is a coin toss.
FEWEST_COMBINATIONS = 5
# What the singles alone say counts as this many measured combinations.
PRIOR_COMBINATIONS = 1
FOLDS = 10


def learn(singles: Singles, combinations: Sets, found: Forecast, measured: Means) -> Correction:
    """found: from the singles alone. A gain and a saturation come first, then kernel ridge regression."""
    count, residuals = len(combinations), measured.values - found.means
    terms = np.array([found.means - singles.control, losses(singles, combinations)])
    # Errors are scored by their length, so one wild combination must not count by its square.
    weights = 1 / (np.linalg.norm(residuals, axis=1) + 1e-30)
    gram = np.einsum("icg,jcg,c->ij", terms, terms, weights)
    gram += np.diag(np.diag(gram) * PRIOR_COMBINATIONS / count + 1e-30)
    gain, saturation = slopes = np.linalg.solve(gram, np.einsum("icg,cg,c->i", terms, residuals, weights))
    rest, alike = residuals - np.tensordot(slopes, terms, 1), kernel(singles, combinations, combinations)

    (spectrum, axes), inner = np.linalg.eigh(alike), rest @ rest.T

    def left_out(inverse: Matrix) -> float:
        """The mean length of the combinations' misses, had each been left out."""
        return float(np.mean(np.sqrt(np.abs(np.sum(inverse @ inner * inverse, axis=1))) / np.diag(inverse)))

    best = min((axes / (spectrum + ridge) @ axes.T for ridge in RIDGES), key=left_out)
    coefficients = best @ rest
    surprise = _surprise(singles, found, measured, coefficients / np.diag(best)[:, None])
    members = list(map(list, combinations))
    return Correction(members, float(gain), coefficients.astype(np.float32), float(saturation), surprise)


def cross_validate(
    singles: Singles, combinations: Sets, found: Forecast, measured: Means, rng: np.random.Generator
) -> Forecast:
    """Each combination's mean and interval from a fit that never saw it."""
    fold = rng.permutation(len(combinations)) % FOLDS
    means, doubts = found.means.copy(), found.doubts.copy()
    for number in np.unique(fold):
        seen, unseen = np.flatnonzero(fold != number), np.flatnonzero(fold == number)
        fitted = learn(
            singles, [*compress(combinations, fold != number)], found.take(seen), measured.take(seen)
        )
        part = found.take(unseen).corrected(fitted, singles, [*compress(combinations, fold == number)])
        means[unseen], doubts[unseen] = part.means, part.doubts
    return replace(found, means=means, doubts=doubts)


def _surprise(singles: Singles, found: Forecast, measured: Means, misses: Matrix) -> float:
    """The least at which the intervals cover their share of the `misses`, which have noise of their own.

    Where that noise is unknown it counts as surprise.
    """
    noise = measured.errors(singles.gene_noise)
    beyond = misses**2 / ndtri((1 + LEVEL) / 2) ** 2 - found.noise - (0 if noise is None else noise)
    exposed = found.exposure > 0
    needed = np.quantile(beyond[exposed] / found.exposure[exposed], LEVEL) if exposed.any() else 0
    share = PRIOR_COMBINATIONS / (len(misses) + PRIOR_COMBINATIONS)
    return float(np.sqrt(share * SURPRISE**2 + (1 - share) * max(needed, 0)))
