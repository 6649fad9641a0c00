"""LSCALE-I as the paper states it: Algorithm 1 (stages L1 to L3) and Algorithm 2.

Everything is read from R_i = E[d_i d_i'], the second moment of node i's score difference, (n, d, d).
Encoder rows have unit length, so the thresholds are in the data's own units.
"""

import numpy as np

from crl_core.arrays import Index, Mask, Matrix, Stack
from crl_core.graphs import closure, select_acyclic, surrounding, topological_order
from crl_core.linalg import residual_row

# lambda_G from Table 17, by (exact scores, hard interventions, nonlinear mechanisms).
THRESHOLDS = {
    (True, True, False): 1e-3,
    (True, True, True): 1e-3,
    (True, False, False): 1e-4,
    (True, False, True): 1e-3,
    (False, True, False): 0.1,
    (False, True, True): 0.05,
    (False, False, False): 1e-3,
    (False, False, True): 0.1,
}
# lambda_eigv from Appendix E.1. It is at most ten times lambda_G there, which lets one setting lower both.
RANK_THRESHOLD, RANK_FACTOR = 0.01, 10


def estimate_encoder(correlations: Stack) -> Matrix:
    """Stage L1: the top eigenvector of each R_i, (n, d). It reads node i and its parents (Theorem 1)."""
    return np.linalg.eigh(correlations)[1][:, :, -1]


def estimate_graph(encoder: Matrix, correlations: Stack, threshold: float) -> Mask:
    """Stage L2: j -> i if latent j's score changes in node i's environment.

    The change is a mean square, as in the authors' scripts. A cycle loses its weakest edge.
    """
    decoder = np.linalg.pinv(encoder)
    changes = np.einsum("aj,iab,bj->ji", decoder, correlations, decoder, optimize=True)
    return select_acyclic(changes >= threshold, changes)


def unmix(encoder: Matrix, covariances: Stack, graph: Mask) -> Matrix:
    """Stage L3: regress each latent on its parents where it is intervened on, and keep the residual.

    After a hard intervention the two are independent, so what is found is mixing. covariances: (n, d, d).
    """
    encoder = encoder.copy()
    for node in topological_order(graph):
        encoder[node] = residual_row(encoder @ covariances[node] @ encoder.T, node, graph[:, node]) @ encoder
    return encoder / np.linalg.norm(encoder, axis=1, keepdims=True).clip(min=np.finfo(float).tiny)


def algorithm_1(correlations: Stack, covariances: Stack, hard: bool, threshold: float) -> tuple[Matrix, Mask]:
    """The encoder, and the graph if `hard`, else its transitive closure."""
    encoder = estimate_encoder(correlations)
    graph = estimate_graph(encoder, correlations, threshold)
    if not hard:
        return encoder, closure(graph)
    encoder = unmix(encoder, covariances, closure(graph))
    # As in the authors' scripts, stage L3 can only remove edges.
    return encoder, estimate_graph(encoder, correlations, threshold) & graph


def algorithm_2(correlations: Stack, order: Index, threshold: float) -> tuple[Matrix, Mask]:
    """The encoder and the graph from soft interventions, when R_i spans all of node i's parents.

    Then two column spaces share one dimension for each common parent, and one more if there is an edge.
    """
    floor = min(RANK_THRESHOLD, RANK_FACTOR * threshold)
    ranks, graph = _rank(correlations, floor), np.zeros((len(order),) * 2, dtype=bool)
    for position, target in enumerate(order):
        for source in order[:position]:
            shared = ranks[source] + ranks[target] - _rank(correlations[source] + correlations[target], floor)
            graph[source, target] = shared > (graph[:, source] & graph[:, target]).sum()
    outside = [
        axes[:, : -max(rank, 1)] for axes, rank in zip(np.linalg.eigh(correlations)[1], ranks, strict=True)
    ]
    encoder = np.empty(correlations.shape[:2])
    for node, mixed in enumerate(surrounding(graph).sum(axis=0)):
        barred = np.hstack([outside[other] for other in (node, *np.flatnonzero(graph[node]))])
        common = np.linalg.eigh(barred @ barred.T)[1][:, : 1 + mixed]
        encoder[node] = common @ np.linalg.eigh(common.T @ correlations[node] @ common)[1][:, -1]
    return encoder, graph


def _rank(matrices: Stack, floor: float) -> Index:
    return (np.linalg.eigvalsh(matrices) > floor).sum(axis=-1)
