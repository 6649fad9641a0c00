"""The fixed first step of an encoder: few white coordinates, behind an arctanh where the data show one."""

from dataclasses import dataclass, replace

import numpy as np

from crl_core.arrays import Matrix, Vector
from crl_core.environments import Environments
from crl_core.errors import InputError
from crl_core.linalg import spanned_axes
from crl_core.preprocessing.squashing import EDGE, FLAT, slope, unsquash

# The leading principal axes that are kept, unless there are more nodes.
MOST_AXES = 64
# The axes are found from about this many samples, and from at least this many for each column.
AXIS_SAMPLES, SAMPLES_PER_COLUMN = 20_000, 5
# Rounding to float32 leaves a deviation of less than this behind an unsaturated tanh.
ROUNDING = 2.0**-24 / FLAT


@dataclass(frozen=True)
class Reduction:
    """Coordinates y with x = centre + y axes, or with x = tanh of that if `squashed`. axes: (k, d)."""

    centre: Vector
    axes: Matrix
    squashed: bool

    def __call__(self, x: Matrix) -> Matrix:
        if self.squashed:
            return unsquash(x, self.axes, self.centre)
        return (x - self.centre) @ np.linalg.pinv(self.axes)

    def locate(self, data: Environments) -> Environments:
        """The same samples in these coordinates. Their noise has no one covariance behind an arctanh."""
        rows = np.linalg.pinv(self.axes).T
        noise = None if self.squashed or data.noise is None else data.noise.project(rows)
        return replace(data, values=self(data.values), noise=noise, image=None)

    def pull_back(self, x: Matrix, difference: Matrix) -> Matrix:
        """A score difference (cells, d) of the observations x, as one (cells, k) of y (Lemma 2)."""
        return (difference * slope(x) if self.squashed else difference) @ self.axes.T


def find_reduction(data: Environments, squashed: bool | None) -> Reduction:
    """The reduction that is white over all samples. If `squashed` is None, the data decide on the arctanh.

    It is taken if it leaves fewer dimensions, or as many and environments that are nearer to Gaussian.
    """
    bounded = max(data.values.max(), -data.values.min()) <= 1
    if squashed and not bounded:
        raise InputError("The tanh encoder needs values from -1 to 1. Use mlp, or let the data decide.")
    size = max(AXIS_SAMPLES, SAMPLES_PER_COLUMN * data.values.shape[1]) // len(data.present)
    few = data.capped(size, np.random.default_rng(0))
    values = few.values.astype(float)
    reduction = _spanning(values, False)
    if bounded and len(reduction.axes) and squashed is not False:
        precise = _unsaturated(values)
        bent = _spanning(np.arctanh(precise), True)
        # Leaving out rows, and tiny axes, can lose a dimension too. That must not count for the arctanh.
        fewer = len(bent.axes) < min(len(reduction.axes), len(_spanning(precise, True).axes))
        same = len(bent.axes) == len(reduction.axes) == values.shape[1]
        if squashed or (data.nodes <= len(bent.axes) and (fewer or (same and _straightens(few)))):
            reduction = bent
    if len(reduction.axes) < data.nodes:
        raise InputError(
            f"The samples vary in only {len(reduction.axes)} directions, too few for {data.nodes} latent "
            "variables. Group the perturbations into fewer programs, or measure more columns."
        )
    reduction = replace(reduction, axes=reduction.axes[: max(MOST_AXES, data.nodes)])
    y = reduction(values)
    root = np.linalg.cholesky(np.atleast_2d(np.cov(y, rowvar=False)))
    centre = reduction.centre + y.mean(axis=0) @ reduction.axes
    return replace(reduction, centre=centre, axes=root.T @ reduction.axes)


def _spanning(units: Matrix, squashed: bool) -> Reduction:
    axes, deviations = spanned_axes(np.atleast_2d(np.cov(units, rowvar=False)))
    return Reduction(units.mean(axis=0), axes[deviations > ROUNDING * squashed], squashed)


def _unsaturated(x: Matrix) -> Matrix:
    """The rows whose arctanh is precise, or as many of the least saturated as a covariance needs."""
    flattest = slope(np.abs(x).max(axis=1))
    rows = np.argsort(-flattest)[: max((flattest > FLAT).sum(), SAMPLES_PER_COLUMN * x.shape[1])]
    return x[rows].clip(-EDGE, EDGE)


def _straightens(data: Environments) -> bool:
    """Whether Gaussian environments are likelier behind an arctanh than without one."""
    gain = 0.0
    for m in data.present:
        x = data.samples(m).clip(-EDGE, EDGE)
        plain, bent = (np.linalg.slogdet(np.atleast_2d(np.cov(u.T)))[1] for u in (x, np.arctanh(x)))
        if np.isfinite([plain, bent]).all():
            gain += len(x) * (plain - bent) / 2 - np.log(slope(x)).sum()
    return gain > 0
