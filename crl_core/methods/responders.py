"""The responder model as a method: the default for counts and log values."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from crl_core.environments import Environments
from crl_core.errors import InputError
from crl_core.fits import FitOptions
from crl_core.inference.placebo import with_placebo
from crl_core.inference.stability import Checks, check_edges
from crl_core.neural.training import Training
from crl_core.responders.fitting import FEEDBACK, WITHOUT_EDGES, ResponderFit, refine, refit
from crl_core.scores.estimators import Scores
from crl_core.wording import listed


def fit(data: Environments, options: FitOptions, training: Training, scores: Scores = None) -> ResponderFit:
    """Programs, their edges and who responded. Without `data.noise` the values are taken as exact."""
    if not data.nodes or not data.counts[0] or not np.ptp(data.samples(0), axis=0).any():
        raise InputError("Give at least one intervention, and observational samples that are not all alike.")
    found = refine(data, options)
    found = replace(found, warnings=list(_misfit(found, *data.names())))
    if not found.firm.any():
        method = "Each program was taken as a plain shift of its cells' mean. No edge was tested."
    else:
        method = found.method if (found.firm & found.separable).sum() > 1 else WITHOUT_EDGES
    return replace(found, method=method).unidentified(_why_unidentified(found))


def confirm(data: Environments, found: ResponderFit, options: FitOptions, scores: Scores = None) -> Checks:
    """Refit on other cells, in other dimensions, and on a placebo."""
    values = data.values if data.spare is None else np.hstack([data.values, data.spare])
    dimensions = other_dimensions(data.nodes, data.values.shape[1], values.shape[1])
    others = [refit(replace(data, values=values[:, :k]), found) for k in dimensions]
    checks = check_edges(data, found, partial(refit, start=found), options.seed, others)
    return with_placebo(checks, data, refine, options)


def other_dimensions(programs: int, chosen: int, available: int) -> list[int]:
    """The dimension with half the nuisance factors dropped, and with every spare factor added."""
    return sorted({min((programs + chosen) // 2, chosen), available} - {chosen})


def _why_unidentified(fit: ResponderFit) -> str:
    """Why no edge could have been found, or "" if one could."""
    tested = fit.separable & fit.firm
    if tested.sum() < 2:
        return (
            f"Edges are not identified: of the {len(tested)} programs, no two are both strong enough to be "
            "modelled in single cells and distinct from a blend of the others in these genes."
        )
    if not np.triu(np.outer(tested, tested) & ~fit.overlapping, 1).any():
        return (
            "Edges are not identified: the programs' effects overlap, so the perturbations cannot be taken "
            "to act on one program each."
        )
    if not fit.varies.any():
        return (
            "Edges are not identified: between control cells the programs vary no more than the counting "
            "noise, so nothing can be seen to depend on them. Deeper sequencing or more genes would help."
        )
    return ""


def _misfit(fit: ResponderFit, names: np.ndarray, perturbations: np.ndarray) -> Iterator[str]:
    found = fit.misfit
    if not fit.firm.all():
        yield (
            f"The effects of {listed(names[~fit.firm])} are too faint, or seen in too few cells, to be "
            "modelled cell by cell. They are taken as plain shifts, with only rough responder fractions "
            "and no edges from covariance."
        )
    if not fit.separable.all():
        yield (
            "Some programs cannot be told from a blend of the others in these genes, and get no edges "
            "from covariance: "
            f"{listed(names[~fit.separable])}. More genes, or fewer programs (--programs), would "
            "separate them."
        )
    pairs = np.argwhere(np.triu(fit.overlapping & np.outer(fit.separable, fit.separable)))
    if alike := [f"{names[i]!r} with {names[j]!r}" for i, j in pairs]:
        yield (
            "The model has each perturbation act on one program, but these programs' effects overlap, "
            "so they get no edges from covariance: "
            f"{'; '.join(alike[:3])}{' and more' * (len(alike) > 3)}."
        )
    if found.strays.any():
        yield (
            f"Much of the effect of {listed(perturbations[found.strays])} lies outside the program that "
            "each was given. Those programs describe them only in part, and get no edges from covariance."
        )
    if found.spreads.any():
        yield (
            f"The cells perturbed in {listed(names[found.spreads])} vary more, or less, in further "
            "directions than one changed mechanism can explain. Those programs get no edges from "
            "covariance."
        )
    if found.heavy_tails.any():
        yield (
            f"Some control cells are far out along {listed(names[found.heavy_tails])}, where the model "
            "expects a bell curve. Those programs get no edges from covariance, and only rough responder "
            "fractions."
        )
    if FEEDBACK in fit.set_aside:
        yield (
            "Some programs appear to drive each other. The model has no feedback, so they get no edges from "
            "covariance."
        )
    if not fit.converged:
        yield "The responder model did not converge, so its fractions are approximate and it calls no edge."
