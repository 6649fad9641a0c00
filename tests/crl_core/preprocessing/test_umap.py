import numpy as np
import pytest
from scipy.spatial.distance import cdist

from crl_core.preprocessing.umap import fuzzy_graph, umap


def test_clusters_that_two_principal_components_cannot_part_are_parted():
    rng = np.random.default_rng(0)
    cluster = np.arange(300) % 10
    points = umap(8 * np.eye(10)[cluster] + rng.normal(size=(300, 10)), rng)
    nearest = np.argsort(cdist(points, points), axis=1)[:, 1:16]
    assert (cluster[nearest] == cluster[:, None]).mean() > 0.98


def test_memberships_on_a_ring_add_up_as_the_paper_defines_them():
    angle = np.linspace(0, 2 * np.pi, 100, endpoint=False)
    graph = fuzzy_graph(np.column_stack([np.cos(angle), np.sin(angle)])).toarray()
    # All are mutual here, so the union is 1 - (1 - w)^2.
    assert (1 - np.sqrt(np.maximum(1 - graph, 0))).sum(axis=1) == pytest.approx(np.log2(15), rel=1e-5)


def test_identical_cells_in_one_dimension_get_finite_places():
    assert np.isfinite(umap(np.ones((20, 1)), np.random.default_rng(0))).all()
