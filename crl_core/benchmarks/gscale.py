"""One graph of the GSCALE-I benchmark: simulate, fit, and compare with the truth."""

import time
from dataclasses import replace
from typing import Any

import numpy as np

from crl_core.fits import FitOptions
from crl_core.methods.gscale.method import fit
from crl_core.metrics import mcc, shd
from crl_core.neural.training import Training
from crl_core.scores.exact import ExactEstimator
from crl_core.simulation.nonlinear_mixing import LayeredDesign, simulate_layers


def trial(
    design: dict[str, Any], seed: int, options: dict[str, Any], exact: bool, device: str
) -> dict[str, Any]:
    """The fit is given the samples and that the interventions are hard; with `exact`, also the true scores.

    Uncoupled, the environments are shuffled, and each is labelled as a node of its own.
    """
    sizes, chosen = LayeredDesign(**design), FitOptions(intervention="hard", **options)
    simulation = simulate_layers(sizes, seed)
    if not chosen.coupled:
        simulation = simulation.shuffled(np.random.default_rng(seed))
    data, node = simulation.data, simulation.data.node
    given = data if chosen.coupled else replace(data, node=np.arange(len(node)))
    start = time.process_time()
    result = fit(given, chosen, Training(seed, device), ExactEstimator(simulation.truth()) if exact else None)
    seconds = time.process_time() - start
    found = node if result.node is None else result.node
    # Each latent is judged as the node of its first environment.
    meant = node[np.unique(found, return_index=True)[1]]
    graph = simulation.model.graph[np.ix_(meant, meant)]
    return {
        "mcc": mcc(simulation.latents[: sizes.samples], result.encode(data.samples(0))),
        "shd": shd(graph, result.edges),
        "called": int(result.edges.sum()),
        "false": int((result.edges & ~graph).sum()),
        "paired": bool(np.array_equal(meant[found], node)),
        "warned": bool(result.warnings),
        "seconds": seconds,
    }
