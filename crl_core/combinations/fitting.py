"""Fitting the predictor and the decoder to the controls and the singles.

The latents are the cells' coordinates in a `Frame` in which the controls are N(0, I).
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy.special import chdtri

from crl_core.arrays import Index, Matrix, Vector
from crl_core.blocks import FanOut, pieces
from crl_core.combinations.cells import Chunked, ScreenCells, take_groups
from crl_core.combinations.decoding import (
    Decoder,
    count_decoder,
    fit_loadings,
    hurdle_decoder,
    normal_decoder,
)
from crl_core.combinations.denoising import Singles, denoise, raw_singles
from crl_core.combinations.forecasts import forecast
from crl_core.combinations.means import Means
from crl_core.combinations.predictor import CLOSED_FORM, Predictor, Responses
from crl_core.environments import Environments
from crl_core.linalg import Frame, map_spectrum
from crl_core.neural.training import Training
from crl_core.scores.estimators import find_estimator
from crl_core.scores.gaussian import shrunk_covariance
from crl_core.scores.mixture import Response, denoised_gaussian, fit_response
from crl_core.tables import by_rows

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
# The frame and the responders are fitted in turn; the frame has settled by then.
POOLING_ROUNDS = 4
# Escapers stand in for controls unless that moves a mean further than chance would at this level.
POOLING_LEVEL = 0.01
# Of the controls' variance. A single may have none, as where it leaves some pixels blank, and the inverse of
# such a covariance is no precision that the sampler can use.
LEAST_VARIANCE = 1e-3
# Counting noise keeps the alignment at 0.92 to 0.98 in simulations that follow the theory exactly.
FULL_ALIGNMENT = 0.9


@dataclass(frozen=True)
class Recipe:
    """program: (singles,), each single's program or -1. estimator: the name of the score estimator."""

    program: Index
    published: bool
    estimator: str
    training: Training


class _Reference:
    """The cells in which genes are regressed on latents, controls first. values: on the prediction scale."""

    def __init__(
        self, cells: ScreenCells, groups: Sequence[Index], offsets: Matrix, rng: np.random.Generator
    ) -> None:
        controls = groups[0][:REFERENCE_CONTROLS]
        perturbed = rng.permutation(np.concatenate([rows[:MOST_CELLS] for rows in groups[1:]]))
        rows = np.r_[controls, perturbed[:REFERENCE_PERTURBED]]
        self.controls, self.scale, self.offsets = len(controls), cells.scale, offsets
        self.size, self.batch = cells.size[rows], cells.batch[rows]
        self.block, self.coordinates = cells.matrix.take(rows), cells.coordinates.take(rows)
        self.values = cells.scaled(self.block, rows)

    def slopes(self, frame: Frame) -> Matrix:
        """Least squares of the batch-corrected genes on the latents, (k, genes)."""
        latents = frame(self.coordinates)
        solver = np.linalg.pinv(latents - latents.mean(axis=0))
        by_batch = np.array([np.bincount(self.batch, row, len(self.offsets)) for row in solver])
        return solver.astype(self.values.dtype) @ self.values - by_batch @ self.offsets


def fit_predictor(
    cells: ScreenCells,
    groups: Sequence[Index],
    measured: Means,
    recipe: Recipe,
    rng: np.random.Generator,
    fan_out: FanOut,
) -> tuple[Predictor, Decoder, list[int]]:
    """groups: the shuffled rows of the controls, then of each single. No other cell is used.

    measured: their means. Also returns the singles whose network was dropped.
    """
    reference = _Reference(cells, groups, measured.offsets, rng)
    singles, aligned, frame, controls = _singles(cells, groups, measured, reference, recipe)

    capped = [rows[:MOST_CELLS] for rows in groups[1:]]
    in_task = CELLS_IN_TASK * len(capped) // sum(map(len, capped))
    tasks = [capped[part] for part in pieces(len(capped), in_task)]
    fit_part = partial(_responses, cells.coordinates, frame, controls, recipe)
    fits = [fit for part in fan_out(fit_part, tasks, "groups of singles fitted") for fit in part]
    shift = np.array([fit.shift for fit in fits])
    responses = Responses(
        fraction=np.array([fit.fraction for fit in fits]),
        shift=shift,
        covariance=np.array([fit.covariance for fit in fits]),
        support=aligned,
        noise=_latent_noise(frame, cells.noise),
        slopes=reference.slopes(frame),
        estimator=recipe.estimator,
        networks=_networks(cells, groups, frame, np.linalg.norm(shift, axis=1), recipe),
    )
    decoder = _decoder(reference, frame, responses, measured, fan_out)
    nonnegative = decoder.kind != "normal"
    predictor = Predictor(singles, recipe.program, recipe.published, nonnegative, responses=responses)
    predictor, refused = vet_networks(predictor, rng)
    return predictor, decoder, refused


