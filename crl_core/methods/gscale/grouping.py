"""Pairs of environments, where it is not known that every environment has a partner."""

from dataclasses import replace

import numpy as np

from crl_core.arrays import Index
from crl_core.environments import Environments
from crl_core.methods.gscale.coordinates import find_chart
from crl_core.methods.gscale.images import method as images
from crl_core.methods.gscale.images.samples import Album
from crl_core.methods.gscale.images.smooth import smooth_components
from crl_core.methods.gscale.pairing import PAIRING_SAMPLES, match, pairing_costs
from crl_core.neural.training import Training

# What the stage `programs` asks of this module.
__all__ = ["PAIRING_SAMPLES", "group_in_pairs"]

# In simulations, true pairs cost up to 0.13 behind three tanh layers and in pictures. With one intervention
# on each node, a false pair mostly cost over 0.19, but a parent and its close child as little as 0.05.
PLAUSIBLE = 0.17


def group_in_pairs(data: Environments, nodes: int | None, seed: int) -> Index:
    """Match all environments, then part the dearest pairs: the implausible ones, or until there are `nodes`.

    Returns the node (m,) of each environment, numbered in order of appearance. It ignores `data.node`.
    """
    costs = pairing_costs(_view(replace(data, node=np.arange(len(data.node)) // 2), seed))
    node = match(costs)
    first, second = np.nonzero(np.triu(node[:, None] == node, 1))
    cheapest = np.argsort(costs[first, second], kind="stable")
    n_pairs = (costs[first, second] < PLAUSIBLE).sum() if nodes is None else max(len(node) - nodes, 0)
    partner, kept = np.arange(len(node)), cheapest[:n_pairs]
    partner[second[kept]] = first[kept]
    return np.unique(partner, return_inverse=True)[1]


def _view(data: Environments, seed: int) -> Environments:
    """Few coordinates in which a node is nearly one direction: a chart, or the most blurred pictures."""
    if data.image is None:
        return find_chart(data, None).locate(data)
    album = Album(data, Training(seed))
    return images.pairing_views(album, smooth_components(album, data.nodes), seed)[0]
