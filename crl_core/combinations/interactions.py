"""The genetic interaction of each measured combination: its test, its coefficients and its type.

The combination's change is regressed on its singles', as by Norman et al. (2019), here with the sampling noise
taken out of the inner products, so that an additive pair has coefficients of 1 however noisy its singles are.
"""

from dataclasses import dataclass

import numpy as np
import scipy
from scipy.special import stdtrit

from crl_core.arrays import Index, Matrix, Vector
from crl_core.combinations.departures import departure
from crl_core.combinations.measured import Contrast, Measured, contrasts
from crl_core.combinations.predictor import Predictor, interaction, plan
from crl_core.combinations.scoring import CONFIDENCE
from crl_core.inference.rates import q_values

ADDITIVE = "additive"
# Sizes within a fifth of each other are about the same.
SAME = 0.8
# Two changes are alike, and one explains another, if they share this much of their variance.
MOST = 0.5


@dataclass(frozen=True)
class Interaction:
    """One combination. q_value: NaN, and type "", if it has no gene to test.

    dominant: for epistasis, the place among the members of the one that masks the others.
    coefficients: (r, 3), each member's, with the ends of its interval at `CONFIDENCE`.
    relative: the departure's length over the sum's, or over the strongest single's if that is longer.
    genes: those that depart, the clearest first, with their `gene_q`. None unless the combination does.
    """

    q_value: float
    type: str
    dominant: int | None
    coefficients: Matrix
    relative: float
    genes: Index
    gene_q: Vector


def find_interactions(predictor: Predictor, measured: Measured, fdr: float) -> list[Interaction]:
    """The targets' own genes are left out: a gene cannot be knocked out twice, whatever the cell does."""
    singles, (patterns, each) = predictor.singles, contrasts(predictor, measured)
    # The dense tests need to know how genes vary together, and are guessed at only where nothing else is known.
    is_dense, found, p_values = predictor.responses is not None or not measured.has_errors, [], []
    for members, contrast in zip(measured.members, each, strict=True):
        if len(genes := contrast.genes) <= len(members):
            found.append(None), p_values.append(np.nan)
            continue
        denoised = singles.control[genes] + np.pad(singles.changes[list(members)][:, genes], [(1, 0), (0, 0)])
        test = departure(
            contrast, denoised if predictor.nonnegative else None, patterns.without(members)[:, genes]
        )
        p_values.append(min(2 * test.by_genes, 2 * test.by_directions, 1) if is_dense else test.by_genes)
        order = np.argsort(test.q_value, kind="stable")[: np.sum(test.q_value <= fdr)]
        found.append((*_regression(contrast), genes[order], test.q_value[order]))
    none, interactions = (np.empty(0, int), np.empty(0)), []
    for members, fit, q in zip(measured.members, found, q_values(np.array(p_values)), strict=True):
        if fit is None:
            interactions.append(Interaction(q, "", None, np.full((len(members), 3), np.nan), np.nan, *none))
            continue
        gram, coefficients, *genes = fit
        kind = classify(gram, coefficients[:, 2]) if q <= fdr else (ADDITIVE, None)
        interactions.append(
            Interaction(q, *kind, coefficients, _relative(gram), *(genes if q <= fdr else none))
        )
    return interactions


def classify(gram: Matrix, upper: Vector) -> tuple[str, int | None]:
    """The type of a combination that departs, and for epistasis the member that prevails.

    gram: the inner products of the members' changes and, last, of its own. upper: the coefficients' upper ends.
    """
    among, along, energy = gram[:-1, :-1], gram[:-1, -1], gram[-1, -1]
    sizes, size, summed = np.sqrt(np.diag(among)), np.sqrt(energy), np.sqrt(among.sum())
    if _relative(gram) < 1 - SAME:
        return ADDITIVE, None
    if along @ np.linalg.solve(among, along) < MOST * energy and size > MOST * sizes.max():
        return "neomorphic", None
    nearest, alike = int(np.argmax(along / sizes)), (among / np.outer(sizes, sizes)).min() > np.sqrt(MOST)
    masked = (np.delete(upper, nearest) < 1).all() and along[nearest] / sizes[nearest] > along.sum() / summed
    if masked and not alike and SAME * size < sizes[nearest]:
        return "epistasis", nearest
    if size > summed:
        return "synergy", None
    return "redundancy" if alike and size > SAME * sizes.max() else "suppression", None


