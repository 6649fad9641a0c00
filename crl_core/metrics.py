"""How close recovered latents and graphs are to the truth (Varici et al., Section 7)."""

import numpy as np
from scipy.optimize import linear_sum_assignment

from crl_core.arrays import Index, Mask, Matrix, Vector
from crl_core.environments import as_numbers
from crl_core.errors import InputError


def match_latents(truth: Matrix, estimate: Matrix) -> tuple[Index, Index, Vector]:
    """The best one-to-one matching: columns of `truth`, their partners, and the absolute correlations.

    truth: (cells, n). estimate: (cells, k). Each result has min(n, k) entries.
    A constant column correlates with nothing.
    """
    n = truth.shape[1]
    with np.errstate(invalid="ignore", divide="ignore"):
        correlations = np.nan_to_num(np.abs(np.corrcoef(truth, estimate, rowvar=False)[:n, n:]))
    rows, columns = linear_sum_assignment(correlations, maximize=True)
    return rows, columns, correlations[rows, columns]


def mcc(truth: Matrix, estimate: Matrix) -> float:
    """The mean absolute correlation after the best matching. A true latent left unmatched counts as 0."""
    truth, estimate = as_numbers(truth, "true latents"), as_numbers(estimate, "estimated latents")
    if (truth.ndim, estimate.ndim) != (2, 2) or len(truth) != len(estimate):
        raise InputError(
            f"The latents have shapes {truth.shape} and {estimate.shape}. "
            "Give both with a row for each sample and a column for each latent."
        )
    return float(match_latents(truth, estimate)[2].sum() / truth.shape[1])


def shd(truth: Mask, estimate: Mask) -> int:
    """The structural Hamming distance: pairs of nodes that differ, so a reversed edge counts once."""
    truth, estimate = np.asarray(truth, dtype=bool), np.asarray(estimate, dtype=bool)
    if truth.ndim != 2 or not truth.shape == truth.T.shape == estimate.shape:
        raise InputError(
            f"The graphs have shapes {truth.shape} and {estimate.shape}. Give square matrices of one size."
        )
    differs = truth != estimate
    return int(np.triu(differs | differs.T).sum())


def scale_error(transform: Matrix) -> float:
    """l_scale (equation 104): the spectral norm of H G - I, the rows of H G scaled to a unit diagonal."""
    return float(np.linalg.norm(transform / np.diag(transform)[:, None] - np.eye(len(transform)), ord=2))


def mixing_error(transform: Matrix, allowed: Mask) -> float:
    """The spectral norm of the forbidden part of H G, with its rows scaled to unit length.

    allowed[j, i]: latent i may hold some of true variable j. With the graph this is l_pa (equation 105),
    and with the surrounding parents l_sur (106).
    """
    forbidden = ~(np.eye(len(transform), dtype=bool) | allowed.T)
    return float(np.linalg.norm(forbidden * transform / np.linalg.norm(transform, axis=1)[:, None], ord=2))


def latent_error(truth: Matrix, transform: Matrix) -> float:
    """l_norm = |Z - Z_hat| / |Z| (equation 113), each estimated latent at its least-squares scale."""
    estimate = truth @ transform.T
    estimate *= (estimate * truth).sum(axis=0) / (estimate**2).sum(axis=0)
    return float(np.linalg.norm(truth - estimate) / np.linalg.norm(truth))
