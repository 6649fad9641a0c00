"""Stage `fit`: each program's latent variable, its genes, who responded, and the candidate edges."""

from dataclasses import dataclass, field, replace
from importlib import import_module
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from crl_core.errors import InputError
from crl_core.factors.measuring import Factorisation
from crl_core.fits import CONTRADICTED, Fit, FitOptions
from crl_core.inference.restarts import Agreement, confirmed
from crl_core.neural.training import Training
from crl_core.preprocessing.preparation import OF_ENTRIES
from crl_core.programs.grouping import GENE_COLUMN, Grouping
from crl_core.responders.closed_form import responses
from crl_core.responders.fitting import WITHOUT_EDGES, ResponderFit, shrunken_loadings
from crl_core.responders.fractions import fraction_intervals, pinned
from crl_core.responders.shifts import described_by_shifts
from crl_core.scores.estimators import Scores, find_estimator
from crl_core.wording import listed
from crlflow.data.cache.store import Draft, FolderCheckpoints, Ref
from crlflow.data.simulated.oracle import exact_scores
from crlflow.data.vocabulary import Screen
from crlflow.tasks.effects import Check, Effects
from crlflow.tasks.factors import Factors
from crlflow.tasks.figures.panels import Panel
from crlflow.tasks.fit import own_latents, samples
from crlflow.tasks.fit.samples import Assignment, Sample
from crlflow.tasks.ingest import open_matrix
from crlflow.tasks.measurements import Measurements, has_nuisance
from crlflow.tasks.preprocess import Prepared
from crlflow.tasks.programs import Programs
from crlflow.tasks.programs.genes import Genes
from crlflow.tasks.scores import Estimated

# In the perturbed cells' own standard deviations. A bend in an encoder alone moves a mean by up to this.
LEAST_SHIFT = 0.15
UNSIGNED = (
    "The strongest perturbation hardly moves the mean of {0}. Which way is up for them is arbitrary, and "
    "so is whether their edges raise or lower."
)
BENT = (
    "Edges are not identified from these log values: the logarithm bends a plain shift into a change of "
    "covariance, which would read as edges. Run on the raw counts."
)
UNPINNED = (
    "The data do not pin down the responder fractions of {0}: a weak effect in many cells would look much "
    "like a stronger one in fewer."
)
CROWDED = (
    "Edges are not identified: too few cells carry a guide against one program and none against another, and "
    "the further guides would read as edges. Fewer guides a cell, or fewer targets that act, would help."
)
UNMET = "These data do not show that the conditions hold: see where the model does not fit."


@dataclass(frozen=True)
class Fitted:
    """The matrices, a row for each cell, are "latents", the responder model's "responder" (NaN where
    there is none), and "noise" from a method that finds its own latents."""

    fit: Fit | ResponderFit | None  # None if there is no program
    options: FitOptions
    loadings: pd.DataFrame  # gene, then each program: the change for one standard deviation of it
    responder_fraction: dict[str, float] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    panels: list[Panel] = field(default_factory=list)
    programs: Programs | None = None  # from a method that finds its own, in place of the stage's
    responder_interval: dict[str, tuple[float, float]] = field(default_factory=dict)  # at 95%
    checks: list[Check] = field(default_factory=list)
    on_factors: bool = False  # whether the fit was to the coordinates of `factors`

    @property
    def method(self) -> str:
        return self.fit.method if self.fit else ""


@dataclass(frozen=True)
class Work:
    """What the stage has at hand. A method's additions get it too."""

    draft: Draft
    screen: Screen
    prepared: Prepared
    factors: Ref
    grouping: Grouping
    options: FitOptions
    assigned: Assignment
    sample: Sample
    agreed: list[Agreement] = field(default_factory=list)


