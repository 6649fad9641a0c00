"""Whether a perturbation acts differently between contexts.

It acts alike if every gene has one fold change in all of them. To be significant in one context and not in
another is no evidence against that.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import fdtrc

from crl_core.arrays import Index, Matrix, Stack, Vector
from crl_core.effects.tables import Contrasts, simes
from crl_core.inference.rates import q_values
from crl_core.tables import row_blocks


@dataclass(frozen=True)
class Differences:
    """An entry for each of the `perturbations`. NaN marks one that was tested in fewer than two contexts."""

    perturbations: list[str]
    effect: Vector  # the length, over the `genes`, of the gaps between their highest and lowest change
    q_value: Vector
    genes: list[Index]  # those that differ, the clearest first; none unless the perturbation does


def compare_contexts(
    contexts: Sequence[Contrasts], names: list[str], n_genes: int, fdr: float
) -> Differences:
    """Welch's test for each gene, joined by Simes's rule."""
    places = [{name: place for place, name in enumerate(each.perturbations)} for each in contexts]
    p_value, effect, genes = np.full(len(names), np.nan), np.zeros(len(names)), []
    for part in row_blocks((len(names), n_genes, len(contexts))):
        change, error, doubt = tables = np.full((3, len(contexts), len(names[part]), n_genes), np.nan)
        for number, (context, place) in enumerate(zip(contexts, places, strict=True)):
            rows = np.array([place.get(name, -1) for name in names[part]])
            if (rows >= 0).any():
                found = context.genes(rows[rows >= 0])
                tables[:, number, rows >= 0] = found.change, found.error, found.doubt
        q = q_values(p := welch(change, error, doubt))
        gaps = np.fmax.reduce(change) - np.fmin.reduce(change)
        p_value[part], effect[part] = simes(q), np.sqrt(np.sum(gaps**2, axis=1, where=q <= fdr))
        genes += [
            np.argsort(own, kind="stable")[:count]
            for own, count in zip(p, np.sum(q <= fdr, axis=1), strict=True)
        ]
    q_value = q_values(p_value)
    differs = q_value <= fdr
    effect = np.where(np.isnan(q_value), np.nan, effect * differs)
    return Differences(
        names, effect, q_value, [each[: len(each) * keep] for each, keep in zip(genes, differs, strict=True)]
    )


def welch(estimates: Stack, errors: Stack, doubts: Stack) -> Matrix:
    """The p-value that estimates along the first axis are of one value (Welch 1951). NaN marks a missing one.

    doubts: one over each error's degrees of freedom.
    """
    weights, estimates = np.nan_to_num(errors**-2.0), np.nan_to_num(estimates)
    k = np.sum(weights > 0, axis=0)
    k, shares = np.where(k > 1, k, np.nan), weights / np.maximum(weights.sum(axis=0), np.finfo(float).tiny)
    spread = np.sum(weights * (estimates - np.sum(shares * estimates, axis=0)) ** 2, axis=0) / (k - 1)
    doubt = np.sum((1 - shares) ** 2 * np.nan_to_num(doubts) * (weights > 0), axis=0) / (k**2 - 1) + 1e-12
    return fdtrc(k - 1, 1 / (3 * doubt), spread / (1 + 2 * (k - 2) * doubt))
