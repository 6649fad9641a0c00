"""Stage `graph` of GSCALE-I: keep the fitted edges that survive resampling and the loss of a batch."""

from dataclasses import replace

import numpy as np

from crl_core.arrays import Matrix
from crl_core.environments import Environments
from crl_core.factors.dimension import balanced_sample
from crl_core.methods.gscale import conclusions
from crlflow.data.cache.store import Draft, Ref
from crlflow.tasks import graph
from crlflow.tasks.factors import Factors
from crlflow.tasks.fit import Fitted
from crlflow.tasks.programs import Programs

# The edges are refitted on at most this many cells. Fewer only make an edge harder to keep.
REFITTED_CELLS = 20_000
HELD = "The encoder was held fixed in these refits."
NO_EDGE = (
    "No latent variable was seen to explain more of another than the encoder's own error could. This is not "
    "evidence that the programs are independent: weaker edges need more samples."
)


def run(draft: Draft, *, programs: Ref, factors: Ref, fit: Ref, seed: int) -> graph.Graph:
    names, reduced, fitted = programs.load(Programs).names, factors.load(Factors), fit.load(Fitted)
    if fitted.refinement:
        return graph.run(draft, programs=programs, factors=factors, scores=None, fit=fit, seed=seed)
    reason, found = graph.why_empty(len(names), reduced, fitted), fitted.fit
    if found is not None and len(names) > 1 and not found.identified:
        return graph.no_graph(found.guarantee)
    if found is not None and len(names) > 1 and not found.edges.any() and fitted.options.variant == "refined":
        return graph.no_graph(NO_EDGE)
    if reason or found is None:
        return graph.no_graph(reason)

    kept = balanced_sample(np.random.default_rng(seed), reduced.environment, REFITTED_CELLS)
    values = fit.matrix("latents").take(reduced.rows[kept]).astype(float)
    latents = Environments(values, reduced.environment[kept], reduced.node, batch=reduced.batch[kept])

    def refit(data: Environments) -> Matrix:
        # A nonlinear edge has a size but no sign to keep.
        return np.copysign(conclusions.refit(data, found), found.weights)

    judged = graph.judged(
        fitted, names, *graph.checked(found, latents, refit, [], seed), bool(reduced.full_noise)
    )
    return replace(judged, method=f"{judged.method} {HELD}")