def run(
    draft: Draft,
    *,
    inputs: tuple[Path, ...],
    ingest: Ref,
    preprocess: Ref,
    effects: Ref,
    programs: Ref,
    factors: Ref,
    scores: Ref | None,
    method: str,
    needs: tuple[str, ...],
    additions: str | None,
    fit_settings: dict[str, Any],
    factor_count: int | None,
    estimator: str | None,
    device: str = "cpu",
) -> Fitted:
    """method: its module. additions: a module whose `complete(fitted, work)` adds to the results."""
    screen, prepared = ingest.load(Screen), preprocess.load(Prepared)
    layout, grouped = prepared.layout, programs.load(Programs)
    grouping = grouped.modelled
    options = FitOptions(**{name: value for name, value in fit_settings.items() if hasattr(FitOptions, name)})
    genes, seed = [screen.genes[gene] for gene in prepared.genes], options.seed
    tested = effects.load(Effects).perturbations.sort_values("effect", ascending=False)
    active = list(tested["perturbation"][tested["active"]])
    if "programs" not in needs:
        options = replace(options, factors=_number_of_factors(factor_count, grouping))
        assigned = samples.by_label(layout, active)
    elif not grouping.names:
        draft.matrix("latents", (len(layout.kept), 0))
        return Fitted(None, options, pd.DataFrame({GENE_COLUMN: np.array(genes, object)}))
    elif "arms" in needs:
        assigned = samples.by_arm(grouping.members, layout.condition, screen.cells["guide"].to_numpy(object))
    else:
        names = factors.peek("perturbations")
        assigned = Assignment(names, grouping.labels(names), layout.environment(names))

    on_factors = False
    if "factors" not in needs:
        matrix = open_matrix(ingest, inputs) if screen.image else preprocess.matrix("values")
        sample = samples.of_features(matrix, screen, prepared, assigned, seed)
    elif "values" in needs and _are_better_unchanged(screen, prepared, options, estimator):
        space = Measurements.open(inputs, ingest, screen, prepared)
        sample = samples.of_measurements(space, screen, prepared, assigned, seed)
    else:
        on_factors, as_chosen = True, "programs" in needs and "arms" not in needs
        sample = samples.of_coordinates(factors, genes, grouping.names, None if as_chosen else assigned, seed)

    work = Work(draft, screen, prepared, factors, grouping, options, assigned, sample)
    training = Training(seed, device, FolderCheckpoints(draft.checkpoints) if "device" in needs else None)
    if "programs" in needs:
        given = scores.load(Estimated).summary if scores else _estimator(work, inputs[0], estimator)
        fitted = of_programs(work, import_module(method).fit(sample.data, options, training, given))
    else:
        fit, agreed = own_latents.fit_and_restart(method, sample.data, options, training, "device" in needs)
        fitted = _of_own_latents(work := replace(work, agreed=agreed), fit, active)
    if additions:
        fitted = import_module(additions).complete(fitted, work)
    fitted = replace(fitted, on_factors=on_factors)
    return _finished(fitted, work, preprocess, grouped.genes if "programs" in needs else None)


def _number_of_factors(chosen: int | None, grouping: Grouping) -> int:
    if not (chosen or grouping.names):
        raise InputError(
            "No perturbation tells the method how many factors to find. Give their number with --programs."
        )
    return chosen or len(grouping.names)


def _are_better_unchanged(
    screen: Screen, prepared: Prepared, options: FitOptions, scores: str | None
) -> bool:
    """The factors are free of depth, batch and covariates, but would hide a picture or a tanh."""
    hidden = bool(screen.image) or options.encoder == "tanh" or scores == "exact"
    return screen.scale == "continuous" and (hidden or not has_nuisance(prepared))


def _estimator(work: Work, path: Path, name: str | None) -> Scores:
    """The user's choice, for a method that estimates the score differences itself."""
    if name != "exact":
        return find_estimator(name) if name else None
    sample, cells = work.sample, work.screen.cells.index[work.sample.rows].tolist()
    return exact_scores(path, work.assigned.names, cells, sample.genes, sample.data.values, 0.0)


def with_limits(fit: ResponderFit, reduced: Factorisation) -> ResponderFit:
    """Without the edges that these factors cannot show."""
    if reduced.noise and not reduced.counted:
        return replace(fit, method=WITHOUT_EDGES if fit.firm.any() else fit.method).unidentified(BENT)
    return fit.unidentified(CROWDED) if reduced.others else fit


def of_programs(work: Work, fit: Fit) -> Fitted:
    """Each latent is turned so that its program's strongest perturbation raises it."""
    sample, names = work.sample, work.grouping.names
    if isinstance(fit, ResponderFit):  # The model turns its latents itself.
        fit = with_limits(fit, work.factors.load(Factors))
        loadings = shrunken_loadings(sample.basis, sample.data, fit)
        return _responders(work, fit, _table(sample, loadings, names))
    if CONTRADICTED in fit.set_aside and not fit.edges.any():
        fit = described_by_shifts(sample.data, fit)
    raised, spread = fit.responses(sample.data)
    fit, arbitrary = fit.turned(raised), np.array(names)[np.abs(raised) < LEAST_SHIFT * spread]
    warnings = [UNSIGNED.format(listed(arbitrary))] * bool(len(arbitrary) and fit.edges.any())
    loadings = sample.basis @ fit.slopes(sample.data.values).T
    return Fitted(fit, work.options, _table(sample, loadings, names), warnings=warnings)


