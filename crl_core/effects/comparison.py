"""Whether a perturbation does the same in two screens, from nothing but their tables of effects.

Two claims are tested, each against the other's ground. A response *differs* if some genes change in one
screen by more than `TOLERATED` times what they do in the other, or the other way. It is *the same* if, over
the genes that either screen finds changed, the gap between the two is under `MARGIN` of their mean.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from crl_core import progress
from crl_core.arrays import Index, Mask, Matrix, Vector
from crl_core.effects.paired import CHANGED, FEWEST_PROBES, Design, Pair, Side, as_probes
from crl_core.effects.tables import simes, two_sided
from crl_core.inference.rates import q_values
from crl_core.preprocessing.units import normal_scores
from crl_core.tables import row_blocks

# More probes from a screen would change no test.
MOST_PROBES = 100
# The degrees of freedom that are tried, and the q-values that tell between them.
FREEDOMS, TELLING = (1e4, 100, 48, 24, 16, 12, 8, 6, 4, 3, 2, 1), (1e-6, 0.2)


@dataclass(frozen=True)
class Agreement:
    """An entry for each perturbation, with NaN for what could not be had."""

    correlation: Vector
    strength: Vector  # the length of the second's response over that of the first's
    q_value: Vector  # against "they are the same"
    same_q_value: Vector  # against "they are the margin apart, or more"
    n_changed: Index  # the genes that the claim of sameness is about
    only_own: Mask  # and the one such gene is the targeted one
    genes: list[Index]  # those that differ, the clearest first; none unless the perturbation does
    differs: Mask
    same: Mask


def compare_effects(
    read: Callable[[Index], tuple[Side, Side]],
    n_genes: int,
    own_gene: Index,
    quiet: Mask,
    design: Design,
    fdr: float,
) -> Agreement:
    """read: from the places of some perturbations to their effects in the two screens, on the same genes.

    own_gene: of each perturbation, or -1. quiet: (2, perturbations), tested in a screen and not active.
    """
    n = len(own_gene)
    probes = _probes(lambda rows: Pair.of(*read(rows), own_gene[rows], design), quiet)
    correlation, strength, p_differs, p_same = np.full((4, n), np.nan)
    n_changed, only_own, genes = np.zeros(n, int), np.zeros(n, bool), []
    for part in row_blocks((n, n_genes, 2)):
        pair = Pair.of(*read(np.r_[part]), own_gene[part], design)
        changed, only_own[part] = pair.changed()
        correlation[part], n_changed[part] = pair.correlation(changed, only_own[part]), changed.sum(axis=1)
        q = q_values(two_sided(z := pair.scores()))
        if design.tested:
            tests = simes(q), pair.along_the_response(probes), pair.spread_thinly(z, probes)
            p_differs[part] = np.minimum(len(tests) * np.fmin.reduce(tests), 1)
            p_same[part], strength[part] = pair.equivalence(changed, probes), pair.strength(changed)
        for own, called in zip(z, q <= fdr, strict=True):
            genes.append(np.flatnonzero(called)[np.argsort(-np.abs(own[called]), kind="stable")])
        progress.report("perturbations compared", part.stop, n)
    q_value, same_q_value = q_values(p_differs), q_values(p_same)
    differs = q_value <= fdr
    genes = [each[: len(each) * keep] for each, keep in zip(genes, differs, strict=True)]
    same = (same_q_value <= fdr) & ~differs
    return Agreement(correlation, strength, q_value, same_q_value, n_changed, only_own, genes, differs, same)


def _probes(pair_of: Callable[[Index], Pair], quiet: Mask) -> Matrix:
    def spread(rows: Index) -> Pair:
        return pair_of(rows[:: 1 + len(rows) // MOST_PROBES])

    probes = []
    for number in np.flatnonzero(quiet.sum(axis=1) > 1):
        pair = spread(np.flatnonzero(quiet[number]))
        side = (pair.first, pair.second)[number]
        probes.append(as_probes(side.change / side.error, pair.weight > 0))
    if sum(map(len, probes)) < 2 * FEWEST_PROBES:
        pair = spread(np.flatnonzero(~quiet.all(axis=0) | (not probes)))
        alike = simes(q_values(two_sided(pair.scores()))) > CHANGED
        probes.append(as_probes(np.subtract(*pair.standardised)[alike], pair.weight[alike] > 0))
    return np.concatenate(probes)


def fitted_freedom(change: Matrix, error: Matrix, q_value: Matrix) -> float:
    """The degrees of freedom at which Student's test of `change / error` comes nearest to a run's q-values.

    For bulk samples these are the true ones. For cells they give the ratio the tails of the run's own test.
    """
    t = change / error
    least, most = TELLING
    usable = (q_value > least) & (np.fmin(q_value, q_values(two_sided(t))) < most)

    def misfit(freedom: float) -> float:
        q = q_values(two_sided(normal_scores(t, np.ones(1), np.array(1 / freedom))))
        return float(np.nansum(np.abs(np.log(np.maximum(q[usable], 1e-300) / q_value[usable]))))

    return float(min(FREEDOMS, key=misfit))
