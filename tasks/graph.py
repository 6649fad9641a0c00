"""Stage `graph`: keep the fitted edges that survive resampling, another dimension and the loss of a batch."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd

from crl_core.arrays import Mask, Matrix
from crl_core.counts import refinement
from crl_core.counts.stability import (
    MIN_SUPPORT,
    RESAMPLES,
    Refit,
    bootstrap_support,
    holds,
    holds_without_batches,
    other_dimensions,
)
from crl_core.environments import Environments
from crl_core.fits import Fit
from crl_core.lscale import method as lscale
from crlflow.data.store import Draft, Ref
from crlflow.tasks.factors import Factors, environments
from crlflow.tasks.fit import Fitted
from crlflow.tasks.programs import Programs

EDGE_TYPES = {"source": str, "target": str, "weight": float, "support": float, "q_value": float, "kind": str}
RESAMPLING, DIMENSION, BATCH = "resampling the cells", "a change of dimension", "leaving out a batch"


@dataclass(frozen=True)
class Graph:
    edges: pd.DataFrame  # the called edges, with the columns of EDGE_TYPES
    rejected: pd.DataFrame  # significant but unstable edges: the same columns, and `reason`
    verdict: str  # why the graph is empty, or how far to trust it
    warnings: list[str]
    method: str


def run(draft: Draft, *, programs: Ref, factors: Ref, fit: Ref, seed: int) -> Graph:
    names, reduced, fitted = programs.load(Programs).names, factors.load(Factors), fit.load(Fitted)
    reason = _why_empty(len(names), reduced, fitted)
    if reason or fitted.fit is None:
        empty = pd.DataFrame(columns=list(EDGE_TYPES)).astype(EDGE_TYPES)
        return Graph(empty, empty.assign(reason=pd.Series(dtype=str)), reason, [], "")

    found, data = fitted.fit, environments(factors)
    weights, refit = found.edges * found.weights, _refit(found, fitted, reduced)
    support = (
        found.support
        if found.nonlinear
        else bootstrap_support(data, weights, refit, np.random.default_rng(seed))
    )
    passed = {RESAMPLING: support >= MIN_SUPPORT}
    if in_dimensions := _in_other_dimensions(factors, reduced, fitted):
        passed[DIMENSION] = np.all([holds(weights, again) for again in in_dimensions], axis=0)
    if data.batch is not None and np.ptp(data.batch):
        passed[BATCH] = holds_without_batches(data, weights, refit)

    table = _table(found, support, passed, names)
    called = table["reason"] == ""
    return Graph(
        edges=table[called].drop(columns="reason").reset_index(drop=True),
        rejected=table[~called].reset_index(drop=True),
        verdict=_verdict(int(called.sum()), int((~called).sum()), list(passed), found, fitted),
        warnings=[],
        method=_method(list(passed), found),
    )


def _why_empty(programs: int, reduced: Factors, fitted: Fitted) -> str:
    """Why there is no candidate edge, or "" if there are some."""
    if fitted.fit is None:
        return "No perturbation had a detectable effect, so there is no graph."
    if programs == 1:
        return "There is only one program, so there is no edge to find."
    if fitted.refinement and not reduced.counted:
        return (
            "Edges are not identified from these log values: the logarithm bends a plain shift into a change "
            "of covariance, which would read as edges. Run on the raw counts."
        )
    if fitted.refinement and fitted.refinement.separable.sum() < 2:
        return (
            f"Edges are not identified: the {programs} programs cannot be told from blends of one another in "
            f"the {reduced.loadings.shape[1]} factors that these genes carry."
        )
    if not fitted.fit.edges.any():
        return (
            "No edge is called: no perturbation clearly changed how its program depends on another. A "
            "perturbation that only shifts its program shows a direction and no edge, so this is not "
            "evidence that the programs are independent."
        )
    return ""


def _refit(found: Fit, fitted: Fitted, reduced: Factors) -> Refit:
    if fitted.refinement and reduced.full_noise:
        noise = reduced.full_noise.leading(reduced.loadings.shape[1])
        return partial(refinement.refit, noise=noise, start=fitted.refinement)
    return partial(lscale.refit, start=found, options=fitted.options)


def _in_other_dimensions(factors: Ref, reduced: Factors, fitted: Fitted) -> list[Matrix]:
    """The edges' weights with fewer factors and with more."""
    if fitted.refinement is None or reduced.full_noise is None:
        return []
    data: Environments = environments(factors, spare=True)
    available = data.values.shape[1]
    cuts = [np.eye(available)[:k] for k in other_dimensions(data.nodes, reduced.loadings.shape[1], available)]
    return [
        refinement.refit(data.project(cut), reduced.full_noise.project(cut), fitted.refinement)
        for cut in cuts
    ]


def _table(found: Fit, support: Matrix, passed: dict[str, Mask], names: list[str]) -> pd.DataFrame:
    rows = [
        {
            "source": names[i],
            "target": names[j],
            "weight": found.weights[i, j],
            "support": support[i, j],
            "q_value": found.q_values[i, j],
            "kind": found.kind,
            "reason": "; ".join(
                f"did not survive {check}" for check, held in passed.items() if not held[i, j]
            ),
        }
        for i, j in np.argwhere(found.edges)
    ]
    return pd.DataFrame(rows).astype(EDGE_TYPES).sort_values(["q_value", "support"], ascending=[True, False])


def _joined(checks: list[str], word: str) -> str:
    return f" {word} ".join(filter(None, [", ".join(checks[:-1]), checks[-1]]))


def _edges(count: int) -> str:
    return f"{count} edge{'s' * (count != 1)}"


def _verdict(called: int, rejected: int, checks: list[str], found: Fit, fitted: Fitted) -> str:
    if not called:
        return f"No edge is called: the fit suggested {_edges(rejected)}, lost on {_joined(checks, 'or')}."
    meaning = {
        "direct": "An edge is a direct effect, provided that the interventions are hard, as was stated.",
        "ancestral": "An edge means that its source acts on its target, perhaps through other programs.",
    }[found.kind]
    sentences = [
        f"{_edges(called)} survived {_joined(checks, 'and')}"
        + f"; {rejected} more did not" * bool(rejected)
        + ".",
        meaning,
    ]
    if BATCH not in checks:
        sentences.append("There is only one batch, so replication could not be checked.")
    if fitted.options.variant == "published":
        sentences.append("The published algorithm thresholds edges and controls no error rate.")
    if fitted.misfit:
        sentences.append("The model fits these data only in part, so take each edge as a hypothesis to test.")
    return " ".join(sentences)


def _method(checks: list[str], found: Fit) -> str:
    source = "judged from the information matrix" if found.nonlinear else f"of {RESAMPLES} bootstrap refits"
    return (
        f"An edge was kept if it held its sign and half its weight on {_joined(checks, 'and')} "
        f"(support: at least {MIN_SUPPORT:.0%} {source})."
    )
