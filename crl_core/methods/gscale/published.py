"""GSCALE-I as Varici et al. state it: Algorithm 3, with the loss of their equation 302.

Stage G2, and equations 86 and 90, are printed with the wrong pair of scores. As Lemma 9's proof shows, they
compare an interventional score with the observational one.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from crl_core.arrays import Mask, Matrix, Stack
from crl_core.edges import Edges
from crl_core.environments import Environments
from crl_core.fits import Fit, FitOptions
from crl_core.graphs import select_acyclic
from crl_core.methods.gscale import verdict
from crl_core.methods.gscale.coders import Coder
from crl_core.methods.gscale.coordinates import Chart
from crl_core.methods.gscale.differences import Scores
from crl_core.methods.gscale.edges import LEAST_MARGIN, direct_edges
from crl_core.neural.descent import Objective, Schedule, find_device, seeded, train
from crl_core.neural.memory import batch_size
from crl_core.neural.training import Training

# The paper's: lambda in equation 302, and Table 17's thresholds for exact and for estimated scores.
RECONSTRUCTION = 1.0
EXACT_THRESHOLD, ESTIMATED_THRESHOLD = 0.01, 2.0
# In place of its 30,000 steps of RMSprop. The rate must fall to nothing for an L1 loss to settle.
SCHEDULE = Schedule(learning_rate=0.02, steps=200, anneal=10, clip=1.0)
BATCH, HELD_OUT = 256, 0.2
# The score change matrix should be the identity. In collapsed fits some diagonal entry is under 0.02.
LEAST_DIAGONAL = 0.1
# A column with another entry of this share of its diagonal mixes about 1% of another latent's variance in.
MOST_OFF_DIAGONAL = 0.1

COLLAPSED = (
    "the published algorithm collapsed to the trivial solution, in which a latent variable's score does not "
    "change under its own interventions"
)
NOT_DIAGONAL = (
    "on held-out samples, the interventions on one variable change the score of another latent variable by "
    "{0:.0%} of their own, where the theorem needs none"
)
NOISY = "the published algorithm would read measurement noise, and cells that escape, as edges"


def score_change_matrix(jacobians: Tensor, differences: Tensor) -> Tensor:
    """D[i, m] = E |J' d_m|_i (equation 72), where J' d is a score difference of the latents (Lemma 2).

    jacobians: (cells or 1, latents, k), the decoder's, transposed. differences: (cells, m, k).
    """
    return (jacobians @ differences.mT).abs().mean(dim=0)


def score_change_loss(coder: Coder, points: Tensor, changes: Tensor) -> Tensor:
    """|D_t - I|_1 + lambda E |decode(encode(x)) - x|^2, the last in the units of x, or of its arctanh.

    A hidden latent's row of D_t is to be zero, as in Theorem 5. points: (cells, k). changes: (cells, n, k).
    """
    z = (
        coder.encoder(points)
        if coder.width
        else points @ torch.linalg.pinv(coder.decoder.linear.weight.detach()).T
    )
    rebuilt, jacobians = coder.decoder.with_jacobian(z)
    matrix, missed = score_change_matrix(jacobians, changes), rebuilt - points
    sparsity = (matrix - torch.eye(*matrix.shape, device=matrix.device)).abs().sum()
    return (
        sparsity + RECONSTRUCTION * (missed @ (coder.axes @ coder.axes.T).to(missed) * missed).sum(1).mean()
    )


def estimate_encoder(chart: Chart, scores: Scores, hidden: int, width: int, training: Training) -> Coder:
    """Stage G1, from a random rotation of the leading coordinates.

    A single layer's encoder is its decoder's pseudo-inverse (equation 110).
    """
    n, device = scores.changes.shape[1], find_device(training.device)
    rotation = np.linalg.qr(np.random.default_rng(training.seed).standard_normal((n + hidden,) * 2)).Q
    with seeded(training.seed):
        coder = Coder.starting(chart, rotation @ np.eye(n + hidden, len(chart.axes)), n, width)
    trained = nn.ModuleList([coder.encoder, coder.decoder]).to(device)
    points, changes = (
        torch.tensor(a, dtype=torch.float32, device=device) for a in (scores.points, scores.changes)
    )
    held = _held(scores)

    def loss(rows: Tensor) -> Tensor:
        return score_change_loss(coder, points[rows], changes[rows])

    objective = Objective(
        lambda generator: loss(torch.randint(held, len(points), (batch_size(BATCH),), generator=generator)),
        lambda: loss(torch.arange(held)),
    )
    train("score changes", trained, objective, SCHEDULE, training)
    trained.cpu()
    if not width:
        coder.encoder.set_linear(np.linalg.pinv(coder.decoder.linear.weight.detach().numpy()))
    return coder


def conclude(
    coder: Coder,
    scores: Scores,
    latents: Environments,
    options: FitOptions,
    complete: bool,
    exact: bool = False,
    noisy: bool = False,
) -> Fit:
    """The graph and the guarantee, if the held-out score changes or the default's checks bear them out.

    complete: the latents account for the data. exact: the scores are an oracle's. noisy: the data are.
    """
    threshold = options.threshold or (EXACT_THRESHOLD if exact else ESTIMATED_THRESHOLD)
    edges, network = estimate_graph(coder, scores, latents, threshold, options.fdr), coder.frozen()
    method = (
        "Latent variables and edges were estimated by Algorithm 3 of GSCALE-I (Varici et al.) with "
        f"{'a neural encoder' if coder.width else 'one tanh layer'} and a threshold of {threshold:g}."
    )
    fit = verdict.assemble(latents, network, Edges.of(edges), method)
    held = _held(scores)
    matrix = _latent_changes(coder, scores.points[:held], scores.changes[:held])
    if not np.diag(matrix).min() >= LEAST_DIAGONAL:
        return fit.withheld(COLLAPSED)
    if noisy:
        return fit.withheld(NOISY)
    if exact and complete and options.intervention == "hard" and np.bincount(latents.node).min() > 1:
        mixing = (matrix / np.diag(matrix) - np.eye(len(matrix))).max()
        return fit if mixing <= MOST_OFF_DIAGONAL else fit.withheld(NOT_DIAGONAL.format(mixing))
    # Errors in the scores fill the matrix and pass a threshold, so the samples must show latents and edges.
    tested = verdict.conclude(latents, network, options, verdict.Evidence(method, complete))
    both = replace(tested, edges=tested.edges & edges)
    standard = replace(latents, values=(latents.values - both.offset) @ both.encoder)
    return replace(both, weights=verdict.refit(standard, both))


def _held(scores: Scores) -> int:
    """The number of points, from the first, that are not trained on."""
    return max(int(HELD_OUT * len(scores.points)), 1)


def estimate_graph(coder: Coder, scores: Scores, latents: Environments, threshold: float, fdr: float) -> Mask:
    """Stage G2: i is a parent of m if intervening on m changes the score along i by more than `threshold`.

    Of edges that would form a cycle, the weakest is left out.
    """
    n, (first, second) = latents.nodes, scores.couples
    if latents.counts[0]:
        strength = _latent_changes(coder, scores.points, scores.values[:, first] - scores.values[:, :1])
        return select_acyclic((strength > threshold) & ~np.eye(n, dtype=bool), strength)
    # Theorem 7. Interventions on m and j differ along the parents of both, so m's own are common to all j.
    across = [
        _latent_changes(coder, scores.points, scores.values[:, first] - scores.values[:, [j]]) for j in second
    ]
    strength = np.where(np.eye(n, dtype=bool)[:, None], np.inf, across).min(axis=0)
    candidates = (strength > threshold) & ~np.eye(n, dtype=bool)
    # That leaves in doubt a node that is a parent of all others but m. Tests of independence settle it.
    doubtful = candidates.sum(axis=1, keepdims=True) == n - 1
    return select_acyclic(candidates & (~doubtful | direct_edges(latents, LEAST_MARGIN, fdr).graph), strength)


@torch.no_grad()
def _latent_changes(coder: Coder, points: Matrix, differences: Stack) -> Matrix:
    """The nodes' rows of the score change matrix, (n, m)."""
    jacobians = coder.decoder.with_jacobian(coder.encoder(torch.tensor(points, dtype=torch.float32)))[1]
    return score_change_matrix(jacobians, torch.tensor(differences, dtype=torch.float32))[
        : coder.nodes
    ].numpy()
