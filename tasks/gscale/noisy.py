"""On counts, the responder model supplies what GSCALE-I's latent variables cannot be trusted with."""

from dataclasses import replace

import numpy as np
import pandas as pd

from crl_core.fits import Fit
from crl_core.responders.fitting import refine
from crl_core.responders.loadings import shrunken_loadings
from crl_core.wording import listed
from crlflow.data.cache.store import Ref
from crlflow.tasks.factors import Factors, environments
from crlflow.tasks.fit import Fitted, responder_misfit

# Two readings of a program that correlate less than this share under half of their variance.
AGREEMENT = 0.7
METHOD = (
    "Counting noise and escaping cells would read as edges between those latent variables, and nuisance "
    "variation as their genes. So edges, loadings and responder fractions come from the responder model of "
    "LSCALE-I."
)
GUARANTEE = (
    "The edges and each program's genes are those of the responder model, as with --method lscale. What "
    "follows is that model's guarantee, and is not about the latent values given here."
)


def with_responder_model(fitted: Fitted, factors: Ref, names: list[str]) -> Fitted:
    """GSCALE-I's latent variables with that model's graph, loadings and misfit."""
    reduced, data, ours = factors.load(Factors), environments(factors), fitted.fit
    assert reduced.full_noise and ours
    refined = refine(data, reduced.full_noise.leading(data.values.shape[1]), fitted.options)
    loadings = reduced.sensitivity[:, None] * shrunken_loadings(reduced.loadings, data, refined)
    correlations = np.corrcoef(ours.encode(data.values), refined.fit.encode(data.values), rowvar=False)
    apart = [name for name, r in zip(names, np.diag(correlations, len(names)), strict=True) if r < AGREEMENT]
    doubt = (
        f"The latent values of {listed(apart)} correlate less than {AGREEMENT} with the responder model's, "
        "and may be mostly noise. For those, prefer --method lscale."
    )
    return replace(
        fitted,
        loadings=fitted.loadings.drop(columns=names).join(pd.DataFrame(loadings, columns=names)),
        misfit=fitted.misfit
        + [doubt] * bool(apart)
        + [*responder_misfit(refined, names, reduced.perturbations)],
        fit=_under_graph(ours, refined.fit),
        refinement=refined,
    )


def _under_graph(ours: Fit, graph: Fit) -> Fit:
    return replace(
        graph,
        encoder=ours.encoder,
        offset=ours.offset,
        network=ours.network,
        recovery=ours.recovery,
        guarantee=f"{ours.guarantee} {GUARANTEE} {graph.guarantee}",
        method=f"{ours.method} {METHOD}",
    )