def _relative(gram: Matrix) -> float:
    signs = np.r_[np.ones(len(gram) - 1), -1]
    return float(np.sqrt(signs @ gram @ signs / max(gram[:-1, :-1].sum(), np.diag(gram)[:-1].max())))


def _regression(contrast: Contrast) -> tuple[Matrix, Matrix]:
    """The inner products without their noise, and the coefficients with their intervals (Fuller, 1987)."""
    errors, changes = contrast.errors, contrast.values[1:] - contrast.values[0]
    # The median keeps a gene that is hardly ever seen from outweighing the others.
    weights = 1 / (errors.sum(axis=0) + np.median(errors.sum(axis=0)))
    seen, noise = changes * weights @ changes.T, np.diag(errors[1:] @ weights) + errors[0] @ weights
    # No more noise can be taken out than the quietest direction holds.
    seen += 1e-6 * noise
    share = min(scipy.linalg.eigh(seen, noise, eigvals_only=True)[0], 1) * (1 - 1 / len(weights))
    gram = seen - share * noise
    inverse = np.linalg.inv(gram[:-1, :-1])
    found = inverse @ gram[:-1, -1]
    slopes = np.r_[found.sum() - 1, -found, 1][:, None] * np.ones(len(weights))
    leak = (slopes[1:-1] * errors[1:-1] - slopes[0] * errors[0]) * weights
    covariance = inverse @ (contrast.covariance(changes[:-1] * weights, slopes) + leak @ leak.T) @ inverse
    margin = stdtrit(1 / contrast.doubt.mean(), (1 + CONFIDENCE) / 2) * np.sqrt(np.diag(covariance))
    return gram, found[:, None] + np.outer(margin, [0, -1, 1])


@dataclass(frozen=True)
class Distances:
    """A description beside the tests. One entry a combination, in the units of the prediction scale.

    departure: the L2 distance from score addition, with the sampling noise taken out where it is known.
    noise: the distance that sampling alone would give, or NaN.
    scale: the measured change along the predicted one, as a multiple of it.
    """

    departure: Vector
    noise: Vector
    scale: Vector
    kind: list[str]


def distances_from_sum(predictor: Predictor, measured: Measured) -> Distances:
    """Score addition is applied to the singles as measured, so that its noise is known and it has no bias.

    Its term beyond the sum of the means counts as far as the predictor trusts it.
    """
    singles, means, units = measured.singles, measured.means, measured.units
    control, additive = singles.values[0], singles.added(measured.members)
    own_errors, single_errors, found = means.errors(), singles.errors(), []
    for number, members in enumerate(measured.members):
        rows, change = np.array(members), means.values[number] - control
        expected = additive[number] + interaction(predictor, plan(predictor, members))
        noise = np.nan
        if own_errors is not None and single_errors is not None:
            noise = own_errors[number].sum() + single_errors[1 + rows].sum()
            noise += (len(rows) - 1) ** 2 * single_errors[0].sum()
            if units and singles.variances is not None:
                noise += units.added[number] * singles.variances[0].sum()
        # Regressing on the noisy sum would bias the scale towards zero; the denoised one is an instrument.
        probe = predictor.singles.changes[rows].sum(axis=0)
        scale = probe @ change / (probe @ expected) if probe @ expected > 0 else np.nan
        found.append((max(((change - expected) ** 2).sum() - np.nan_to_num(noise), 0), noise, scale))
    departure, noises, scales = np.transpose(found)
    return Distances(np.sqrt(departure), np.sqrt(noises), scales, [_kind(*each) for each in found])


def _kind(departure: float, noise: float, scale: float) -> str:
    if departure <= noise:
        return "within noise"
    return "buffering" if scale < SAME else "synergy" if scale > 1 / SAME else "other"
