"""Fitting the predictor and the decoder to the cells of the controls and the singles."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from crl_core import progress
from crl_core.arrays import Index, Matrix, Vector
from crl_core.combinations.counts import fit_loadings
from crl_core.combinations.decoding import Decoder, count_decoder, hurdle_decoder, normal_decoder
from crl_core.combinations.denoising import denoise, raw_singles
from crl_core.combinations.means import Means
from crl_core.combinations.predictor import Predictor, Responses
from crl_core.combinations.responses import Frame, control_frame, response, support
from crl_core.environments import Environments
from crl_core.scores.estimators import find_estimator
from crl_core.scores.mixture import Response
from crl_core.screens.normalisation import Block, dense
from crl_core.training import Training
from crlflow.data.matrices import CellMatrix
from crlflow.tasks.combinations.cells import Cells
from crlflow.tasks.parallel import fan_out

CLOSED_FORM = ("gaussian", "mixture")
# Beyond these numbers of cells, a covariance in tens of dimensions hardly improves.
MOST_CONTROLS, MOST_CELLS = 10_000, 2_000
# The genes are regressed on the latents in this many controls and this many perturbed cells.
REFERENCE_CONTROLS, REFERENCE_PERTURBED = 1_000, 4_000
# The sizes of one parallel task.
SINGLES_IN_TASK, GENES_IN_TASK = 250, 1_000
# Networks are trained together, so only the strongest singles get one; the rest keep their mixtures.
MOST_NETWORKS = 40


@dataclass(frozen=True)
class Recipe:
    """program: (singles,), each single's program or -1. estimator: the name of the score estimator."""

    program: Index
    published: bool
    estimator: str
    training: Training


@dataclass(frozen=True)
class Trained:
    """measured: the controls' and singles' means. offsets: (batches, genes), removed from them."""

    predictor: Predictor
    decoder: Decoder
    measured: Means
    offsets: Matrix


def train(cells: Cells, groups: Sequence[Index], recipe: Recipe, rng: np.random.Generator) -> Trained:
    """groups: the shuffled rows of the controls, then of each single. No other cell is used."""
    sums = cells.sums(groups)
    offsets = sums.batch_offsets()
    measured = sums.means(offsets)
    raw = raw_singles(measured, cells.own_gene)
    singles = raw if recipe.published else denoise(raw)

    frame = control_frame(cells.coordinates.take(groups[0][:MOST_CONTROLS]))
    capped = [rows[:MOST_CELLS] for rows in groups[1:]]
    tasks = [capped[first : first + SINGLES_IN_TASK] for first in range(0, len(capped), SINGLES_IN_TASK)]
    fits = [
        fit for part in fan_out(partial(_responses, cells.coordinates, frame, recipe), tasks) for fit in part
    ]
    fraction, shift = np.array([fit.fraction for fit in fits]), np.array([fit.shift for fit in fits])

    controls = groups[0][:REFERENCE_CONTROLS]
    rows = np.r_[controls, rng.permutation(np.concatenate(capped))[:REFERENCE_PERTURBED]]
    block, latents = cells.matrix.take(rows), frame(cells.coordinates.take(rows))
    values, noise = cells.scaled(block, rows), frame.noise(cells.noise)
    slopes = _slopes(values, latents, cells.batch[rows], offsets)
    responses = Responses(
        fraction=fraction,
        shift=shift,
        covariance=np.array([fit.covariance for fit in fits]),
        support=support(raw, singles, fraction[:, None] * shift, slopes, noise),
        noise=noise,
        slopes=slopes,
        estimator=recipe.estimator,
        networks=_networks(cells, groups, frame, np.linalg.norm(shift, axis=1), recipe),
    )
    nonnegative = cells.scale != "continuous" and values.min() >= 0
    assert measured.variances is not None
    mean, variance = np.maximum(measured.values[0], 0), measured.variances[0]
    if cells.scale == "counts":
        loadings = _loadings(block, cells.size[rows], latents)
        decoder = count_decoder(loadings, noise, mean, variance, cells.size[groups[0]])
    elif nonnegative:
        decoder = hurdle_decoder(slopes, noise, mean, variance, (values[: len(controls)] > 0).mean(axis=0))
    else:
        decoder = normal_decoder(slopes, noise, variance)
    predictor = Predictor(singles, recipe.program, recipe.published, bool(nonnegative), responses=responses)
    return Trained(predictor, decoder, measured, offsets)


def _white(coordinates: CellMatrix, frame: Frame, groups: Sequence[Index]) -> list[Matrix]:
    white = frame(coordinates.take(np.concatenate(groups)))
    return np.split(white, np.cumsum([len(rows) for rows in groups])[:-1])


def _responses(
    coordinates: CellMatrix, frame: Frame, recipe: Recipe, groups: Sequence[Index]
) -> list[Response]:
    mixture = recipe.estimator != "gaussian"
    return [
        response(x, frame.controls, mixture, recipe.published) for x in _white(coordinates, frame, groups)
    ]


def _slopes(values: Block, latents: Matrix, batch: Index, offsets: Matrix) -> Matrix:
    """Least squares of the batch-corrected genes on the latents, (k, genes)."""
    solver = np.linalg.pinv(latents - latents.mean(axis=0))
    by_batch = np.array([np.bincount(batch, row, len(offsets)) for row in solver])
    return solver @ values - by_batch @ offsets


def _loadings(counts: Block, sizes: Vector, latents: Matrix) -> Matrix:
    blocks = [counts[:, first : first + GENES_IN_TASK] for first in range(0, counts.shape[1], GENES_IN_TASK)]
    return np.hstack(fan_out(partial(_block_loadings, sizes, latents), blocks))


def _block_loadings(sizes: Vector, latents: Matrix, counts: Block) -> Matrix:
    return fit_loadings(dense(counts), sizes, latents)


def _networks(
    cells: Cells, groups: Sequence[Index], frame: Frame, strength: Vector, recipe: Recipe
) -> list[dict[str, Matrix]]:
    """The arrays of a neural score difference for each single that gets one."""
    networks: list[dict[str, Matrix]] = [{} for _ in strength]
    chosen = [single for single in np.argsort(-strength) if recipe.program[single] >= 0][:MOST_NETWORKS]
    if recipe.estimator in CLOSED_FORM or not chosen:
        return networks
    progress.report("neural scores", 0, len(chosen))
    parts = _white(cells.coordinates, frame, [groups[i][:MOST_CONTROLS] for i in (0, *np.add(chosen, 1))])
    environment = np.repeat(np.arange(len(parts)), [len(part) for part in parts])
    data = Environments(
        np.vstack(parts), environment, np.unique(recipe.program[chosen], return_inverse=True)[1]
    )
    for single, score in zip(
        chosen, find_estimator(recipe.estimator).estimate(data, recipe.training), strict=True
    ):
        networks[single] = dict(score.arrays())
    return networks
