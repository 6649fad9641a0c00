"""The genetic interaction of each measured combination: its test, its coefficients and its type.

The combination's change is regressed on its singles', as by Norman et al. (2019). Here the sampling noise is
taken out of the inner products, so that an additive pair has coefficients of 1 however noisy its singles are.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import scipy
from scipy.special import stdtrit

from crl_core.arrays import Index, Matrix, Vector
from crl_core.combinations.contrasts import Contrast, Contrasts
from crl_core.combinations.departures import departure
from crl_core.combinations.measured import Measured
from crl_core.combinations.predictor import Predictor, interaction, plan
from crl_core.combinations.scoring import CONFIDENCE
from crl_core.inference.rates import q_values
from crl_core.network.unreplicated import FEWEST_ROWS

ADDITIVE = "additive"
# Sizes within a fifth of each other are about the same.
SAME = 0.8
# Two changes are alike, and one explains another, if they share this much of their variance.
MOST = 0.5


@dataclass(frozen=True)
class Interaction:
    """One combination. q_value: NaN if nothing shows its noise. type: "" if it has too few genes to test.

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
    genes: Index = field(default_factory=lambda: np.empty(0, int))
    gene_q: Vector = field(default_factory=lambda: np.empty(0))


def find_interactions(predictor: Predictor, measured: Measured, fdr: float) -> list[Interaction]:
    """The targets' own genes are left out: a gene cannot be knocked out twice, whatever the cell does.

    Tests along directions need to know how genes vary together, which takes cells. Where even the variances
    are guessed, so is that. Such a guess chooses which estimates get a name, and no q-value rests on it.
    """
    contrasts = Contrasts(predictor, measured)
    singles, is_guessed = predictor.singles, not measured.has_errors
    found, p_values = [], np.full((2, len(measured.members)), np.nan)
    for number, members in enumerate(measured.members):
        contrast = contrasts[number]
        if len(genes := contrast.genes) <= len(members):
            found.append(Interaction(np.nan, "", None, np.full((len(members), 3), np.nan), np.nan))
            continue
        denoised = singles.control[genes] + np.pad(singles.changes[list(members)][:, genes], [(1, 0), (0, 0)])
        patterns = contrasts.directions(number)[:, genes] if predictor.responses or is_guessed else None
        test = departure(contrast, denoised if predictor.nonnegative else None, patterns)
        order = np.argsort(test.q_value, kind="stable")[: np.sum(test.q_value <= fdr)]
        (gram, coefficients), p_values[:, number] = _regression(contrast), (test.p_value, test.by_genes)
        typed = *classify(gram, coefficients), coefficients, _relative(gram)
        found.append(Interaction(np.nan, *typed, genes[order], test.q_value[order]))
    departs, by_genes = q_values(p_values)
    stated = departs if not is_guessed else by_genes if len(found) >= FEWEST_ROWS else np.nan * departs
    for number, (each, q) in enumerate(zip(found, stated, strict=True)):
        each = replace(each, type=ADDITIVE, dominant=None) if departs[number] > fdr else each
        kept = slice(None if q <= fdr else 0)
        found[number] = replace(each, q_value=q, genes=each.genes[kept], gene_q=each.gene_q[kept])
    return found


def classify(gram: Matrix, coefficients: Matrix) -> tuple[str, int | None]:
    """The type of a combination that departs, and for epistasis the member that prevails.

    gram: the inner products of the members' changes and, last, of its own. coefficients: as in `Interaction`.
    """
    among, (values, low, high) = gram[:-1, :-1], coefficients.T
    sizes, size, first = np.sqrt(np.diag(among)), np.sqrt(gram[-1, -1]), int(np.argmax(low))
    if _relative(gram) < 1 - SAME:
        return ADDITIVE, None
    if values @ gram[:-1, -1] < MOST * size**2 and size > MOST * sizes.max():
        return "neomorphic", None
    # A member that does next to nothing cannot be seen to be masked.
    others = (np.arange(len(values)) != first) & (sizes > (1 - SAME) * sizes.max())
    masks = others.any() and low[first] > 0 and values[first] > 1 - SAME
    masks = masks and ((values < min(MOST * values[first], low[first])) & (high < 1))[others].all()
    is_alike = (among / np.outer(sizes, sizes)).min() > np.sqrt(MOST)
    if masks and not is_alike and SAME * size < sizes[first]:
        return "epistasis", first
    if size**2 > among.sum() and gram[:-1, -1].sum() > 0:
        return "synergy", None
    if is_alike and size > SAME * sizes.max() and gram[:-1, -1].sum() > 0:
        return "redundancy", None
    return ("epistasis", first) if masks else ("suppression", None)


def _relative(gram: Matrix) -> float:
    signs = np.r_[np.ones(len(gram) - 1), -1]
    return float(np.sqrt(signs @ gram @ signs / max(gram[:-1, :-1].sum(), np.diag(gram)[:-1].max())))


def _regression(contrast: Contrast) -> tuple[Matrix, Matrix]:
    """The inner products without their noise, and the coefficients with their intervals."""
    errors, changes = contrast.errors, contrast.values[1:] - contrast.values[0]
    # The median keeps a gene that is hardly ever seen from outweighing the others.
    weights = 1 / (errors.sum(axis=0) + np.median(errors.sum(axis=0)))
    seen, noise = changes * weights @ changes.T, np.diag(errors[1:] @ weights) + errors[0] @ weights
    # No more noise can be taken out than the quietest direction holds.
    seen += 1e-3 * noise
    share = min(scipy.linalg.eigh(seen, noise, eigvals_only=True)[0], 1) * (1 - 1 / len(weights))
    gram = seen - share * noise
    inverse = np.linalg.inv(gram[:-1, :-1])
    found = inverse @ gram[:-1, -1]
    slopes = np.r_[found.sum() - 1, -found, 1][:, None] * np.ones(len(weights))
    leak = (slopes[1:-1] * errors[1:-1] - slopes[0] * errors[0]) * weights
    covariance = inverse @ (contrast.covariance(changes[:-1] * weights, slopes) + leak @ leak.T) @ inverse
    margin = stdtrit(contrast.freedom, (1 + CONFIDENCE) / 2) * np.sqrt(np.diag(covariance))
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


def distances_from_sum(predictor: Predictor, measured: Measured, named: Sequence[bool]) -> Distances:
    """Score addition is applied to the singles as measured, so that its noise is known and it has no bias.

    Its term beyond the sum of the means counts as far as the predictor trusts it.
    named: whether each has a type, and so is not within noise.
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
    return Distances(
        np.sqrt(departure),
        np.sqrt(noises),
        scales,
        list(map(_kind, np.greater(departure, noises) | named, scales)),
    )


def _kind(is_clear: bool, scale: float) -> str:
    if not is_clear:
        return "within noise"
    return "buffering" if scale < SAME else "synergy" if scale > 1 / SAME else "other"
