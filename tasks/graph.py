"""Stage `graph`: the fitted edges that survive the method's checks, joined with those of the means."""

from dataclasses import dataclass, field, replace
from functools import partial
from importlib import import_module
from types import ModuleType

import numpy as np
import pandas as pd

from crl_core.arrays import Index, Matrix
from crl_core.edges import Edges
from crl_core.environments import Environments
from crl_core.factors.dimension import balanced_sample
from crl_core.factors.measuring import Factorisation
from crl_core.fits import Fit, FitOptions
from crl_core.inference.restarts import check_restarts
from crl_core.inference.stability import Checks, check_edges
from crl_core.inference.verdicts import NO_PROGRAM, Verdict, judge
from crl_core.methods import responders
from crl_core.network.lifting import MEANS, combined
from crl_core.neural.training import Training
from crl_core.responders.fitting import ResponderFit
from crl_core.scores.estimators import Estimator, Scores, find_estimator, summarise
from crl_core.wording import counted
from crlflow.data.cache.store import Draft, Ref
from crlflow.data.vocabulary import Screen
from crlflow.tasks.contexts import in_context, said_of_each, stacked
from crlflow.tasks.factors import Factors
from crlflow.tasks.fit import Fitted, with_limits
from crlflow.tasks.network import GeneNetwork
from crlflow.tasks.preprocess import Prepared
from crlflow.tasks.programs import Programs
from crlflow.tasks.scores import Estimated

# Latent values are refitted on at most this many cells. Fewer only make an edge harder to keep.
REFITTED_CELLS = 20_000
NO_CELLS = "The input has no single cells, which those need."
OF_MEANS = (
    "From means: {}, where perturbing the source moves the target's perturbed gene and the rest of its "
    "program, perhaps through others."
)
LIFTING = (
    "A program was also taken to act on another if a perturbation of it moved a perturbed gene of the other, "
    "and in proportion the genes that this one changes."
)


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
    preprocess: Ref | None,
    programs: Ref,
    factors: Ref | None,
    scores: Ref | None,
    fit: Ref | None,
    network: Ref,
    method: str,
    needs: tuple[str, ...],
) -> Graph:
    """A condition summary and bulk samples have no cells to fit, and only the edges of the means."""
    grouped, means, contexts = programs.load(Programs), network.load(GeneNetwork), ingest.peek("contexts")
    names, misfit, fitted = grouped.names, list[str](), fit.load(Fitted) if fit else None
    if not (fitted and fitted.fit):
        none = Verdict(
            NO_PROGRAM.edges.among(np.zeros(len(names), bool)), [], NO_CELLS if names else NO_PROGRAM.trust
        )
        verdicts = dict.fromkeys(contexts, none)
    else:
        assert preprocess and factors and fit
        found, options, reduced = fitted.fit, fitted.options, factors.load(Factors)
        module, summary = import_module(method), scores.load(Estimated).summary if scores else None

        def confirm() -> Checks:
            assert factors and fit
            if "programs" not in needs:
                return check_restarts(found)
            data = (
                _latents(reduced, fit, len(found.edges), options.seed)
                if "values" in needs and not isinstance(found, ResponderFit)
                else reduced.environments(factors)
            )
            return _confirm(module, data, found, options, summary)

        if any(contexts):
            entries, verdicts = preprocess.load(Prepared).entries, {}
            context = ingest.load(Screen).cells["context"].to_numpy()
            context = context[entries.cell[reduced.rows] if entries else reduced.rows]
            estimator = find_estimator(summary.estimator) if summary else None
            for name in contexts:
                own = reduced.within(context == name)
                verdicts[name], warnings = _of_context(factors, grouped, module, options, estimator, *own)
                misfit += in_context(name, warnings)
        else:
            names = list(fitted.loadings.columns[1:])
            verdict = judge(found, options, confirm, noisy=reduced.noise is not None)
            modelled = np.arange(len(names)) < len(found.edges)
            verdicts = {"": replace(verdict, edges=verdict.edges.among(modelled))}
    # A method's own latents are not the perturbations' programs, and a published one is left as it is.
    lifts = len(names) > 1 and not (
        fitted and ("programs" not in needs or fitted.options.variant == "published")
    )
    graphs = {
        name: _graph(verdict, names, means.lifted[name] if lifts else None, means.unlifted[name])
        for name, verdict in verdicts.items()
    }
    return replace(_joined(graphs), misfit=misfit)


def _confirm(
    module: ModuleType, data: Environments, found: Fit, options: FitOptions, scores: Scores
) -> Checks:
    # Another method may have left its edges to the responder model.
    if confirm := getattr(responders if isinstance(found, ResponderFit) else module, "confirm", None):
        return confirm(data, found, options, scores)
    return check_edges(data, found, partial(_afresh, module, options, scores), options.seed)


def _of_context(
    factors: Ref,
    grouped: Programs,
    module: ModuleType,
    options: FitOptions,
    estimator: Estimator | None,
    reduced: Factorisation,
    programs: Index,
) -> tuple[Verdict, list[str]]:
    """A fit of its own, among the `programs` that the context's perturbations act on, and its misfit."""
    grouping, chosen = grouped.modelled, np.isin(np.arange(len(grouped.names)), programs)
    if not len(programs):
        return replace(NO_PROGRAM, edges=NO_PROGRAM.edges.among(chosen)), []
    names = [grouping.names[program] for program in programs]
    data, training = reduced.environments(factors, names), Training(options.seed)
    summary = estimator and summarise("", estimator.estimate(data, training), data)
    found: Fit = module.fit(data, options, training, summary)
    if isinstance(found, ResponderFit):
        found = with_limits(found, reduced)
    else:
        found = found.turned(found.responses(data)[0])
    if len(grouping.names) < len(grouped.names):
        found = found.among_others()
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
    return replace(verdict, edges=edges.among(chosen)), found.warnings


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
    )


def _graph(verdict: Verdict, names: list[str], lifted: Edges | None, unlifted: str) -> Graph:
    """lifted: the edges of the means, if they count. unlifted: why there would be none."""
    edges, trust, method = verdict.edges, verdict.trust, verdict.method
    rejected = replace(edges, called=~edges.called).table(names) | {"reason": np.array(verdict.failures, str)}
    table = pd.DataFrame(combined(edges, lifted or replace(edges, called=edges.called & False), names))
    if added := int((table["evidence"] == MEANS).sum()):
        trust = f"{OF_MEANS.format(counted(added, 'edge'))} From covariances: {trust}"
        method = f"{method} {LIFTING}".strip()
    elif lifted and table.empty:
        trust = f"{unlifted} From covariances: {trust}"
    return Graph(table, pd.DataFrame(rejected), trust, method)


def _latents(reduced: Factors, fit: Ref, modelled: int, seed: int) -> Environments:
    """In place of the input's values, which are too many to fit again and again."""
    environment = reduced.layout.environment(reduced.perturbations)
    kept = balanced_sample(np.random.default_rng(seed), environment, REFITTED_CELLS)
    values = fit.matrix("latents").take(reduced.rows[kept])[:, :modelled].astype(float)
    return Environments(values, environment[kept], reduced.node, batch=reduced.layout.batch[kept])


def _afresh(module: ModuleType, options: FitOptions, scores: Scores, data: Environments) -> Matrix:
    fit: Fit = module.fit(data, options, Training(options.seed), scores)
    return fit.turned(fit.responses(data)[0]).proposed
