"""From a trained model to a `Fit`, and the graph that the model's Jacobian holds."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from crl_core.arrays import Matrix
from crl_core.edges import Edges, typical_slope
from crl_core.environments import Environments
from crl_core.fits import Fit, Recovery
from crl_core.methods.climb.model import Climb
from crl_core.methods.climb.phases import on_device
from crl_core.neural.frozen import freeze

# Enough for a mean slope to two digits.
SLOPE_ROWS = 2000


def edge_slopes(model: Climb, factors: Matrix, graph: Tensor) -> Matrix:
    """The typical dc_j/dc_i at fixed noise: (n, n), [source, target].

    It is -(du_j/dc_i) / (du_j/dc_j), so it has the zeros of the Jacobian of T^-1 (the paper's theorem 2).
    """
    c = on_device(np.random.default_rng(0).permutation(factors)[:SLOPE_ROWS], model).requires_grad_()
    with torch.enable_grad():
        totals = model.mechanisms.abduct(c, graph)[0].sum(dim=0)
        jacobian = torch.stack(
            [torch.autograd.grad(total, c, retain_graph=True)[0] for total in totals], dim=2
        )
    slopes = -(jacobian / jacobian.diagonal(dim1=1, dim2=2)[:, None]).cpu().double().numpy()
    return typical_slope(slopes) * (1 - np.eye(model.factors))


def as_fit(
    model: Climb,
    data: Environments,
    *,
    identified: bool,
    recovery: Recovery,
    guarantee: str,
    method: str,
    tests: Edges | None = None,
    warnings: Sequence[str] = (),
) -> Fit:
    """The model as a result. Its own graph gives the edges, if it is `identified`."""
    network = freeze(model, "climb", data.values.shape[1], model.sizes)
    factors = network.call("encode", data.values).astype(float)
    controls = factors[data.environment == 0]
    spread = np.where(np.ptp(controls, axis=0) > 0, controls.std(axis=0), 1)
    edges = (model.graph.cpu().numpy() > 0) & identified
    weights = edge_slopes(model, factors, model.graph) * spread[:, None] / spread
    return Fit(
        encoder=np.diag(1 / spread),
        offset=controls.mean(axis=0),
        **(tests or Edges.of(edges)).having(called=edges, weight=weights).matrices(),
        recovery=recovery,
        guarantee=guarantee,
        method=method,
        nonlinear=True,
        warnings=list(warnings),
        network=network,
        identified=identified,
    )
