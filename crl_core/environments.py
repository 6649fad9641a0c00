"""Samples grouped by environment: the input of every score estimator and fitting method."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from crl_core.arrays import Index, Mask, Matrix, Stack, Vector
from crl_core.errors import InputError


@dataclass(frozen=True)
class Moments:
    """Counts (m + 1,), means (m + 1, d) and covariances (m + 1, d, d); the observational ones first."""

    counts: Vector
    means: Matrix
    covariances: Stack

    def project(self, rows: Matrix) -> Moments:
        """The moments of `rows @ x`. rows: (k, d)."""
        return Moments(self.counts, self.means @ rows.T, rows @ self.covariances @ rows.T)

    def pool(self, chosen: Index) -> tuple[float, Vector, Matrix]:
        """Count, mean and covariance of the chosen environments' samples taken together."""
        count = float(self.counts[chosen].sum())
        shares = self.counts[chosen] / count
        mean = shares @ self.means[chosen]
        offsets = self.means[chosen] - mean
        return count, mean, np.tensordot(shares, self.covariances[chosen], 1) + (offsets.T * shares) @ offsets


@dataclass(frozen=True)
class Noise:
    """Covariances of the measurement error, which grows where a perturbation lowers counts."""

    control: Matrix  # (k, k)
    extra: Stack  # (programs, k, k): a program's cells, escapers included, minus the controls

    @classmethod
    def uniform(cls, covariance: Matrix, programs: int) -> Noise:
        """The same error in every cell."""
        return cls(covariance, np.zeros((programs, *covariance.shape)))

    def project(self, rows: Matrix) -> Noise:
        return Noise(rows @ self.control @ rows.T, rows @ self.extra @ rows.T)

    def of(self, programs: Mask) -> Noise:
        return Noise(self.control, self.extra[programs])

    def leading(self, k: int) -> Noise:
        """That of the first k coordinates."""
        return Noise(self.control[:k, :k], self.extra[:, :k, :k])


