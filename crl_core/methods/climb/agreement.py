"""How far fits from different starts and resamples agree.

Agreement is needed for trust, and is not enough: fits that share a bias agree on the wrong answer.
"""

from dataclasses import dataclass, replace

import numpy as np

from crl_core.arrays import Mask, Matrix, Vector
from crl_core.environments import Environments
from crl_core.fits import Fit, FitOptions
from crl_core.methods.climb import method
from crl_core.metrics import match_latents, mcc
from crl_core.neural.training import Checkpoints, Training


@dataclass(frozen=True)
class Agreement:
    """A second fit beside a first, in the first's numbering.

    factors, noise: (n,), absolute correlations with the matching ones. edges: (n, n), those that it calls.
    latents: the MCC of factors and style together, which is the paper's figure between runs.
    """

    factors: Vector
    noise: Vector
    edges: Mask
    latents: float


@dataclass(frozen=True)
class _Prefixed:
    """Checkpoints that keep one refit's phases apart from another's."""

    checkpoints: Checkpoints
    prefix: str

    def save(self, name: str, state: bytes) -> None:
        self.checkpoints.save(self.prefix + name, state)

    def load(self, name: str) -> bytes | None:
        return self.checkpoints.load(self.prefix + name)


def resampled(data: Environments, training: Training, number: int) -> tuple[Environments, Training]:
    """The data and the seed of refit `number`.

    Each environment is resampled with replacement, and repeats are dropped: a row that was both trained on
    and held out would spoil the validation. About 63% of the rows remain.
    """
    rng = np.random.default_rng([training.seed, number, 1])
    groups = (np.flatnonzero(data.environment == m) for m in range(len(data.node) + 1))
    rows = np.unique(np.concatenate([rng.choice(group, len(group)) for group in groups]))
    kept = None if training.checkpoints is None else _Prefixed(training.checkpoints, f"refit-{number}-")
    return data.take(rows), replace(training, seed=int(rng.integers(2**31)), checkpoints=kept)


def refit(data: Environments, options: FitOptions, training: Training, number: int) -> Fit:
    """CLIMB from another start, on a resample. Each `number` gives other ones."""
    sample, training = resampled(data, training, number)
    return method.fit_checked(sample, replace(options, seed=training.seed), training)


def agreement(first: Fit, second: Fit, values: Matrix) -> Agreement:
    """Compare two fits on the same observations (rows, d)."""
    assert first.network and second.network
    n, networks = len(first.edges), (first.network, second.network)
    latents, noises = ([network.call(part, values) for network in networks] for part in ("embed", "noise"))
    _, partners, correlations = match_latents(latents[0][:, :n], latents[1][:, :n])
    noise = np.abs(np.nan_to_num(np.corrcoef(noises[0], noises[1], rowvar=False)[np.arange(n), n + partners]))
    return Agreement(correlations, noise, second.edges[np.ix_(partners, partners)], mcc(*latents))
