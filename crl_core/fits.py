"""What every fitting method is asked, and the one type of its result."""

from dataclasses import dataclass, field, fields, replace
from typing import Literal, Self

import numpy as np

from crl_core.arrays import Index, Mask, Matrix, Vector
from crl_core.edges import EdgeKind, Edges
from crl_core.environments import Environments
from crl_core.errors import InputError, check_choices
from crl_core.neural.frozen import Frozen

Recovery = Literal["exact", "componentwise", "surrounding parents", "parents", "noise", "none"]

_LATENTS: dict[Recovery, str] = {
    "exact": "Each latent variable is identified exactly, up to its scale",
    "componentwise": "Each latent variable is identified up to an invertible function of itself alone",
    "surrounding parents": (
        "Each latent variable is identified up to mixing with its surrounding parents "
        "(those that are also parents of all its children)"
    ),
    "parents": "Each latent variable is identified up to mixing with its parents",
    "noise": "Each latent variable is identified only as its own noise, without what its parents pass to it",
}
_EDGES: dict[EdgeKind, str] = {
    "direct": "an edge is a direct effect",
    "ancestral": "an edge means that its source is an ancestor of its target, perhaps through others",
}
# Reasons for withholding an edge that several methods share.
CONTRADICTED = "the data contradict the model of a program at one end"
UNFINISHED = "the fit did not converge"


def state_guarantee(recovery: Recovery, kind: EdgeKind, condition: str) -> str:
    """What the theory promises, as a sentence. `condition` completes "This holds if ..."."""
    return f"{_LATENTS[recovery]}, and {_EDGES[kind]}. This holds if {condition}."


@dataclass(frozen=True)
class FitOptions:
    """What the user knows and asks for.

    variant: with likelihood refinement and tested edges, or as the paper states it.
    intervention: "hard" if each intervention cuts its node off from its parents.
    fdr: the false-discovery rate for edges.
    threshold: the published variant's edge threshold; by default the paper's for the nearest setting.
    encoder: GSCALE-I's encoder of vectors: one tanh layer, or a general network. By default the data decide.
    coupled: False if GSCALE-I must find which environments act on the same node, whatever `node` says.
    factors: the number of CLIMB's causal factors.
    flow: the kind of CLIMB's mechanisms.
    style: the number of CLIMB's further latents, which are not causal. By default the data decide.
    """

    variant: Literal["refined", "published"] = "refined"
    intervention: Literal["hard", "soft"] = "soft"
    fdr: float = 0.01
    threshold: float | None = None
    seed: int = 0
    encoder: Literal["tanh", "mlp", None] = None
    coupled: bool = True
    factors: int | None = None
    flow: Literal["affine", "spline"] = "affine"
    style: int | None = None

    def __post_init__(self) -> None:
        check_choices(self)
        if not 0 < self.fdr < 1:
            raise InputError(f"The false-discovery rate must lie between 0 and 1, not {self.fdr}.")
        if self.threshold is not None and not self.threshold > 0:
            raise InputError(f"The threshold must be above 0, not {self.threshold}.")
        if self.seed < 0:
            raise InputError(f"The seed must be 0 or more, not {self.seed}.")
        if self.factors is not None and self.factors < 1:
            raise InputError(f"The number of factors must be 1 or more, not {self.factors}.")
        if self.style is not None and self.style < 0:
            raise InputError(f"The number of style latents must be 0 or more, not {self.style}.")