@dataclass(frozen=True)
class Environments:
    """One observational environment and m interventional ones, each acting on one of n nodes.

    values: (cells, d).
    environment: (cells,), 0 for observational samples, else 1..m. Only GSCALE-I can do without the former.
    node: (m,), the node in 0..n-1 that each interventional environment acts on; several may share one.
    noise: the measurement error, where it is known; its covariance (d, d) will do.
    batch: (cells,), batch codes, where there are batches.
    image: (height, width, channels), if each row is a picture in that order, with values from 0 to 1.
    units: (cells, kinds), codes of what cells share by chance, such as a guide or a well; -1 for none.
    spare: (cells, more), further columns that a fit leaves out and its checks add. `noise` covers them too.
    node_names, environment_names: (n,) and (m,), for the fit's warnings.
    """

    values: Matrix
    environment: Index
    node: Index
    noise: Noise | None = None
    batch: Index | None = None
    image: tuple[int, int, int] | None = None
    units: Index | None = None
    spare: Matrix | None = None
    node_names: list[str] | None = None
    environment_names: list[str] | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "values", as_numbers(self.values, "values"))
        object.__setattr__(self, "environment", _as_labels(self.environment, "environments"))
        object.__setattr__(self, "node", _as_labels(self.node, "nodes"))
        if self.values.ndim != 2 or not self.values.size or self.environment.shape != self.values.shape[:1]:
            raise InputError(
                f"The values have shape {self.values.shape} and the environments {self.environment.shape}. "
                "Give one row of values and one environment for each sample."
            )
        if self.units is not None:
            object.__setattr__(self, "units", _as_columns(self.units, len(self.values)))
        if self.image is not None and (len(self.image) != 3 or np.prod(self.image) != self.values.shape[1]):
            raise InputError(
                f"Rows of {self.values.shape[1]} values are not pictures whose height, width and channels "
                f"are {self.image}."
            )
        if not np.array_equal(np.union1d(self.environment, 0), np.arange(len(self.node) + 1)):
            raise InputError(
                f"The environments must be numbered 0 (observational) to {len(self.node)}, "
                "each intervention with samples."
            )
        if not np.array_equal(np.unique(self.node), np.arange(self.nodes)):
            raise InputError("The nodes must be numbered from 0 without gaps, each with an environment.")
        if self.noise is not None and not isinstance(self.noise, Noise):
            covariance, columns = as_numbers(self.noise, "noise's entries"), self.values.shape[1]
            if covariance.shape != (columns, columns):
                raise InputError(f"The noise has shape {covariance.shape}. Give {columns} rows and columns.")
            object.__setattr__(self, "noise", Noise.uniform(covariance, self.nodes))

    @property
    def nodes(self) -> int:
        """n, the number of nodes that are intervened on."""
        return int(self.node.max(initial=-1)) + 1

    @property
    def counts(self) -> Index:
        """The number of samples in each environment, (m + 1,)."""
        return np.bincount(self.environment)

    @property
    def present(self) -> Index:
        """The environments that have samples: all, or all but the observational one."""
        return np.flatnonzero(self.counts)

    @property
    def leaders(self) -> Index:
        """Each node's first environment, which in a screen is its strongest perturbation. Returns (n,)."""
        return np.unique(self.node, return_index=True)[1] + 1

    def names(self) -> tuple[np.ndarray, np.ndarray]:
        """Those of the nodes and of environments 1..m, or else their numbers."""
        nodes = self.node_names or [f"node {i}" for i in range(self.nodes)]
        environments = self.environment_names or [f"environment {m + 1}" for m in range(len(self.node))]
        return np.array(nodes, object), np.array(environments, object)

    def referenced(self) -> Environments:
        """The same samples, but if none is observational the first environment takes that place."""
        if self.counts[0]:
            return self
        return replace(self, environment=self.environment - 1, node=np.arange(len(self.node) - 1))

    def samples(self, environment: int | np.integer) -> Matrix:
        """The rows of one environment."""
        return np.asarray(self.values[self.environment == environment], dtype=float)

    def take(self, rows: Index) -> Environments:
        """The given rows, which may repeat, as a resample does."""
        columns = {name: getattr(self, name) for name in ("values", "environment", "batch", "units", "spare")}
        return replace(self, **{name: held[rows] for name, held in columns.items() if held is not None})

    def capped(self, limit: int, rng: np.random.Generator) -> Environments:
        """At most `limit` random samples of each environment."""
        groups = (np.flatnonzero(self.environment == m) for m in range(len(self.node) + 1))
        return self.take(np.concatenate([rng.permutation(rows)[:limit] for rows in groups]))

    def project(self, rows: Matrix) -> Environments:
        """The same samples as `rows @ x`. rows: (k, d)."""
        noise = self.noise and self.noise.leading(rows.shape[1]).project(rows)
        return replace(self, values=self.values @ rows.T, noise=noise, image=None, spare=None)

    def moments(self) -> Moments:
        """Each environment's count, mean and maximum-likelihood covariance."""
        means, covariances = [], []
        for m in range(len(self.node) + 1):
            samples = self.samples(m)
            means.append(samples.mean(axis=0))
            samples -= means[-1]
            covariances.append(samples.T @ samples / len(samples))
        return Moments(self.counts.astype(float), np.array(means), np.array(covariances))


def as_numbers(values: ArrayLike, name: str) -> Matrix:
    """A user's array, table or nested list as a finite array of floats. One of float32 is not copied."""
    try:
        array = np.asarray(values)
        array = array if array.dtype == np.float32 else array.astype(float, copy=False)
    except (TypeError, ValueError) as error:
        raise InputError(f"The {name} must be a dense array of numbers, with rows of one length.") from error
    if not np.isfinite(array).all():
        raise InputError(f"The {name} hold NaN or infinity. Remove or impute those entries.")
    return array


def _as_labels(labels: ArrayLike, name: str) -> Index:
    numbers = as_numbers(labels, name)
    if numbers.ndim != 1 or (numbers % 1).any():
        raise InputError(f"The {name} must be one list of whole numbers.")
    return numbers.astype(int)


def _as_columns(units: Index, samples: int) -> Index:
    """A single kind of unit may come as a vector."""
    codes = np.asarray(units)
    if codes.ndim > 2 or codes.shape[:1] != (samples,):
        raise InputError(
            f"The units have shape {codes.shape} for {samples} samples. Give a row for each sample and a "
            "column for each kind of unit."
        )
    return codes[:, None] if codes.ndim == 1 else codes
