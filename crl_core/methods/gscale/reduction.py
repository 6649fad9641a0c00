"""The fixed first step of an encoder: few white coordinates, behind an arctanh where the data show one."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.spatial import KDTree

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
# Curvature is looked for in so many patches of neighbours among so many samples.
PATCHES, NEIGHBOURS_PER_NODE, CURVATURE_SAMPLES = 200, 5, 20_000
# A patch is thin if its next direction has this share of the last one's spread. In a solid it is near 0.8.
THIN = 0.5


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

    def pull_back(self, x: Matrix, difference: Matrix) -> Matrix:
        """A score difference (cells, d) of the observations x, as one (cells, k) of y (Lemma 2)."""
        return (difference * slope(x) if self.squashed else difference) @ self.axes.T


@dataclass(frozen=True)
class Reduced:
    """data: the samples as given. located: the same in the coordinates of their `reduction`."""

    data: Environments
    reduction: Reduction
    located: Environments

    @classmethod
    def of(cls, data: Environments, squashed: bool | None) -> "Reduced":
        """By `find_reduction`. The samples' noise has no one covariance behind an arctanh."""
        reduction = find_reduction(data, squashed)
        rows = np.linalg.pinv(reduction.axes).T
        noise = None if reduction.squashed or data.noise is None else data.noise.project(rows)
        return cls(data, reduction, replace(data, values=reduction(data.values), noise=noise, image=None))

    @cached_property
    def curved(self) -> bool:
        """Whether the samples have more directions than nodes only because they lie on a curved surface.

        Seen from close by, such a surface is flat: near neighbours span just the nodes' directions.
        """
        n, axes, rng = self.data.nodes, self.reduction.axes, np.random.default_rng(0)
        if len(axes) == n:
            return False
        points = self.located.values[rng.permutation(len(self.data.values))[:CURVATURE_SAMPLES]]
        points = points @ np.linalg.cholesky(axes @ axes.T)
        neighbours = min(NEIGHBOURS_PER_NODE * (n + 1), len(points))
        near = points[KDTree(points).query(points[:PATCHES], neighbours)[1]]
        spreads = np.linalg.svdvals(near - near.mean(axis=1, keepdims=True))
        return bool(np.median(spreads[:, n] / spreads[:, n - 1].clip(min=np.finfo(float).tiny)) < THIN)

    @property
    def telling_axes(self) -> Matrix:
        """All coordinates or, on a curved surface, the leading n.

        The others hold its curvature. A latent's square is among them, and would be taken for the latent.
        """
        rank = len(self.reduction.axes)
        return np.eye(self.data.nodes if self.curved else rank, rank)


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
