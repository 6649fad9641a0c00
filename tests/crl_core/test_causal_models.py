import numpy as np
import pytest

from crl_core.causal_models import Intervention, random_model
from crl_core.errors import InputError
from crl_core.graphs import complete_dag
from crl_core.simulation.experiments import Design

GRAPH = complete_dag(np.array([2, 0, 1]))


@pytest.mark.parametrize("mechanisms", ["linear", "quadratic", "mlp"])
def test_scores_and_ratios_belong_to_the_samples(mechanisms):
    rng = np.random.default_rng(0)
    model, change = random_model(GRAPH, mechanisms, rng), Intervention(0, gain=0.5, variance=0.5, shift=0.3)
    z = model.sample(40_000, rng)
    # Stein's identity, and importance weights that turn controls into intervened samples.
    np.testing.assert_allclose(model.score(z).T @ z / len(z), -np.eye(3), atol=0.06)
    log_ratio, difference = model.log_ratio(z, change)
    intervened = model.sample(40_000, rng, [change])
    np.testing.assert_allclose(np.exp(log_ratio) @ z / len(z), intervened.mean(axis=0), atol=0.06)
    step = 1e-7 * rng.standard_normal(3)
    moved = model.log_ratio(z[:20] + step, change)[0] - log_ratio[:20]
    np.testing.assert_allclose(moved, difference[:20] @ step, atol=1e-11)
    assert not difference[:, 1].any()


def test_weak_edges_are_redrawn():
    rng = np.random.default_rng(1)
    model = random_model(GRAPH, "mlp", rng, weakest_edge=0.06)
    difference = model.log_ratio(model.sample(20_000, rng), Intervention(1))[1]
    assert (difference[:, [0, 2]] ** 2).mean(axis=0).min() > 0.05


@pytest.mark.parametrize(
    ("design", "message"),
    [
        ({"dimension": 3}, "columns"),
        ({"mechanisms": "cubic"}, "linear, quadratic or mlp"),
        ({"intervention": "perfect"}, "hard, soft or shift"),
        ({"samples": 5e3}, "integers"),
    ],
)
def test_impossible_designs_are_refused(design, message):
    with pytest.raises(InputError, match=message):
        Design(**design)
