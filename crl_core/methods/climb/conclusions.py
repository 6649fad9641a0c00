"""From a trained model to a `Fit`: what it has identified, and the weights that its Jacobian holds."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from crl_core.arrays import Matrix
from crl_core.edges import Edges, typical_slope
from crl_core.environments import Environments
from crl_core.fits import Fit, Recovery, state_guarantee
from crl_core.methods.climb.model import Climb
from crl_core.methods.climb.structure import Structure
from crl_core.methods.climb.unmixing import Rotation
from crl_core.neural.frozen import freeze

# In radians. A rotation by two standard errors of this size costs 2% of a correlation.
LOOSE_ROTATION = 0.1
MODEL = (
    "the number of factors is right, the mixing is piecewise linear, and the noise is a Gaussian mixture "
    "whose components differ in their variances"
)
# Enough for a mean slope to two digits.
SLOPE_ROWS = 2000


@dataclass(frozen=True)
class Conclusion:
    """structure: None unless the rotation is supported. errors: (n, n), of a rotation between two noises.

    settled: False if the fit's start ran out of steps.
    """

    rotation: Rotation
    structure: Structure | None
    errors: Matrix
    settled: bool

    @property
    def identified(self) -> bool:
        """The decoder is sparse, and the edges are not all as good reversed."""
        if self.structure is None:
            return False
        edges = self.structure.tests.graph
        return not edges.any() or bool((edges & ~self.structure.doubtful).any())

    @property
    def recovery(self) -> Recovery:
        return "componentwise" if self.structure else "noise"

    @property
    def guarantee(self) -> str:
        if self.identified:
            return state_guarantee("componentwise", "direct", f"each feature reads few factors, {MODEL}")
        if self.structure:
            return (
                "The graph is not identified, and no edge is called: the factors depend on each other, but "
                "each edge fits as well reversed. They are identified if each feature reads few of them."
            )
        return (
            "The graph is not identified, and no edge is called: the decoder could absorb any of them. "
            "Each latent variable is at best a factor's own noise, without what its parents pass to it. "
            f"This holds if {MODEL}."
        )

    @property
    def evidence(self) -> str:
        """What the sparse rotation found, in a sentence."""
        found = f"After the sparse rotation {self.rotation.zeros:.0%} of the decoder's slopes are near zero"
        if self.rotation.zeros >= self.rotation.needed and not self.rotation.separated:
            return f"{found}, but some factor is read only together with another."
        return f"{found}; {self.rotation.needed:.0%} are needed to fix the factors."

    @property
    def warnings(self) -> list[str]:
        warnings = []
        if not self.settled:
            warnings.append(
                "The latent variables were still moving when the fit ran out of steps. The number of factors "
                "may be too high, or some may be near copies. Trust only what other seeds repeat."
            )
        if not self.structure and (loose := int((np.max(self.errors, axis=0) > LOOSE_ROTATION).sum())):
            warnings.append(
                f"{loose} of the {len(self.errors)} latent variables may be mixtures of each other: the "
                "mixture's components differ too little in their variances to tell them apart."
            )
        if self.structure and self.identified and (doubtful := int(self.structure.doubtful.sum())):
            warnings.append(f"{doubtful} of the edges fit as well reversed, and are not called.")
        return warnings


def edge_slopes(model: Climb, factors: Matrix, graph: Tensor) -> Matrix:
    """The typical dc_j/dc_i at fixed noise: (n, n), [source, target].

    It is -(du_j/dc_i) / (du_j/dc_j), so it has the zeros of the Jacobian of T^-1 (the paper's theorem 2).
    """
    c = model.on_device(np.random.default_rng(0).permutation(factors)[:SLOPE_ROWS]).requires_grad_()
    with torch.enable_grad():
        totals = model.mechanisms.abduct(c, graph)[0].sum(dim=0)
        columns = [torch.autograd.grad(total, c, retain_graph=True)[0] for total in totals]
    jacobian = torch.stack(columns, dim=2)
    slopes = -(jacobian / jacobian.diagonal(dim1=1, dim2=2)[:, None]).cpu().double().numpy()
    return typical_slope(slopes) * (1 - np.eye(model.factors))


def as_fit(
    model: Climb, data: Environments, tests: Edges | None, recovery: Recovery, guarantee: str, method: str
) -> Fit:
    """The model as a result. With `tests` its graph is identified, and gives the edges."""
    network = freeze(model, "climb", data.values.shape[1], model.sizes)
    factors = network.call("encode", data.values).astype(float)
    controls = factors[data.environment == 0]
    spread = np.where(np.ptp(controls, axis=0) > 0, controls.std(axis=0), 1)
    edges = (model.graph.cpu().numpy() > 0) & (tests is not None)
    weights = edge_slopes(model, factors, model.graph) * spread[:, None] / spread
    return Fit(
        encoder=np.diag(1 / spread),
        offset=controls.mean(axis=0),
        **(tests or Edges.of(edges)).having(called=edges, weight=weights).matrices(),
        recovery=recovery,
        guarantee=guarantee,
        method=method,
        nonlinear=True,
        network=network,
        identified=tests is not None,
    )
