"""Genetic interactions: how far measured combinations lie from score addition."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from crl_core.arrays import Index, Vector
from crl_core.combinations.predictor import Members, Predictor, interaction, plan
from crl_core.combinations.scoring import Measured

# A measured change a fifth short of the predicted one, or a quarter beyond it, gets a name.
BUFFERING, SYNERGY = 0.8, 1.25


@dataclass(frozen=True)
class Interactions:
    """One entry a combination, in the units of the prediction scale.

    departure: the L2 distance from score addition, with the sampling noise taken out where it is known.
    noise: the distance that sampling alone would give, or NaN.
    scale: the measured change along the predicted one, as a multiple of it.
    """

    departure: Vector
    noise: Vector
    scale: Vector
    kind: list[str]


def find_interactions(predictor: Predictor, measured: Measured) -> Interactions:
    """Score addition is applied to the singles as measured, so that its noise is known and it has no bias.

    Its term beyond the sum of the means counts as far as the predictor trusts it.
    """
    singles, means, by_units = measured.singles, measured.means, measured.by_units
    control, additive = singles.values[0], singles.added(measured.members)
    own_errors, single_errors, found = means.errors(), singles.errors(), []
    for number, members in enumerate(measured.members):
        rows, change = np.array(members), means.values[number] - control
        expected = additive[number] + interaction(predictor, plan(predictor, members))
        noise = np.nan
        if own_errors is not None and single_errors is not None:
            noise = own_errors[number].sum() + single_errors[1 + rows].sum()
            noise += (len(rows) - 1) ** 2 * single_errors[0].sum()
            if by_units is not None and singles.variances is not None:
                noise += by_units[number] * singles.variances[0].sum()
        # Regressing on the noisy sum would bias the scale towards zero; the denoised one is an instrument.
        probe = predictor.singles.changes[rows].sum(axis=0)
        scale = probe @ change / (probe @ expected) if probe @ expected > 0 else np.nan
        found.append((max(((change - expected) ** 2).sum() - np.nan_to_num(noise), 0), noise, scale))
    departure, noises, scales = np.transpose(found)
    return Interactions(np.sqrt(departure), np.sqrt(noises), scales, [_kind(*each) for each in found])


def unit_variances(
    units: Index, rhos: Collection[float], groups: Sequence[Index], combinations: Mapping[Members, Index]
) -> Vector:
    """What guides and wells add to each combination less its singles, in variances of a control cell.

    units: (cells, kinds), each cell's unit or -1. rhos: the correlation within a unit of each kind.
    groups: the rows of the controls, then of each single. combinations: the rows of each.
    """
    added = np.zeros(len(combinations))
    for number, (members, rows) in enumerate(combinations.items()):
        terms = [(rows, 1), (groups[0], len(members) - 1), *((groups[1 + single], -1) for single in members)]
        weights = np.concatenate([np.full(len(part), sign / len(part)) for part, sign in terms])
        for unit, rho in zip(units[np.concatenate([part for part, _ in terms])].T, rhos, strict=True):
            added[number] += rho * np.sum(np.bincount(unit + 1, weights)[1:] ** 2)
    return added


def _kind(departure: float, noise: float, scale: float) -> str:
    if departure <= noise:
        return "within noise"
    return "buffering" if scale < BUFFERING else "synergy" if scale > SYNERGY else "other"
