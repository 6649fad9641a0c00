"""Fitting the predictor and the decoder to the cells of the controls and the singles."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from crl_core.arrays import Block, Index, Matrix, Vector
from crl_core.blocks import pieces
from crl_core.combinations.counts import fit_loadings
from crl_core.combinations.decoding import Decoder, count_decoder, hurdle_decoder, normal_decoder
from crl_core.combinations.denoising import Singles, denoise, raw_singles
from crl_core.combinations.forecasts import vet_networks
from crl_core.combinations.means import Means, add_up
from crl_core.combinations.predictor import CLOSED_FORM, Predictor, Responses
from crl_core.combinations.responses import Frame, control_frame, pool_escapers, response, support
from crl_core.environments import Environments
from crl_core.neural.training import Training
from crl_core.preprocessing.normalisation import dense
from crl_core.scores.estimators import find_estimator
from crl_core.scores.mixture import Response
from crlflow.data.cache.matrices import CellMatrix
from crlflow.tasks.combinations.cells import Cells
from crlflow.tasks.parallel import fan_out

# Beyond these numbers of cells, a covariance in tens of dimensions hardly improves.
MOST_CONTROLS, MOST_CELLS = 10_000, 2_000
# The genes are regressed on the latents in this many controls and this many perturbed cells.
REFERENCE_CONTROLS, REFERENCE_PERTURBED = 1_000, 4_000
# The sizes of one parallel task. Each task of cells reads all the coordinates.
CELLS_IN_TASK, GENES_IN_TASK = 50_000, 250
# Networks are trained together, so only the strongest singles get one; the rest keep their mixtures.
MOST_NETWORKS = 40
# With fewer cells, under five are left to tell when a network should stop learning.
FEWEST_FOR_A_NETWORK = 50
# The escapers of this many singles outnumber the controls of most screens.
MOST_POOLED = 20


@dataclass(frozen=True)
class Recipe:
    """program: (singles,), each single's program or -1. estimator: the name of the score estimator."""

    program: Index
    published: bool
    estimator: str
    training: Training


@dataclass(frozen=True)
class Trained:
    """measured: the controls' and singles' means. offsets: (batches, genes), removed from them.

    refused: the singles whose network was dropped.
    """

    predictor: Predictor
    decoder: Decoder
    measured: Means
    offsets: Matrix
    refused: list[int]


@dataclass(frozen=True)
class _Reference:
    """The cells in which genes are regressed on latents, controls first. values: on the prediction scale."""

    rows: Index
    controls: int
    block: Block
    values: Block
    coordinates: Matrix
    batch: Index
    offsets: Matrix

    def slopes(self, frame: Frame) -> Matrix:
        """Least squares of the batch-corrected genes on the latents, (k, genes)."""
        latents = frame(self.coordinates)
        solver = np.linalg.pinv(latents - latents.mean(axis=0))
        by_batch = np.array([np.bincount(self.batch, row, len(self.offsets)) for row in solver])
        return solver.astype(self.values.dtype) @ self.values - by_batch @ self.offsets


def train(cells: Cells, groups: Sequence[Index], recipe: Recipe, rng: np.random.Generator) -> Trained:
    """groups: the shuffled rows of the controls, then of each single. No other cell is used."""
    measured, offsets = _measure(cells, groups)
    reference = _reference(cells, groups, offsets, rng)
    singles, supports, frame = _singles(cells, groups, measured, reference, recipe)

    capped = [rows[:MOST_CELLS] for rows in groups[1:]]
    in_task = CELLS_IN_TASK * len(capped) // sum(map(len, capped))
    tasks = [capped[part] for part in pieces(len(capped), in_task)]
    parts = fan_out(partial(_responses, cells.coordinates, frame, recipe), tasks, "groups of singles fitted")
    fits = [fit for part in parts for fit in part]
    shift = np.array([fit.shift for fit in fits])
    responses = Responses(
        fraction=np.array([fit.fraction for fit in fits]),
        shift=shift,
        covariance=np.array([fit.covariance for fit in fits]),
        support=supports,
        noise=frame.noise(cells.noise),
        slopes=reference.slopes(frame),
        estimator=recipe.estimator,
        networks=_networks(cells, groups, frame, np.linalg.norm(shift, axis=1), recipe),
    )
    decoder = _decoder(cells, reference, frame, responses, measured)
    predictor = Predictor(
        singles, recipe.program, recipe.published, decoder.kind != "normal", responses=responses
    )
    predictor, refused = vet_networks(predictor, rng)
    return Trained(predictor, decoder, measured, offsets, refused)


def _measure(cells: Cells, groups: Sequence[Index]) -> tuple[Means, Matrix]:
    sums = cells.sums(groups)
    offsets = sums.batch_offsets()
    return sums.means(offsets), offsets


