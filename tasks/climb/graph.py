"""Stage `graph` for CLIMB: keep the edges that fits from other starts call too."""

from dataclasses import replace

from crlflow.data.cache.store import Draft, Ref
from crlflow.tasks.fit import Fitted
from crlflow.tasks.graph import Graph, judged, no_graph

REFITTING = "refits from other starts on resamples"


def run(draft: Draft, *, fit: Ref) -> Graph:
    fitted = fit.load(Fitted)
    found, grouping = fitted.fit, fitted.grouping
    assert found is not None and grouping is not None
    if len(grouping.names) == 1:
        return no_graph("There is only one factor, so there is no edge to find.")
    if not found.identified:
        return no_graph(f"{found.guarantee} That is no evidence that the factors are independent.")
    if not found.edges.any():
        return no_graph("No factor clearly depends on another. A weak dependence can be missed.")
    graph = judged(fitted, grouping.names, found.support, {REFITTING: found.support == 1}, noisy=False)
    verdict = f"All {REFITTING} agree on {len(graph.edges)} of the {found.edges.sum()} edges of the fit."
    if len(graph.edges):
        verdict += f" Take each as a hypothesis to test. {found.guarantee}"
    method = f"An edge was kept if all {REFITTING} found both its factors again, and called it."
    return replace(graph, verdict=verdict, method=method)