def _of_own_latents(work: Work, fit: Fit, active: list[str]) -> Fitted:
    sample, names = work.sample, [f"factor_{number + 1}" for number in range(len(fit.edges))]
    noise = np.concatenate([fit.exogenous(block) for _, block in sample.chunks()])
    shifts = own_latents.shifts(noise, work.prepared.layout.condition, active)
    loadings = sample.basis @ fit.slopes(sample.data.values).T
    sign = np.where(own_latents.pointers(shifts, loadings) < 0, -1.0, 1.0)
    work.draft.matrix("noise", noise.shape).write(slice(None), noise * sign)
    found = own_latents.programs(fit, names, shifts * sign, work.agreed)
    fit = confirmed(fit.turned(sign), work.agreed, names)
    return Fitted(fit, work.options, _table(sample, loadings * sign, names), programs=found)


def _table(sample: Sample, loadings: np.ndarray, names: list[str]) -> pd.DataFrame:
    genes = pd.DataFrame({GENE_COLUMN: np.array(sample.genes, object)})
    return genes.join(pd.DataFrame(loadings, columns=names, dtype=float))


def _responders(work: Work, fit: ResponderFit, loadings: pd.DataFrame) -> Fitted:
    """With every member's fraction and interval. Writes each cell's probability, fitted or not."""
    members, node, entries = work.grouping.perturbations, work.grouping.program, work.prepared.entries
    layout = entries.layout if entries else work.prepared.layout
    which = pd.Index(members).get_indexer(layout.condition)
    hit, probability = which >= 0, np.full(len(which), np.nan)
    projections, cells, controls = [], [], []
    for rows, block in (work.factors.matrix(f"{OF_ENTRIES}coordinates") if entries else work.sample).chunks():
        white = fit.frame(block)
        projections.append(fit.mechanisms.project(white, node[which[rows]])[:, hit[rows]])
        cells.append(white[hit[rows]].astype(np.float32))
        controls.append(white[layout.control[rows]])
    fractions, probability[hit] = responses(fit.mechanisms, node, which[hit], *np.hstack(projections))
    if entries:  # A cell has responded if it has to any of its guides.
        escaped = pd.Series(1 - probability).groupby(entries.cell).prod(min_count=1)
        probability = 1 - escaped.reindex(range(len(work.prepared.size))).to_numpy()
    work.draft.matrix("responder", (len(probability), 1)).write(slice(None), probability[:, None])
    intervals = fraction_intervals(np.vstack(cells), which[hit], np.vstack(controls), fractions)
    bounds = {name: (low, high) for name, (low, high) in zip(members, intervals.tolist(), strict=True)}
    checks = [
        (
            name,
            "responder fraction not pinned down",
            f"Anything from {low:.0%} to {high:.0%} of its cells may respond.",
        )
        for name, (low, high) in compress(bounds.items(), ~pinned(intervals))
    ]
    return Fitted(
        fit,
        work.options,
        loadings,
        dict(zip(members, fractions.tolist(), strict=True)),
        warnings=[UNPINNED.format(listed(name for name, _, _ in checks))] * bool(checks),
        responder_interval=bounds,
        checks=checks,
    )


def _finished(fitted: Fitted, work: Work, preprocess: Ref, further: Genes | None) -> Fitted:
    """Write every cell's latent values, and qualify the guarantee where the data speak against it.

    further: the programs beyond the model's, which are read from the components and follow in every table.
    """
    fit = fitted.fit
    assert fit
    latents = np.concatenate([fit.encode(block).astype(np.float32) for _, block in work.sample.chunks()])
    readout = further.readout if further else np.empty((0, 0))
    components, width = preprocess.matrix("components"), latents.shape[1] + readout.shape[1]
    if further and readout.size:
        out = work.draft.matrix("latents", (len(latents), width), chunk_rows=components.slices()[0].stop)
        for rows in components.slices():
            out.write(rows, np.hstack([latents[rows], components.read(rows) @ readout], dtype=np.float32))
        fit, loadings = fit.among_others(), _with_further(fitted.loadings, further.loadings, work)
        fitted = replace(fitted, loadings=loadings)
    else:
        work.draft.matrix("latents", latents.shape).write(slice(None), latents)
    fit = fit if isinstance(fit, ResponderFit) else fit.plain()
    if fit.warnings and fit.identified:
        fit = replace(fit, guarantee=f"{fit.guarantee} {UNMET}")
    return replace(fitted, fit=fit, warnings=[*work.sample.warnings, *fitted.warnings])


def _with_further(loadings: pd.DataFrame, further: pd.DataFrame, work: Work) -> pd.DataFrame:
    """Fold changes are taken to the scale of the fitted loadings."""
    unit = (
        1
        if work.screen.scale == "continuous"
        else np.log(2) * work.factors.load(Factors).sensitivity[:, None]
    )
    return loadings.join(further.set_index(GENE_COLUMN) * unit, on=GENE_COLUMN).fillna(0)