def _singles(
    cells: ScreenCells, groups: Sequence[Index], measured: Means, reference: _Reference, recipe: Recipe
) -> tuple[Singles, Vector, Frame, int]:
    """The singles' changes, their alignment, the latent frame, and the number of cells that it rests on."""
    controls = cells.coordinates.take(groups[0][:MOST_CONTROLS]).astype(float)
    raw, frame = raw_singles(measured, cells.own_gene), Frame.of(controls)
    singles = raw if recipe.published else denoise(raw)
    shifts = frame(cells.mean_coordinates(groups)[1:])
    aligned = alignment(raw, singles, shifts, reference.slopes(frame), _latent_noise(frame, cells.noise))

    # Only where a single follows the theory can its escapers be taken for controls.
    strongest = np.argsort(-np.linalg.norm(shifts, axis=1))
    chosen, pooled = 1 + strongest[aligned[strongest] == 1][:MOST_POOLED], None
    if len(chosen) and not recipe.published and recipe.estimator != "gaussian":
        parts = take_groups(cells.coordinates, [groups[i][:MOST_CELLS] for i in chosen])
        pooled = pool_escapers(controls, parts)
    if pooled is None:
        return singles, aligned, frame, len(controls)
    # On a genome-wide screen each of these tables is a gigabyte.
    del raw, singles
    (frame, unperturbed, corrections), values, rows = (
        pooled,
        by_rows(np.copy, measured.values),
        np.r_[0, chosen],
    )
    # A correction undoes the noise of the cells that were looked at, which in a large group are only some.
    looked = np.minimum(np.r_[MOST_CONTROLS, [MOST_CELLS] * len(chosen)] / [len(groups[i]) for i in rows], 1)
    values[rows] += looked[:, None] * corrections @ reference.slopes(frame)
    raw = raw_singles(replace(measured, values=values), cells.own_gene)
    del values
    return denoise(raw), aligned, frame, unperturbed


def alignment(raw: Singles, denoised: Singles, shifts: Matrix, slopes: Matrix, noise: Matrix) -> Vector:
    """How much of each single's change is a move along the controls' own variation, from 0 to 1.

    The theory lets a perturbation change only a variable that already varies between control cells. A change
    outside the latent space does not count, nor does one along which the controls vary by noise alone.

    shifts: (singles, k), the mean latents. slopes: (k, genes). noise: (k, k).
    """
    along = denoised.changes @ (slopes / denoised.gene_noise).T.astype(np.float32)
    along = (along * (shifts - shifts @ noise)).sum(axis=1)
    whole = FULL_ALIGNMENT * np.einsum("ig,ig,g->i", denoised.changes, raw.changes, 1 / denoised.gene_noise)
    return np.clip(np.divide(along, whole, out=np.zeros(len(whole)), where=whole > 0), 0, 1)


def pool_escapers(controls: Matrix, singles: Sequence[Matrix]) -> tuple[Frame, int, Matrix] | None:
    """Count the cells that escaped their perturbation as controls, which sharpens every mean.

    controls, and each of singles: (cells, d). Returns the frame, the number of cells that it rests on, and
    what to add to the mean (1 + singles, k) of each group in it. None if nothing escapes, or if the escapers
    are not like the controls.
    """
    frame, unperturbed, groups = Frame.of(controls), len(controls), [controls, *singles]
    for number in range(POOLING_ROUNDS + 1):
        fits = [fit_response(frame(cells), unperturbed) for cells in singles]
        if all(fit.fraction == 1 for fit in fits):
            return None
        if number < POOLING_ROUNDS:
            escaped = [1 - fit.responsibility(frame(cells)) for fit, cells in zip(fits, singles, strict=True)]
            weights = np.concatenate([np.ones(len(controls)), *escaped])
            frame, unperturbed = Frame.of(np.vstack(groups), weights), int(weights.sum())
    modelled = np.array([np.zeros(len(frame.rows)), *(fit.fraction * fit.shift for fit in fits)])
    corrections = modelled - [frame(cells).mean(axis=0) for cells in groups]
    surprise = (corrections**2).sum(axis=1) @ [len(cells) for cells in groups]
    return (frame, unperturbed, corrections) if surprise < chdtri(corrections.size, POOLING_LEVEL) else None


