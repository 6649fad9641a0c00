"""Which programs of two screens are the same, by how they move the genes."""

from dataclasses import dataclass

import numpy as np
from scipy.special import betainc

from crl_core.arrays import Index, Mask, Matrix
from crl_core.inference.rates import q_values

# The cosines at which one run keeps two groups in a program, and at which a member still fits its program.
ALIKE, FITTING = 0.75, 0.5


@dataclass(frozen=True)
class Matches:
    """The matrices are (first's programs, second's programs)."""

    similarity: Matrix  # the cosine of the loadings
    q_value: Matrix  # against a cosine by chance
    by_genes: Mask  # they are alike whoever their members are
    pairs: Index  # (matches, 2), the most similar first, with each program at most once
    parts: Index  # (matches, 2): a program that is left over, with one that has a better match


def match_programs(
    first: Matrix, second: Matrix, shared: Mask, own_only: Mask, aimed: tuple[Mask, Mask], fdr: float
) -> Matches:
    """first, second: (genes, programs), the loadings on the same genes.

    shared: two programs have a perturbation in common. That is evidence apart from the loadings, so they
    need only fit each other. own_only: both are no more than their own gene, and their other loadings noise.
    aimed: each side's loadings on its members' own genes. A common member moves its own whatever follows from
    that, so they show no fit.
    """
    similarity = np.clip(_unit(first).T @ _unit(second), -1, 1)
    q_value = q_values(by_chance(first, second).ravel()).reshape(similarity.shape)
    by_genes = (np.abs(similarity) >= ALIKE) & (q_value <= fdr)
    fit = np.abs(_unit(first * ~aimed[0]).T @ _unit(second * ~aimed[1])) >= FITTING
    found = np.argwhere(by_genes | (shared & (own_only | fit)))
    found = found[np.argsort(-np.abs(similarity[*found.T]), kind="stable")]
    taken = np.zeros(first.shape[1], bool), np.zeros(second.shape[1], bool)
    kinds: list[Index] = []
    for free in (2, 1):
        chosen = []
        for one, other in found:
            if 2 - int(taken[0][one]) - int(taken[1][other]) == free:
                chosen.append((one, other))
                taken[0][one] = taken[1][other] = True
        kinds.append(np.array(chosen, int).reshape(-1, 2))
    return Matches(similarity, q_value, by_genes, *kinds)


def by_chance(first: Matrix, second: Matrix) -> Matrix:
    """The p-values of the programs' cosines, had each gene's sign been a toss of a coin.

    Square roots keep one gene from deciding. The cosine is taken as that of random directions, in as many
    dimensions as give it the same variance, so programs that meet in one gene alone have a p-value of 1.
    """
    a, b = (_unit(np.sign(each) * np.sqrt(np.abs(each))) for each in (first, second))
    dimensions = 1 / np.maximum((a**2).T @ b**2, 1 / len(a))
    p_value = betainc(np.maximum(dimensions - 1, 1e-9) / 2, 0.5, np.clip(1 - (a.T @ b) ** 2, 1e-9, 1))
    return np.asarray(p_value)


def _unit(loadings: Matrix) -> Matrix:
    return loadings / np.maximum(np.linalg.norm(loadings, axis=0), np.finfo(float).tiny)
