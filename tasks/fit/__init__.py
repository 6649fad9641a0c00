"""Stage `fit`: each program's latent variable, its genes, who responded, and the candidate edges."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np
import pandas as pd

from crl_core.arrays import Index, Mask, Vector
from crl_core.environments import Environments
from crl_core.fits import CONTRADICTED, Fit, FitOptions
from crl_core.layout import CONTROL
from crl_core.methods.lscale import method as lscale
from crl_core.methods.lscale.shifts import as_shifts, described_by_shifts, explained_by_shifts
from crl_core.programs.finding import GENE_COLUMN
from crl_core.responders.closed_form import responses
from crl_core.responders.fitting import FEEDBACK, RESPONDER_METHOD, Refinement, refine
from crl_core.responders.loadings import regression_decoder, shrunken_loadings
from crl_core.wording import listed
from crlflow.data.cache.matrices import CellMatrix
from crlflow.data.cache.store import Draft, Ref
from crlflow.data.vocabulary import Screen
from crlflow.tasks.factors import Factors, environments
from crlflow.tasks.figures import Exhibit
from crlflow.tasks.preprocess import Prepared
from crlflow.tasks.programs import Programs
from crlflow.tasks.scores import Scores

# With fewer samples a coordinate, a covariance's least eigenvalue is under a tenth of the true one.
SAMPLES_PER_COORDINATE = 2
UNMET = "These data do not show that the conditions hold: see where the model does not fit."


@dataclass(frozen=True)
class Fitted:
    """The matrices are "latents" (cells x programs) and "responder" (cells x 1, NaN where there is none)."""

    loadings: pd.DataFrame  # gene, then each program: the change for one standard deviation of it
    responder_fraction: dict[str, float]
    guarantee: str
    misfit: list[str]
    fit: Fit | None  # None if there is no program
    refinement: Refinement | None  # None unless the responder model was fitted
    options: FitOptions
    warnings: list[str]
    method: str
    exhibits: list[Exhibit] = field(default_factory=list)
    grouping: Programs | None = None  # from a method that finds its own programs, in place of the stage's


def run(
    draft: Draft,
    *,
    ingest: Ref,
    preprocess: Ref,
    programs: Ref,
    factors: Ref,
    scores: Ref,
    variant: Literal["refined", "published"],
    intervention: Literal["hard", "soft"],
    fdr: float,
    lscale_threshold: float | None,
    seed: int,
) -> Fitted:
    screen, prepared = ingest.load(Screen), preprocess.load(Prepared)
    grouping, reduced = programs.load(Programs), factors.load(Factors)
    options = FitOptions(variant, intervention, fdr, lscale_threshold, seed)
    coordinates, names = factors.matrix("coordinates"), grouping.names
    genes = pd.DataFrame({GENE_COLUMN: np.array(screen.genes, object)[prepared.genes]})
    latents = draft.matrix(
        "latents", (coordinates.shape[0], len(names)), chunk_rows=coordinates.slices()[0].stop
    )
    probability = np.full(coordinates.shape[0], np.nan)
    responder = draft.matrix("responder", (len(probability), 1))
    if not names:
        responder.write(slice(None), probability[:, None])
        return Fitted(genes, {}, "", [], None, None, options, [], "")

    data, summary = environments(factors), scores.load(Scores).summary
    refined: Refinement | None = None
    fractions: dict[str, float] = {}
    if reduced.full_noise and variant == "refined":
        refined = refine(data, reduced.full_noise.leading(data.values.shape[1]), options)
        fit, loadings = refined.fit, shrunken_loadings(reduced.loadings, data, refined)
        misfit = list(responder_misfit(refined, names, reduced.perturbations))
        fractions, probability = responders(coordinates, refined, prepared, grouping)
    else:
        assert summary is not None  # The scores stage is skipped only for the responder model.
        fit = oriented(lscale.fit(data, summary, options), data)
        if variant == "refined" and fit.warnings and explained_by_shifts(data, options):
            fit = as_shifts(data, fit)
        decoder = regression_decoder(fit, data)
        if CONTRADICTED in fit.set_aside and not fit.edges.any():
            fit, decoder = described_by_shifts(data, fit)
        loadings = reduced.loadings @ decoder.T
        misfit = [*_scarcity(data, names), *fit.warnings]

    responder.write(slice(None), probability[:, None])
    for rows, block in coordinates.chunks():
        latents.write(rows, fit.encode(block))
    table = genes.join(pd.DataFrame(reduced.sensitivity[:, None] * loadings, columns=names))
    guarantee = f"{fit.guarantee} {UNMET}" if misfit and fit.identified else fit.guarantee
    described = _without_edges(refined, reduced.counted) or fit.method
    return Fitted(table, fractions, guarantee, misfit, fit, refined, options, [], described)


def _without_edges(refined: Refinement | None, counted: bool) -> str:
    """The responder model's method where it can call no edge, or "" where the fit's own is true."""
    if refined is None or (counted and (refined.firm & refined.separable).sum() > 1):
        return ""
    if not refined.firm.any():
        return "Each program was taken as a plain shift of its cells' mean. No edge was tested."
    return f"Programs were fitted {RESPONDER_METHOD}. Edges were not identified."


def _scarcity(data: Environments, names: list[str]) -> Iterator[str]:
    """LSCALE-I compares covariances, which few samples in many coordinates do not determine."""
    k, samples = data.values.shape[1], np.r_[data.counts[0], np.bincount(data.node, data.counts[1:])]
    groups = np.array([CONTROL, *names])[samples < SAMPLES_PER_COORDINATE * k]
    if len(groups):
        yield (
            f"There are too few samples of {listed(groups.tolist())} for a covariance in {k} dimensions, so "
            "the latent variables may be mostly noise. Use more samples, or fewer columns."
        )


def oriented(fit: Fit, data: Environments) -> Fit:
    """Turn each latent so that its strongest perturbation, which comes first, raises it."""
    first = np.unique(data.node, return_index=True)[1]
    raised = np.diag(fit.encode(data.moments().means[first + 1]))
    return turned(fit, np.where(raised < 0, -1.0, 1.0))


def turned(fit: Fit, sign: Vector) -> Fit:
    """The fit with each latent times its sign."""
    flips = np.outer(sign, sign)
    set_aside = {reason: weights * flips for reason, weights in fit.set_aside.items()}
    return replace(fit, encoder=sign[:, None] * fit.encoder, weights=fit.weights * flips, set_aside=set_aside)


def responders(
    coordinates: CellMatrix, refined: Refinement, prepared: Prepared, grouping: Programs
) -> tuple[dict[str, float], Vector]:
    """Every member's responder fraction and every cell's probability, also beyond the fitted sample."""
    members = pd.Index(grouping.members["perturbation"])
    which: Index = members.get_indexer(prepared.condition)
    node = pd.Index(grouping.names).get_indexer(grouping.members["program"])
    old, read = np.hstack(
        [
            refined.mechanisms.project(refined.frame(block), node[which[rows]])
            for rows, block in coordinates.chunks()
        ]
    )
    hit, probability = which >= 0, np.full(len(which), np.nan)
    fractions, probability[hit] = responses(refined.mechanisms, node, which[hit], old[hit], read[hit])
    return dict(zip(members, fractions.tolist(), strict=True)), probability


def responder_misfit(refined: Refinement, names: list[str], perturbations: list[str]) -> Iterator[str]:
    def named(flags: Mask, labels: list[str]) -> str:
        return listed([labels[i] for i in np.flatnonzero(flags)])

    found = refined.misfit
    if not refined.firm.all():
        yield (
            f"The effects of {named(~refined.firm, names)} are too faint, or seen in too few cells, to be "
            "modelled cell by cell. They are taken as plain shifts, with no edges and only rough responder "
            "fractions."
        )
    if not refined.separable.all():
        yield (
            "Some programs cannot be told from a blend of the others in these genes, and get no edges: "
            f"{named(~refined.separable, names)}. More genes, or fewer programs (--programs), would "
            "separate them."
        )
    pairs = np.argwhere(np.triu(refined.overlapping & np.outer(refined.separable, refined.separable)))
    if alike := [f"{names[i]!r} with {names[j]!r}" for i, j in pairs]:
        yield (
            "The model has each perturbation act on one program, but these programs' effects overlap, "
            f"so they get no edges: {'; '.join(alike[:3])}{' and more' * (len(alike) > 3)}."
        )
    if found.strays.any():
        yield (
            f"Much of the effect of {named(found.strays, perturbations)} lies outside the program that each "
            "was given. Those programs describe them only in part, and get no edges."
        )
    if found.spreads.any():
        yield (
            f"The cells perturbed in {named(found.spreads, names)} vary more, or less, in further directions "
            "than one changed mechanism can explain. Those programs get no edges."
        )
    if found.heavy_tails.any():
        yield (
            f"Some control cells are far out along {named(found.heavy_tails, names)}, where the model "
            "expects a bell curve. Those programs get no edges, and only rough responder fractions."
        )
    if FEEDBACK in refined.fit.set_aside:
        yield "Some programs appear to drive each other. The model has no feedback, so they get no edges."
    if not refined.converged:
        yield "The responder model did not converge, so its fractions are approximate and no edge is called."
