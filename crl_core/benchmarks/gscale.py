"""One graph of the GSCALE-I benchmarks, on vectors or pictures: simulate, fit, and compare with the truth."""

from dataclasses import replace
from typing import Any, Literal

import numpy as np

from crl_core.benchmarks.measures import edge_figures, timed
from crl_core.fits import FitOptions
from crl_core.methods.gscale.method import fit
from crl_core.metrics import mcc
from crl_core.neural.training import Training
from crl_core.scores.exact import ExactEstimator
from crl_core.simulation.balls import render, sample_in_box, simulate
from crl_core.simulation.experiments import LayeredDesign, simulate_layers

# New observational pictures, on which the MCC is taken.
TEST_PICTURES = 5000

Variant = Literal["refined", "published"]


def vector_trial(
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
    scores = ExactEstimator(simulation.truth()) if exact else None
    result, seconds = timed(fit, given, chosen, Training(seed, device), scores)
    found = node if result.node is None else result.node
    # Each latent is judged as the node of its first environment.
    meant = node[np.unique(found, return_index=True)[1]]
    graph = simulation.model.graph[np.ix_(meant, meant)]
    return {
        "mcc": mcc(simulation.latents[: sizes.samples], result.encode(data.samples(0))),
        **edge_figures(graph, result.edges),
        "paired": bool(np.array_equal(meant[found], node)),
        "warned": bool(result.warnings),
        "seconds": seconds,
    }


def balls_trial(
    balls: int, size: int, samples: int, rounds: int, variant: Variant, seed: int, device: str
) -> dict[str, Any]:
    """size: the pixels of a side. samples: of each environment. rounds: the most of each training."""
    drawn, options = simulate(seed, balls, size, samples), FitOptions(variant, "hard", seed=seed)
    result, seconds = timed(fit, drawn.environments(), options, Training(seed, device, rounds=rounds), None)
    truth = sample_in_box(drawn.model, [], TEST_PICTURES, np.random.default_rng([seed, 1]))
    latents = result.encode(render(truth, size).reshape(TEST_PICTURES, -1) / np.float32(255))
    return {"mcc": mcc(truth, latents), **edge_figures(drawn.model.graph, result.edges), "seconds": seconds}