@dataclass(frozen=True)
class Fit:
    """Latent variables and their graph. Latent i belongs to node i of the `Environments`.

    encoder: (n, d), and offset: (d,). Latents have mean 0 and variance 1 in the observational samples.
    edges: (n, n), the called edges, acyclic. Every (n, n) array is indexed [source, target].
    weights: the target's change for one standard deviation of the source (if nonlinear, see `nonlinear`).
    p_values, q_values: 1 where the causal order rules an edge out, NaN if the method has no test.
    support: the share of refits in which an edge holds. Until there are refits, the test's power stands in.
    kind, recovery: what the theory guarantees of edges and latents; `guarantee` says it in words.
    method: what was done, in a sentence.
    nonlinear: the mechanisms are nonlinear, and a weight is the root mean square slope, signed as its mean.
    confounded: a variable that no intervention reaches was found to drive some node.
    warnings: where the data contradict the model, or the fit fell short.
    network: the nonlinear part of the encoder, if any. `encoder` (n, n) and `offset` (n,) act on its output.
    identified: False if the data do not determine the graph. No edge is then called.
    node: (m,), the latent that each environment acts on, where the fit had to find that out.
    set_aside: for each reason, the weights (n, n) of edges that passed their test and are not called.
    decoder: (n, d), how the values move with one unit of each latent, where a regression would not say it.
    why_empty: what it means that this fit has no edge, where the method knows more than the general rule.
    """

    encoder: Matrix
    offset: Vector
    edges: Mask
    weights: Matrix
    p_values: Matrix
    q_values: Matrix
    support: Matrix
    kind: EdgeKind
    recovery: Recovery
    guarantee: str
    method: str
    nonlinear: bool = False
    confounded: bool = False
    warnings: list[str] = field(default_factory=list)
    network: Frozen | None = None
    identified: bool = True
    node: Index | None = None
    set_aside: dict[str, Matrix] = field(default_factory=dict)
    decoder: Matrix | None = None
    why_empty: str = ""

    @property
    def proposed(self) -> Matrix:
        """The weights of the called and the withheld edges, which the latents were fitted with."""
        return sum(self.set_aside.values(), self.edges * self.weights)

    def plain(self) -> "Fit":
        """Without what a subclass adds."""
        return Fit(**{each.name: getattr(self, each.name) for each in fields(Fit)})

    def without(self, doubts: dict[str, Mask]) -> Self:
        """The fit that withholds the marked pairs (n, n). A key completes "withheld because ..."."""
        fit = self
        for reason, marked in doubts.items():
            if (lost := fit.edges & marked).any():
                fit = replace(
                    fit,
                    edges=fit.edges & ~lost,
                    weights=fit.weights * ~lost,
                    p_values=np.where(lost, 1.0, fit.p_values),
                    q_values=np.where(lost, 1.0, fit.q_values),
                    support=fit.support * ~lost,
                    set_aside=fit.set_aside | {reason: fit.weights * lost},
                )
        return fit

    def withheld(self, cause: str) -> Self:
        """The same coordinates, with no edge and no claim. `cause` completes "... is identified: "."""
        said = f"Neither the latent variables nor the graph is identified: {cause}."
        untested = Edges.of(np.zeros_like(self.edges), self.kind).matrices()
        return replace(self, **untested, recovery="none", guarantee=said, identified=False, why_empty="")

    def among_others(self) -> Self:
        """The fit of only some of a screen's programs, whose edges may pass through the rest."""
        said = f"Only the first {len(self.edges)} programs were modelled, so an edge may pass through others."
        return replace(self, kind="ancestral", guarantee=f"{self.guarantee} {said}")

    def turned(self, pointers: Vector) -> Self:
        """The fit with the sign of each latent reversed where its pointer (n,) is negative."""
        sign = np.where(pointers < 0, -1.0, 1.0)[:, None]
        return replace(
            self,
            encoder=sign * self.encoder,
            decoder=None if self.decoder is None else sign * self.decoder,
            weights=sign * self.weights * sign.T,
            set_aside={reason: sign * weights * sign.T for reason, weights in self.set_aside.items()},
        )

    def responses(self, data: Environments) -> tuple[Vector, Vector]:
        """Each latent's mean and standard deviation under the first intervention on its node."""
        own = [self.encode(data.values[data.environment == m])[:, i] for i, m in enumerate(data.leaders)]
        return np.array([z.mean() for z in own]), np.array([z.std() for z in own])

    def slopes(self, values: Matrix) -> Matrix:
        """The `decoder`, or else the regression of the values (cells, d) on their latents. Returns (n, d)."""
        if self.decoder is not None:
            return self.decoder
        latents = self.encode(values)
        return np.linalg.pinv(latents - latents.mean(axis=0)).astype(values.dtype) @ values

    def encode(self, values: Matrix) -> Matrix:
        """Latent values (cells, n) of observations (cells, d)."""
        values = np.asarray(values)
        if self.network:
            values = self.network.call("encode", self._observations(values))
        elif values.shape[-1:] != self.offset.shape:
            raise InputError(
                f"The values have shape {values.shape}. Give the {len(self.offset)} columns that were fitted."
            )
        return (values - self.offset) @ self.encoder.T

    def exogenous(self, values: Matrix) -> Matrix:
        """Each latent's own noise (cells, n): what is left of it without its parents' part."""
        if self.network:
            return self.network.call("noise", values) * np.sign(np.diag(self.encoder))
        return self.encode(values) @ (np.eye(len(self.weights)) - self.weights)

    def decode(self, latents: Matrix, like: Matrix) -> Matrix:
        """The observations `like` (cells, d) as they would be with these latent values (cells, n)."""
        if not self.network:
            raise InputError("This fit is linear and has no decoder. GSCALE-I's and CLIMB's have one.")
        return self.network.call("decode", self.unscaled(latents), self._observations(like))

    def unscaled(self, latents: Matrix) -> Matrix:
        """Latent values (cells, n) in the network's own units."""
        return np.linalg.solve(self.encoder, np.asarray(latents).T).T + self.offset

    def _observations(self, values: Matrix) -> Matrix:
        assert self.network
        values, columns = np.asarray(values), self.network.columns
        if values.shape[1:] != (columns,):
            raise InputError(
                f"The values have shape {values.shape}. Give the {columns} columns that were fitted."
            )
        return values
