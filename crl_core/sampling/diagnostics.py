"""Whether chains agree, and how many independent draws they are worth (Gelman et al., 2013, chapter 11)."""

import numpy as np

from crl_core.arrays import Matrix, Stack


def r_hat(values: Stack) -> Matrix:
    """Split R-hat: the total standard deviation over that within half-chains; near 1 when they agree.

    values: (targets, chains, draws, d). Returns (targets, d).
    """
    half = values.shape[2] // 2
    within, total = _variances(np.concatenate([values[:, :, :half], values[:, :, -half:]], axis=1))
    return np.sqrt(total / within)


def effective_size(values: Stack) -> Matrix:
    """chains * draws / (1 + 2 sum of autocorrelations), summed while pairs of lags stay positive (Geyer).

    values: (targets, chains, draws, d). Returns (targets, d), at most the number of values.
    """
    return np.array([_effective_size(target) for target in values])


def _effective_size(values: Stack) -> Matrix:
    chains, draws, _ = values.shape
    # Centring on the mean of all chains makes chains that disagree count as correlated at every lag.
    spectrum = np.fft.rfft(values - values.mean(axis=(0, 1), dtype=float), n=2 * draws, axis=1)
    covariance = np.fft.irfft((np.abs(spectrum) ** 2).mean(axis=0), axis=0)[: draws - draws % 2]
    correlation = np.divide(covariance, covariance[0], out=np.ones_like(covariance), where=covariance[0] > 0)
    pairs = correlation[0::2] + correlation[1::2]
    time = 2 * (pairs * np.cumprod(pairs > 0, axis=0)).sum(axis=0) - 1
    return chains * draws / np.maximum(time, 1)


def _variances(values: Stack) -> tuple[Matrix, Matrix]:
    draws = values.shape[2]
    within = values.var(axis=2, ddof=1, dtype=float).mean(axis=1) + 1e-100
    return within, within * (draws - 1) / draws + values.mean(axis=2, dtype=float).var(axis=1, ddof=1)
