"""Stage `graph`: keep the fitted edges that survive the method's checks, such as resampling."""

from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from types import ModuleType

import numpy as np
import pandas as pd

from crl_core.arrays import Matrix
from crl_core.environments import Environments
from crl_core.factors.dimension import balanced_sample
from crl_core.fits import Fit, FitOptions
from crl_core.inference.restarts import check_restarts
from crl_core.inference.stability import Checks, check_edges
from crl_core.inference.verdicts import judge
from crl_core.methods import responders
from crl_core.neural.training import Training
from crl_core.responders.fitting import ResponderFit
from crl_core.scores.estimators import Scores
from crlflow.data.cache.store import Draft, Ref
from crlflow.tasks.factors import Factors, environments
from crlflow.tasks.fit import Fitted
from crlflow.tasks.scores import Estimated

EDGE_TYPES = {"source": str, "target": str, "weight": float, "support": float, "q_value": float, "kind": str}
# Latent values are refitted on at most this many cells. Fewer only make an edge harder to keep.
REFITTED_CELLS = 20_000


@dataclass(frozen=True)
class Graph:
    edges: pd.DataFrame  # the called edges, with the columns of EDGE_TYPES
    rejected: pd.DataFrame  # significant but unstable edges: the same columns, and `reason`
    verdict: str  # why the graph is empty, or how far to trust it
    method: str = ""
    warnings: list[str] = field(default_factory=list)


def run(
    draft: Draft, *, factors: Ref, scores: Ref | None, fit: Ref, method: str, needs: tuple[str, ...]
) -> Graph:
    fitted = fit.load(Fitted)
    if fitted.fit is None:
        empty = pd.DataFrame(columns=[*EDGE_TYPES, "reason"])
        return _graph(empty, "No perturbation had a detectable effect, so there is no graph.")
    found, options = fitted.fit, fitted.options

    def confirm() -> Checks:
        if "programs" not in needs:
            return check_restarts(found)
        if isinstance(found, ResponderFit):  # Another method may have left its edges to this model.
            return responders.confirm(environments(factors), found, options)
        data = _latents(factors, fit, options.seed) if "values" in needs else environments(factors)
        summary = scores.load(Estimated).summary if scores else None
        module = import_module(method)
        if hasattr(module, "confirm"):
            return module.confirm(data, found, options, summary)
        return check_edges(data, found, partial(_afresh, module, options, summary), options.seed)

    verdict = judge(found, options, confirm, noisy=factors.load(Factors).full_noise is not None)
    names = np.array(fitted.loadings.columns[1:], object)
    table = pd.DataFrame(
        verdict.edges | {"source": names[verdict.edges["source"]], "target": names[verdict.edges["target"]]}
    )
    return _graph(table.assign(reason=verdict.failures), verdict.trust, verdict.method)


def _latents(factors: Ref, fit: Ref, seed: int) -> Environments:
    """In place of the input's values, which are too many to fit again and again."""
    reduced = factors.load(Factors)
    kept = balanced_sample(np.random.default_rng(seed), reduced.environment, REFITTED_CELLS)
    values = fit.matrix("latents").take(reduced.rows[kept]).astype(float)
    return Environments(values, reduced.environment[kept], reduced.node, batch=reduced.batch[kept])


def _afresh(module: ModuleType, options: FitOptions, scores: Scores, data: Environments) -> Matrix:
    fit: Fit = module.fit(data, options, Training(options.seed), scores)
    return fit.turned(fit.responses(data)[0]).proposed


def _graph(table: pd.DataFrame, verdict: str, method: str = "") -> Graph:
    table = table.astype(EDGE_TYPES | {"reason": str})
    called = table["reason"] == ""
    edges, rejected = table[called].drop(columns="reason"), table[~called]
    return Graph(edges.reset_index(drop=True), rejected.reset_index(drop=True), verdict, method)