def _reference(
    cells: Cells, groups: Sequence[Index], offsets: Matrix, rng: np.random.Generator
) -> _Reference:
    controls = groups[0][:REFERENCE_CONTROLS]
    perturbed = rng.permutation(np.concatenate([rows[:MOST_CELLS] for rows in groups[1:]]))
    rows = np.r_[controls, perturbed[:REFERENCE_PERTURBED]]
    block, coordinates = cells.matrix.take(rows), cells.coordinates.take(rows)
    return _Reference(
        rows, len(controls), block, cells.scaled(block, rows), coordinates, cells.batch[rows], offsets
    )


def _singles(
    cells: Cells, groups: Sequence[Index], measured: Means, reference: _Reference, recipe: Recipe
) -> tuple[Singles, Vector, Frame]:
    """The singles' changes, their support, and the latent frame."""
    controls = cells.coordinates.take(groups[0][:MOST_CONTROLS])
    raw, frame = raw_singles(measured, cells.own_gene), control_frame(controls)
    singles = raw if recipe.published else denoise(raw)
    shape = len(groups), controls.shape[1]
    sums = add_up(cells.coordinates.chunks(), cells.conditions(groups), np.zeros_like(cells.batch), shape)
    shifts = frame(sums.values[1:] / sums.cells[1:])
    supports = support(raw, singles, shifts, reference.slopes(frame), frame.noise(cells.noise))

    # Only where a single follows the theory can its escapers be taken for controls.
    strongest = np.argsort(-np.linalg.norm(shifts, axis=1))
    chosen = 1 + strongest[supports[strongest] == 1][:MOST_POOLED]
    if recipe.published or recipe.estimator == "gaussian" or not len(chosen):
        return singles, supports, frame
    pooled = pool_escapers(controls, _take(cells.coordinates, [groups[i][:MOST_CELLS] for i in chosen]))
    if pooled is None:
        return singles, supports, frame
    # On a genome-wide screen each of these tables is a gigabyte.
    del raw, singles
    (frame, corrections), values = pooled, measured.values.copy()
    # A correction undoes the noise of the cells that were looked at, which in a large group are only some.
    looked = np.minimum(np.r_[MOST_CONTROLS, [MOST_CELLS] * len(chosen)] / sums.cells[np.r_[0, chosen], 0], 1)
    values[np.r_[0, chosen]] += looked[:, None] * corrections @ reference.slopes(frame)
    raw = raw_singles(replace(measured, values=values), cells.own_gene)
    del values
    return denoise(raw), supports, frame


def _take(coordinates: CellMatrix, groups: Sequence[Index]) -> list[Matrix]:
    return np.split(coordinates.take(np.concatenate(groups)), np.cumsum([len(rows) for rows in groups])[:-1])


def _responses(
    coordinates: CellMatrix, frame: Frame, recipe: Recipe, groups: Sequence[Index]
) -> list[Response]:
    mixture = recipe.estimator != "gaussian"
    return [response(frame(x), frame.controls, mixture, recipe.published) for x in _take(coordinates, groups)]


def _decoder(
    cells: Cells, reference: _Reference, frame: Frame, responses: Responses, measured: Means
) -> Decoder:
    assert measured.variances is not None
    mean, variance = np.maximum(measured.values[0], 0, dtype=float), measured.variances[0].astype(float)
    if cells.scale == "counts":
        counts, sizes = reference.block, cells.size[reference.rows]
        by_gene = counts if isinstance(counts, np.ndarray) else counts.tocsc()
        blocks = [by_gene[:, genes] for genes in pieces(len(mean), GENES_IN_TASK)]
        loadings = np.hstack(fan_out(partial(_loadings, sizes, frame(reference.coordinates)), blocks))
        return count_decoder(loadings, responses.noise, mean, variance, sizes[: reference.controls])
    if cells.scale == "log" and reference.values.min() >= 0:
        seen = (reference.values[: reference.controls] > 0).mean(axis=0)
        return hurdle_decoder(responses.slopes, responses.noise, mean, variance, seen)
    return normal_decoder(responses.slopes, responses.noise, variance)


def _loadings(sizes: Vector, latents: Matrix, counts: Block) -> Matrix:
    return fit_loadings(dense(counts), sizes, latents)


def _networks(
    cells: Cells, groups: Sequence[Index], frame: Frame, strength: Vector, recipe: Recipe
) -> list[dict[str, Matrix]]:
    """The arrays of a neural score difference for each single that gets one."""
    networks: list[dict[str, Matrix]] = [{} for _ in strength]
    eligible = (recipe.program >= 0) & [len(rows) >= FEWEST_FOR_A_NETWORK for rows in groups[1:]]
    chosen = [single for single in np.argsort(-strength) if eligible[single]][:MOST_NETWORKS]
    if recipe.estimator in CLOSED_FORM or not chosen:
        return networks
    parts = _take(cells.coordinates, [groups[i][:MOST_CONTROLS] for i in (0, *np.add(chosen, 1))])
    environment = np.repeat(np.arange(len(parts)), [len(part) for part in parts])
    node = np.unique(recipe.program[chosen], return_inverse=True)[1]
    data = Environments(frame(np.vstack(parts)), environment, node)
    for single, score in zip(
        chosen, find_estimator(recipe.estimator).estimate(data, recipe.training), strict=True
    ):
        networks[single] = dict(score.arrays())
    return networks
