"""The causal order of latents, read from their own interventions."""

import numpy as np

from crl_core.arrays import Index, Matrix
from crl_core.environments import Environments
from crl_core.graphs import select_acyclic, topological_order
from crl_core.mechanisms.basis import dependence_probes


def dependence(latents: Environments) -> Matrix:
    """[i, j]: the share of z_j's variance that z_i explains where i is intervened on. Returns (n, n).

    A hard intervention makes z_i independent of all but its descendants, so the rest are 0.
    """
    n, shares = latents.nodes, np.zeros((latents.nodes, latents.nodes))
    for node in range(n):
        z = latents.values[np.r_[False, latents.node == node][latents.environment], :n].astype(float)
        z -= z.mean(axis=0)
        if z.std(axis=0).all():
            probes = dependence_probes(z[:, node], z[:, :0])[0]
            probes -= probes.mean(axis=0)
            shares[node] = (probes @ np.linalg.lstsq(probes, z)[0]).var(axis=0) / z.var(axis=0)
    return shares * ~np.eye(n, dtype=bool)


def causal_order(latents: Environments) -> Index:
    """The order in which each node comes before those that depend on it more than it does on them."""
    shares = dependence(latents)
    return topological_order(select_acyclic(shares > shares.T, shares - shares.T))
