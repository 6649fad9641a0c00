"""Stage `fit` of GSCALE-I: each program's latent variable, as a nonlinear function of the cell."""

from dataclasses import replace
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd

from crl_core.arrays import Matrix, Vector
from crl_core.environments import Environments
from crl_core.errors import InputError
from crl_core.factors.dimension import balanced_sample
from crl_core.factors.measuring import FITTED_CELLS
from crl_core.fits import FitOptions
from crl_core.methods.gscale.published import COLLAPSED, NOISY
from crl_core.methods.registry import find_method
from crl_core.neural.training import Training
from crl_core.programs.finding import GENE_COLUMN
from crl_core.scores.estimators import find_estimator
from crl_core.wording import listed
from crlflow.data.cache.matrices import CellMatrix
from crlflow.data.cache.store import Draft, FolderCheckpoints, Ref
from crlflow.data.simulated.oracle import exact_scores
from crlflow.data.vocabulary import Screen
from crlflow.tasks.factors import Factors
from crlflow.tasks.fit import UNMET, Fitted, responders, turned
from crlflow.tasks.gscale.interventions import choose_interventions, overview, shortfalls, standings
from crlflow.tasks.gscale.noisy import with_responder_model
from crlflow.tasks.gscale.pictures import reconstructions, traversals
from crlflow.tasks.gscale.space import Measured, has_nuisance
from crlflow.tasks.preprocess import Prepared
from crlflow.tasks.programs import Programs

# In the perturbed cells' own standard deviations. A bend in the encoder alone moves a mean by up to this.
LEAST_SHIFT = 0.15
UNSIGNED = (
    "The strongest perturbation hardly moves the mean of {0}. Which way is up for them is arbitrary, and "
    "so is whether their edges raise or lower."
)
UNADJUSTED = (
    "GSCALE-I was fitted on the values as they are, so batches and covariates were not removed from its "
    "latent variables."
)


def run(
    draft: Draft,
    *,
    inputs: tuple[Path, ...],
    ingest: Ref,
    preprocess: Ref,
    programs: Ref,
    factors: Ref,
    variant: Literal["refined", "published"],
    intervention: Literal["hard", "soft"],
    chosen_scores: str | None,
    fdr: float,
    gscale_encoder: Literal["tanh", "mlp"] | None,
    gscale_threshold: float | None,
    device: str,
    seed: int,
) -> Fitted:
    screen, prepared = ingest.load(Screen), preprocess.load(Prepared)
    grouping, reduced = programs.load(Programs), factors.load(Factors)
    options = FitOptions(variant, intervention, fdr, gscale_threshold, seed, gscale_encoder)
    names, coordinates, cells = grouping.names, factors.matrix("coordinates"), len(prepared.condition)
    stored, responder = draft.matrix("latents", (cells, len(names))), draft.matrix("responder", (cells, 1))
    responder.write(slice(None), np.full((cells, 1), np.nan))
    if not names:
        genes = pd.DataFrame({GENE_COLUMN: np.array(screen.genes, object)[prepared.genes]})
        return Fitted(genes, {}, "", [], None, None, options, [], "")

    chosen = choose_interventions(grouping, prepared.condition, screen.cells["guide"].to_numpy(object))
    is_raw = _takes_raw_values(screen, prepared, options, chosen_scores)
    space = Measured.open(inputs, ingest, screen, prepared) if is_raw else coordinates
    if isinstance(space, Measured):
        rows, data = space.sample(chosen.environment, chosen.node, seed)
    else:
        rows = balanced_sample(np.random.default_rng(seed), chosen.environment, FITTED_CELLS)
        # The published algorithm knows no measurement noise.
        noise = reduced.noise if variant == "refined" else None
        data = Environments(space.take(rows).astype(float), chosen.environment[rows], chosen.node, noise)
    training = Training(seed, device, FolderCheckpoints(draft.checkpoints))
    estimator = find_estimator(chosen_scores) if chosen_scores else None
    if chosen_scores == "exact":
        columns = [screen.genes[column] for column in space.columns] if isinstance(space, Measured) else []
        sampled = screen.cells.index[rows].tolist()
        estimator = exact_scores(inputs[0], chosen.names, sampled, columns, data.values, 0.0)
    fit = find_method("gscale")(data, options, training, estimator)
    if COLLAPSED in fit.guarantee:
        raise InputError(f"There is nothing to report: {COLLAPSED}. Leave out --variant published.")
    if variant == "published" and screen.scale != "continuous":
        fit = fit.withheld(NOISY)

    latents = fit.encode(data.values)
    sign, arbitrary = _signs(latents, prepared.condition[rows], grouping)
    fit, latents = turned(fit, sign), latents * sign
    for span, block in space.chunks():
        stored.write(span, fit.encode(block))
    standing = standings(Environments(latents, data.environment, data.node))
    misfit, exhibits = [*shortfalls(names, standing), *fit.warnings], [overview(names, chosen, standing)]
    if data.image:
        exhibits += [reconstructions(fit, data, latents), traversals(fit, data, latents, names)]

    warnings = [UNADJUSTED] * (is_raw and has_nuisance(prepared))
    if isinstance(space, Measured):
        warnings += space.cut_short(chosen.environment)
    warnings += [UNSIGNED.format(listed(arbitrary))] * bool(arbitrary and fit.edges.any())
    loadings = _loadings(screen, prepared, reduced, space, data.values, latents, names)
    fitted = Fitted(loadings, {}, "", misfit, fit, None, options, warnings, "", exhibits)
    if data.noise is not None:
        fitted = with_responder_model(fitted, factors, names)
    if fitted.refinement:
        fractions, probability = responders(coordinates, fitted.refinement, prepared, grouping)
        responder.write(slice(None), probability[:, None])
        fitted = replace(fitted, responder_fraction=fractions)
    return _described(fitted)


