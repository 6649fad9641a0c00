"""Stage `graph`: keep the fitted edges that survive the method's checks, such as resampling."""

from dataclasses import dataclass, replace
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
from crl_core.inference.verdicts import NO_PROGRAM, Verdict, judge
from crl_core.methods import responders
from crl_core.neural.training import Training
from crl_core.responders.fitting import ResponderFit
from crl_core.scores.estimators import Scores
from crlflow.data.cache.store import Draft, Ref
from crlflow.tasks.factors import Factors
from crlflow.tasks.fit import Fitted
from crlflow.tasks.scores import Estimated

# Latent values are refitted on at most this many cells. Fewer only make an edge harder to keep.
REFITTED_CELLS = 20_000


@dataclass(frozen=True)
class Graph:
    edges: pd.DataFrame  # the called edges, as in edges.csv
    rejected: pd.DataFrame  # significant but unstable edges: the same columns, and `reason`
    verdict: str  # why the graph is empty, or how far to trust it
    method: str = ""


def run(
    draft: Draft, *, factors: Ref, scores: Ref | None, fit: Ref, method: str, needs: tuple[str, ...]
) -> Graph:
    fitted = fit.load(Fitted)
    if fitted.fit is None:
        return _graph(NO_PROGRAM, [])
    found, options, reduced = fitted.fit, fitted.options, factors.load(Factors)

    def confirm() -> Checks:
        if "programs" not in needs:
            return check_restarts(found)
        if isinstance(found, ResponderFit):  # Another method may have left its edges to this model.
            return responders.confirm(reduced.environments(factors), found, options)
        data = _latents(reduced, fit, options.seed) if "values" in needs else reduced.environments(factors)
        summary = scores.load(Estimated).summary if scores else None
        module = import_module(method)
        if hasattr(module, "confirm"):
            return module.confirm(data, found, options, summary)
        return check_edges(data, found, partial(_afresh, module, options, summary), options.seed)

    verdict = judge(found, options, confirm, noisy=reduced.noise is not None)
    return _graph(verdict, list(fitted.loadings.columns[1:]))


def _graph(verdict: Verdict, names: list[str]) -> Graph:
    edges = verdict.edges
    rejected = replace(edges, called=~edges.called).table(names) | {"reason": np.array(verdict.failures, str)}
    return Graph(pd.DataFrame(edges.table(names)), pd.DataFrame(rejected), verdict.trust, verdict.method)


def _latents(reduced: Factors, fit: Ref, seed: int) -> Environments:
    """In place of the input's values, which are too many to fit again and again."""
    environment = reduced.layout.environment(reduced.perturbations)
    kept = balanced_sample(np.random.default_rng(seed), environment, REFITTED_CELLS)
    values = fit.matrix("latents").take(reduced.rows[kept]).astype(float)
    return Environments(values, environment[kept], reduced.node, batch=reduced.layout.batch[kept])


def _afresh(module: ModuleType, options: FitOptions, scores: Scores, data: Environments) -> Matrix:
    fit: Fit = module.fit(data, options, Training(options.seed), scores)
    return fit.turned(fit.responses(data)[0]).proposed
