"""Stage `graph`: keep the fitted edges that survive the method's checks, such as resampling."""

from dataclasses import dataclass, field, replace
from functools import partial
from importlib import import_module
from types import ModuleType

import numpy as np
import pandas as pd

from crl_core.arrays import Index, Matrix
from crl_core.environments import Environments
from crl_core.factors.dimension import balanced_sample
from crl_core.factors.measuring import Factorisation
from crl_core.fits import Fit, FitOptions
from crl_core.inference.restarts import check_restarts
from crl_core.inference.stability import Checks, check_edges
from crl_core.inference.verdicts import NO_PROGRAM, Verdict, judge
from crl_core.methods import responders
from crl_core.neural.training import Training
from crl_core.programs.grouping import Grouping
from crl_core.responders.fitting import ResponderFit
from crl_core.scores.estimators import Estimator, Scores, find_estimator, summarise
from crlflow.data.cache.store import Draft, Ref
from crlflow.data.vocabulary import Screen
from crlflow.tasks.contexts import in_context, said_of_each, stacked
from crlflow.tasks.factors import Factors
from crlflow.tasks.fit import Fitted, with_limits
from crlflow.tasks.preprocess import Prepared
from crlflow.tasks.programs import Programs
from crlflow.tasks.scores import Estimated

# Latent values are refitted on at most this many cells. Fewer only make an edge harder to keep.
REFITTED_CELLS = 20_000


@dataclass(frozen=True)
class Graph:
    edges: pd.DataFrame  # the called edges, as in edges.csv
    rejected: pd.DataFrame  # significant but unstable edges: the same columns, and `reason`
    verdict: str  # why the graph is empty, or how far to trust it
    method: str = ""
    misfit: list[str] = field(default_factory=list)  # of the fits within contexts


def run(
    draft: Draft,
    *,
    ingest: Ref,
    preprocess: Ref,
    programs: Ref,
    factors: Ref,
    scores: Ref | None,
    fit: Ref,
    method: str,
    needs: tuple[str, ...],
) -> Graph:
    fitted, contexts = fit.load(Fitted), ingest.peek("contexts")
    if fitted.fit is None:
        return _joined(dict.fromkeys(contexts, _graph(NO_PROGRAM, [])))
    found, options, reduced = fitted.fit, fitted.options, factors.load(Factors)
    summary = scores.load(Estimated).summary if scores else None
    if any(contexts):
        entries, grouping = preprocess.load(Prepared).entries, programs.load(Programs).grouping
        context = (
            ingest.load(Screen)
            .cells["context"]
            .to_numpy()[entries.cell[reduced.rows] if entries else reduced.rows]
        )
        estimator = find_estimator(summary.estimator) if summary else None
        of_context = partial(_of_context, factors, grouping, import_module(method), options, estimator)
        return _joined({name: of_context(*reduced.within(context == name)) for name in contexts})

    def confirm() -> Checks:
        if "programs" not in needs:
            return check_restarts(found)
        data = (
            _latents(reduced, fit, options.seed)
            if "values" in needs and not isinstance(found, ResponderFit)
            else reduced.environments(factors)
        )
        return _confirm(import_module(method), data, found, options, summary)

    verdict = judge(found, options, confirm, noisy=reduced.noise is not None)
    return _graph(verdict, list(fitted.loadings.columns[1:]))


def _confirm(
    module: ModuleType, data: Environments, found: Fit, options: FitOptions, scores: Scores
) -> Checks:
    # Another method may have left its edges to the responder model.
    if confirm := getattr(responders if isinstance(found, ResponderFit) else module, "confirm", None):
        return confirm(data, found, options, scores)
    return check_edges(data, found, partial(_afresh, module, options, scores), options.seed)


def _of_context(
    factors: Ref,
    grouping: Grouping,
    module: ModuleType,
    options: FitOptions,
    estimator: Estimator | None,
    reduced: Factorisation,
    programs: Index,
) -> Graph:
    """A fit of its own, among the `programs` that the context's perturbations act on."""
    if not len(programs):
        return _graph(NO_PROGRAM, [])
    names = [grouping.names[program] for program in programs]
    data, training = reduced.environments(factors, names), Training(options.seed)
    summary = estimator and summarise("", estimator.estimate(data, training), data)
    found: Fit = module.fit(data, options, training, summary)
    if isinstance(found, ResponderFit):
        found = with_limits(found, reduced)
    else:
        found = found.turned(found.responses(data)[0])
    verdict = judge(
        found,
        options,
        partial(_confirm, module, data, found, options, summary),
        noisy=reduced.noise is not None,
    )
    # The fit has the context's strongest member raise each program, which need not be the strongest of all.
    sign = grouping.sign[[grouping.perturbations.index(reduced.perturbations[m - 1]) for m in data.leaders]]
    edges = replace(
        verdict.edges, weight=verdict.edges.weight * sign[verdict.edges.source] * sign[verdict.edges.target]
    )
    return replace(_graph(replace(verdict, edges=edges), names), misfit=found.warnings)


def _joined(graphs: dict[str, Graph]) -> Graph:
    edges, rejected = (
        stacked({name: getattr(each, table) for name, each in graphs.items()})
        for table in ("edges", "rejected")
    )
    methods = dict.fromkeys(graph.method for graph in graphs.values())
    return Graph(
        edges,
        rejected,
        said_of_each({name: graph.verdict for name, graph in graphs.items()}),
        " ".join(["Edges were fitted within each context."] * any(graphs) + [*filter(None, methods)]),
        [line for name, graph in graphs.items() for line in in_context(name, graph.misfit)],
    )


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