def _latent_noise(frame: Frame, covariance: Matrix | None) -> Matrix:
    """The coordinates' measurement error in the frame. It cannot exceed the controls' whole variance."""
    if covariance is None:
        return np.zeros((len(frame.rows), len(frame.rows)))
    return map_spectrum(frame.rows @ covariance @ frame.rows.T, lambda share: share.clip(0, 1))


def _responses(
    coordinates: Chunked, frame: Frame, controls: int, recipe: Recipe, groups: Sequence[Index]
) -> list[Response]:
    mixture = recipe.estimator != "gaussian"
    return [response(frame(x), controls, mixture, recipe.published) for x in take_groups(coordinates, groups)]


def response(white: Matrix, controls: int, mixture: bool, published: bool) -> Response:
    """One single's density: responders and escapers, or one Gaussian."""
    if mixture:
        return fit_response(white, controls)
    if published:
        covariance = map_spectrum(shrunk_covariance(white, controls), lambda x: x.clip(min=LEAST_VARIANCE))
        return Response(1.0, white.mean(axis=0), covariance)
    return denoised_gaussian(white, controls)


def _decoder(
    reference: _Reference, frame: Frame, responses: Responses, measured: Means, fan_out: FanOut
) -> Decoder:
    assert measured.variances is not None
    mean, variance = np.maximum(measured.values[0], 0, dtype=float), measured.variances[0].astype(float)
    if reference.scale == "counts":
        counts, sizes = reference.block, reference.size
        by_gene = counts if isinstance(counts, np.ndarray) else counts.tocsc()
        blocks = [by_gene[:, genes] for genes in pieces(len(mean), GENES_IN_TASK)]
        fit_block = partial(fit_loadings, sizes=sizes, latents=frame(reference.coordinates))
        loadings = np.hstack(fan_out(fit_block, blocks, "groups of genes fitted"))
        return count_decoder(loadings, responses.noise, mean, variance, sizes[: reference.controls])
    if reference.scale == "log" and reference.values.min() >= 0:
        seen = (reference.values[: reference.controls] > 0).mean(axis=0)
        return hurdle_decoder(responses.slopes, responses.noise, mean, variance, seen)
    return normal_decoder(responses.slopes, responses.noise, variance)


def _networks(
    cells: ScreenCells, groups: Sequence[Index], frame: Frame, strength: Vector, recipe: Recipe
) -> list[dict[str, Matrix]]:
    """The arrays of a neural score difference for each single that gets one."""
    networks: list[dict[str, Matrix]] = [{} for _ in strength]
    eligible = (recipe.program >= 0) & [len(rows) >= FEWEST_FOR_A_NETWORK for rows in groups[1:]]
    chosen = [single for single in np.argsort(-strength) if eligible[single]][:MOST_NETWORKS]
    if recipe.estimator in CLOSED_FORM or not chosen:
        return networks
    parts = take_groups(cells.coordinates, [groups[i][:MOST_CONTROLS] for i in (0, *np.add(chosen, 1))])
    environment = np.repeat(np.arange(len(parts)), [len(part) for part in parts])
    node = np.unique(recipe.program[chosen], return_inverse=True)[1]
    data = Environments(frame(np.vstack(parts)), environment, node)
    scores = find_estimator(recipe.estimator).estimate(data, recipe.training)
    for single, score in zip(chosen, scores, strict=True):
        networks[single] = dict(vars(score))
    return networks


def vet_networks(predictor: Predictor, rng: np.random.Generator) -> tuple[Predictor, list[int]]:
    """The predictor without the networks that cannot reproduce their own single, and those singles."""
    responses = predictor.responses
    if responses is None or not any(responses.networks):
        return predictor, []
    trained = [single for single, arrays in enumerate(responses.networks) if arrays]
    found = forecast(predictor, [(single,) for single in trained], rng)
    refused = [single for single, latents in zip(trained, found.latents, strict=True) if not latents.neural]
    networks = [{} if single in refused else arrays for single, arrays in enumerate(responses.networks)]
    return replace(predictor, responses=replace(responses, networks=networks)), refused
