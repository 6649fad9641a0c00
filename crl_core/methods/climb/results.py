"""From a trained model to a `Fit`, and the graph that the model's Jacobian holds."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from crl_core.arrays import Matrix
from crl_core.environments import Environments
from crl_core.fits import Fit, Recovery
from crl_core.inference.calling import EdgeTests
from crl_core.methods.climb.model import Climb
from crl_core.methods.climb.phases import on_device
from crl_core.neural.frozen import freeze

# Enough for a mean slope to two digits.
SLOPE_ROWS = 2000


def edge_slopes(model: Climb, factors: Matrix, graph: Tensor) -> Matrix:
    """The root mean square of dc_j/dc_i at fixed noise, signed as its mean: (n, n), [source, target].

    It is -(du_j/dc_i) / (du_j/dc_j), so it has the zeros of the Jacobian of T^-1 (the paper's theorem 2).
    """
    c = on_device(factors[:SLOPE_ROWS], model).requires_grad_()
    with torch.enable_grad():
        totals = model.mechanisms.abduct(c, graph)[0].sum(dim=0)
        jacobian = torch.stack(
            [torch.autograd.grad(total, c, retain_graph=True)[0] for total in totals], dim=2
        )
    slopes = -(jacobian / jacobian.diagonal(dim1=1, dim2=2)[:, None]).cpu().double().numpy()
    return np.copysign(np.sqrt((slopes**2).mean(axis=0)), slopes.mean(axis=0)) * (1 - np.eye(model.factors))


def as_fit(
    model: Climb,
    data: Environments,
    *,
    identified: bool,
    recovery: Recovery,
    guarantee: str,
    method: str,
    tests: EdgeTests | None = None,
    warnings: Sequence[str] = (),
) -> Fit:
    """The model as a result. Its own graph gives the edges, if it is `identified`."""
    network = freeze(model, "climb", data.values.shape[1], model.sizes)
    factors = network.call("encode", data.values).astype(float)
    controls = factors[data.environment == 0]
    spread = np.where(np.ptp(controls, axis=0) > 0, controls.std(axis=0), 1)
    edges = (model.graph.cpu().numpy() > 0) & identified
    sample = np.random.default_rng(0).permutation(factors)
    untested = np.full(edges.shape, np.nan)
    return Fit(
        encoder=np.diag(1 / spread),
        offset=controls.mean(axis=0),
        edges=edges,
        weights=np.where(edges, edge_slopes(model, sample, model.graph) * spread[:, None] / spread, 0),
        p_values=tests.p_values if tests else untested,
        q_values=tests.q_values if tests else untested,
        support=tests.support if tests else untested,
        kind="direct",
        recovery=recovery,
        guarantee=guarantee,
        method=method,
        nonlinear=True,
        warnings=list(warnings),
        network=network,
        identified=identified,
    )
