"""scanpy as the oracle of normalisation, gene selection and PCA. Its dense paths need no compiling."""

import numpy as np
import pytest
import scanpy as sc
from anndata import AnnData
from scipy import sparse

from crl_core.blocks import Held, Memory
from crl_core.layout import CONTROL, Layout
from crl_core.preprocessing import preparation
from crl_core.preprocessing.assay import Assay
from crl_core.preprocessing.normalisation import CAP_SD, LOWEST_CAP, dense, fit_transform, uncapped
from crl_core.preprocessing.reduction import leading_directions, principal_axes
from crl_core.preprocessing.strata import CellGroups

CELLS, GENES, FACTORS = 800, 400, 3
# Genes that follow the factors, and one that only the few perturbed cells raise.
VARIABLE, MOVED = np.arange(40), 40
PERTURBED = np.arange(CELLS) < 40


@pytest.fixture(scope="module")
def counts():
    rng = np.random.default_rng(0)
    log_rate = np.tile(rng.uniform(-1, 2, GENES), (CELLS, 1))
    loadings = rng.choice([-1, 1], (FACTORS, len(VARIABLE))) * np.array([[0.6], [0.45], [0.3]])
    log_rate[:, VARIABLE] += rng.normal(size=(CELLS, FACTORS)) @ loadings
    log_rate[:, MOVED] = 1 + 0.5 * PERTURBED
    return rng.poisson(np.exp(log_rate) * rng.lognormal(0, 0.25, (CELLS, 1))).astype(np.float32)


@pytest.fixture
def theirs(counts):
    data = AnnData(counts.copy())
    sc.pp.normalize_total(data)
    sc.pp.log1p(data)
    return data


def prepared(values, scale="counts", depth=None):
    """Our preprocessing without its filters, and the matrices that it wrote."""
    zeros, totals, store = np.zeros(CELLS, int), values.sum(axis=1), Memory()
    assay = Assay(
        scale=scale,
        counted=scale == "counts",
        genes=[""] * GENES,
        varies=np.ones(GENES, bool),
        molecules=totals,
        depth=totals if depth is None else depth,
        has_depth=depth is not None,
        detected=(values != 0).sum(axis=1),
        mito=zeros,
    )
    layout, groups = Layout.of([CONTROL, "A"], 1 * PERTURBED, {}, zeros), CellGroups(zeros - 1, {}, [])
    return preparation.prepare(Held(values), layout, assay, groups, store, seed=0), store


def assert_equal_up_to_sign(found, expected):
    signs = np.sign(np.sum(found * expected, axis=0))
    np.testing.assert_allclose(found * signs, expected, atol=1e-4 * np.abs(expected).max())


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
def test_with_the_totals_as_depth_the_log_values_are_scanpys(counts, theirs, container):
    size = prepared(container(counts), depth=counts.sum(axis=1))[0].size
    logged = uncapped("counts", GENES).logged(container(counts), size)
    np.testing.assert_allclose(dense(logged), theirs.X, atol=1e-5)


def test_our_own_sizes_follow_scanpys_and_less_the_variable_genes(counts):
    size = prepared(counts)[0].size
    of_all, of_steady = (
        sc.pp.normalize_total(AnnData(part.copy()), inplace=False)["norm_factor"]
        for part in (counts, np.delete(counts, VARIABLE, axis=1))
    )
    assert np.corrcoef(size, of_steady)[0, 1] > np.corrcoef(size, of_all)[0, 1] > 0.95
    np.testing.assert_allclose(size, of_steady / np.median(of_steady), rtol=0.1)


def test_values_are_capped_where_scanpys_scaling_would_clip_them(theirs):
    logged = theirs.X.copy()
    logged[0, :10] = 8
    scaled = sc.pp.scale(AnnData(logged.astype(float)), copy=True).var
    # scanpy's standard deviation has one degree of freedom fewer.
    expected = scaled["mean"] + CAP_SD * scaled["std"] * np.sqrt(1 - 1 / CELLS)
    transform = fit_transform(logged, "counts")
    np.testing.assert_allclose(transform.cap, np.maximum(expected, LOWEST_CAP), rtol=1e-4)
    np.testing.assert_allclose(transform.capped(logged)[0, :10], expected[:10], rtol=1e-4)


def test_selection_has_scanpys_variable_genes_and_also_the_one_that_was_moved(counts, theirs, monkeypatch):
    monkeypatch.setattr(preparation, "MOST_GENES", len(VARIABLE) + 1)
    ours = set(prepared(counts)[0].genes)
    sc.pp.highly_variable_genes(theirs, n_top_genes=len(VARIABLE))
    variable = set(np.flatnonzero(theirs.var["highly_variable"]))
    # The two bin and scale the dispersions differently. Where they part, ours is no further from the truth.
    assert len(ours & variable) >= 0.8 * len(variable)
    assert len(ours & set(VARIABLE)) >= len(variable & set(VARIABLE))
    assert MOVED in ours - variable


@pytest.mark.parametrize("cells", [CELLS, 100])
@pytest.mark.parametrize("axes_of", [principal_axes, leading_directions])
def test_the_principal_axes_are_scanpys(theirs, axes_of, cells):
    data = AnnData(theirs.X[:cells].astype(float))
    sc.pp.pca(data, n_comps=10, svd_solver="full", dtype="float64")
    assert_equal_up_to_sign(axes_of(data.X - data.X.mean(axis=0), 10, 0), data.varm["PCs"])


def test_the_components_of_measurements_are_scanpys_scaling_and_pca(theirs):
    components = prepared(theirs.X, "continuous")[1].matrix("components").values[:, :10]
    data = sc.pp.scale(AnnData(theirs.X.astype(float)), copy=True)
    sc.pp.pca(data, n_comps=10, svd_solver="full")
    # Ours are centred on the controls.
    assert_equal_up_to_sign(components - components.mean(axis=0), data.obsm["X_pca"])


def test_the_leading_components_of_counts_follow_scanpys(counts, theirs):
    """They cannot be equal: ours have other sizes, and have lost their trend in depth."""
    components = prepared(counts)[1].matrix("components").values
    sc.pp.scale(theirs)
    sc.pp.pca(theirs, n_comps=2, svd_solver="full")
    for ours, expected in zip(components.T, theirs.obsm["X_pca"].T, strict=False):
        assert abs(np.corrcoef(ours, expected)[0, 1]) > 0.95