def _described(fitted: Fitted) -> Fitted:
    """With its fit's method and guarantee."""
    assert fitted.fit
    guarantee = f"{fitted.fit.guarantee} {UNMET}" if fitted.misfit else fitted.fit.guarantee
    return replace(fitted, guarantee=guarantee, method=fitted.fit.method)


def _takes_raw_values(screen: Screen, prepared: Prepared, options: FitOptions, scores: str | None) -> bool:
    """Whether to fit the input's own values. The factors are free of depth, batch and covariates."""
    if options.encoder == "tanh" and screen.scale != "continuous":
        raise InputError(
            "The tanh encoder is for continuous values from -1 to 1. Leave `encoder` out of [gscale]."
        )
    needs_them = bool(screen.image) or options.encoder == "tanh" or scores == "exact"
    return screen.scale == "continuous" and (needs_them or not has_nuisance(prepared))


def _signs(latents: Matrix, condition: np.ndarray, grouping: Programs) -> tuple[Vector, list[str]]:
    """What turns each latent so that its strongest perturbation raises it, and where it hardly does."""
    strongest = grouping.members.groupby("program")["perturbation"].first()[grouping.names]
    own = [latents[condition == name, node] for node, name in enumerate(strongest)]
    raised, spread = np.array([(z.mean(), z.std()) for z in own]).T
    return np.where(raised < 0, -1.0, 1.0), list(strongest.index[np.abs(raised) < LEAST_SHIFT * spread])


def _loadings(
    screen: Screen,
    prepared: Prepared,
    reduced: Factors,
    space: Measured | CellMatrix,
    values: Matrix,
    latents: Matrix,
    names: list[str],
) -> pd.DataFrame:
    """Each gene's regression on the latents: the linear part of what the decoder does."""
    slopes = (np.linalg.pinv(latents - latents.mean(axis=0)).astype(values.dtype) @ values).T
    if isinstance(space, Measured):
        genes = space.columns
    else:
        genes, slopes = prepared.genes, reduced.sensitivity[:, None] * reduced.loadings @ slopes
    table = pd.DataFrame({GENE_COLUMN: np.array(screen.genes, object)[genes]})
    return table.join(pd.DataFrame(slopes, columns=names, dtype=float))
