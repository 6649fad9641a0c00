"""Stage `fit` for CLIMB: the causal factors, their noise, and how well other starts agree with them."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd

from crl_core.arrays import Index, Matrix, Vector
from crl_core.environments import Environments
from crl_core.errors import InputError
from crl_core.factors.dimension import balanced_sample
from crl_core.fits import Fit, FitOptions
from crl_core.layout import CONTROL
from crl_core.methods.climb import agreement, method
from crl_core.methods.climb.counterfactuals import soundness
from crl_core.neural.training import Training
from crl_core.preprocessing.normalisation import dense
from crl_core.programs.finding import GENE_COLUMN
from crlflow.data.cache.records import save_file
from crlflow.data.cache.store import Draft, FolderCheckpoints, Ref
from crlflow.data.vocabulary import Screen
from crlflow.tasks.climb import findings
from crlflow.tasks.climb.features import fit_features
from crlflow.tasks.climb.model import FILE_NAME, FORMAT_VERSION, ClimbModel, fingerprint
from crlflow.tasks.effects import Effects
from crlflow.tasks.fit import Fitted
from crlflow.tasks.ingest import open_matrix
from crlflow.tasks.parallel import fan_out
from crlflow.tasks.preprocess import Prepared

# The sample that is fitted: at most this many rows, and this many values (256 MB).
MOST_ROWS, MOST_VALUES = 20_000, 2**26
# Each label is a mixture component. The cells of weaker perturbations than these are only projected.
MOST_LABELS = 24
# Further fits, each from another start on a resample. One could agree by chance.
REFITS = 2


def run(
    draft: Draft,
    *,
    inputs: tuple[Path, ...],
    ingest: Ref,
    preprocess: Ref,
    effects: Ref,
    programs: Ref,
    chosen_programs: int | None,
    variant: Literal["refined", "published"],
    fdr: float,
    climb_flow: Literal["affine", "spline"],
    climb_style: int | None,
    device: str,
    seed: int,
) -> Fitted:
    screen, prepared, tested = ingest.load(Screen), preprocess.load(Prepared), effects.load(Effects)
    factors = chosen_programs or len(programs.peek("names"))
    if not factors:
        raise InputError(
            "No perturbation tells CLIMB how many factors to find. Give their number with --programs."
        )
    options = FitOptions(variant, fdr=fdr, seed=seed, factors=factors, flow=climb_flow, style=climb_style)
    matrix = open_matrix(ingest, inputs) if screen.image else preprocess.matrix("values")
    genes = np.arange(len(screen.genes)) if screen.image else prepared.genes
    active = tested.perturbations[tested.perturbations["active"]].sort_values("effect", ascending=False)
    labels = [CONTROL, *active["perturbation"].head(MOST_LABELS)]

    rows, environment = _sample(prepared, labels, list(active["perturbation"]), len(genes), seed)
    block = dense(matrix.take(rows))
    batched = prepared.design.levels.shape[1] > 1
    features = fit_features(screen, genes, rows, block, np.flatnonzero(environment == 0), batched)
    varying = np.isin(np.array(screen.genes)[genes], features.genes)
    columns = slice(None) if varying.all() else varying
    values = features.standardised(screen, rows, block[:, columns])
    del block
    data = Environments(values, environment, np.arange(len(labels) - 1), image=screen.image)
    fitting = partial(_fit, data, options, Training(seed, device, FolderCheckpoints(draft.checkpoints)))
    fit, *others = fan_out(fitting, range(1 + REFITS), neural=True)
    assert fit.network is not None

    names = [f"factor_{number + 1}" for number in range(factors)]
    latents, noise = (draft.matrix(name, (matrix.shape[0], factors)) for name in ("latents", "noise"))
    found = [
        _encoded(fit, features.standardised(screen, np.r_[part], dense(chunk)[:, columns]))
        for part, chunk in matrix.chunks()
    ]
    every_factor, every_noise = (np.concatenate(parts) for parts in zip(*found, strict=True))
    shifts = findings.shifts(every_noise, prepared.condition, list(active["perturbation"]))
    slopes = _slopes(every_factor[rows], values) * features.deviation[:, None]
    sign = _signs(shifts, slopes)
    latents.write(slice(None), every_factor * sign)
    noise.write(slice(None), every_noise * sign)
    draft.matrix("responder", (matrix.shape[0], 1)).write(slice(None), np.full((matrix.shape[0], 1), np.nan))

    agreed = [agreement.agreement(fit, other, values) for other in others]
    fit = replace(
        fit,
        encoder=sign[:, None] * fit.encoder,
        weights=fit.weights * np.outer(sign, sign),
        support=findings.support(agreed),
    )
    grouping = findings.grouping(names, shifts * sign, agreed)
    fit = findings.confirmed(fit, grouping)
    kept = findings.along_called_edges(fit)
    cautions, errors = findings.cautions(fit, grouping), soundness(kept, values, seed)
    spread = float(np.sqrt(values.var(axis=0).mean()))
    model = ClimbModel(
        names,
        kept,
        features,
        screen.image,
        screen.pixel_range,
        cautions,
        *errors,
        spread,
        fingerprint(screen),
    )
    save_file(draft.files / FILE_NAME, model, FORMAT_VERSION)
    loadings = pd.DataFrame({GENE_COLUMN: features.genes}).join(pd.DataFrame(slopes * sign, columns=names))
    return Fitted(
        loadings=loadings,
        responder_fraction={},
        guarantee=fit.guarantee,
        misfit=fit.warnings,
        fit=fit,
        refinement=None,
        options=options,
        warnings=findings.resampling_warnings(data) if variant == "refined" else [],
        method=fit.method,
        exhibits=findings.exhibits(
            model, fit, data, every_noise[rows] * sign, _written(screen, labels), agreed
        ),
        grouping=grouping,
    )


def _sample(
    prepared: Prepared, labels: list[str], active: list[str], columns: int, seed: int
) -> tuple[Index, Index]:
    """The rows to fit and their environments. Perturbations without an effect count as controls."""
    environment = pd.Index(labels).get_indexer(prepared.condition)
    environment[np.isin(prepared.condition, sorted(set(prepared.singles) - set(active)))] = 0
    rows = balanced_sample(np.random.default_rng(seed), environment, min(MOST_ROWS, MOST_VALUES // columns))
    return rows, environment[rows]


def _fit(data: Environments, options: FitOptions, training: Training, number: int) -> Fit:
    return (
        agreement.refit(data, options, training, number)
        if number
        else method.fit(data, options, training, None)
    )


def _encoded(fit: Fit, values: Matrix) -> tuple[Matrix, Matrix]:
    assert fit.network is not None
    return fit.encode(values), fit.network.call("noise", values)


def _slopes(factors: Matrix, values: Matrix) -> Matrix:
    """The regression of each column on the factors. Returns (columns, factors)."""
    return (np.linalg.pinv(factors - factors.mean(axis=0)).astype(values.dtype) @ values).T


def _signs(shifts: pd.DataFrame, slopes: Matrix) -> Vector:
    """Each factor rises with its strongest perturbation, or, if it has none, with its leading gene."""
    pointers = slopes[np.abs(slopes).argmax(axis=0), np.arange(slopes.shape[1])]
    for row in sorted(shifts.to_numpy(), key=lambda row: np.abs(row).max()):
        pointers[np.abs(row).argmax()] = row[np.abs(row).argmax()]
    return np.where(pointers < 0, -1.0, 1.0)


def _written(screen: Screen, labels: list[str]) -> list[str]:
    """Where no label is a control, the one that stands in for it keeps its own name."""
    controls = screen.receipt.controls
    return [controls[0] if len(controls) == 1 and controls[0] else CONTROL, *labels[1:]]
