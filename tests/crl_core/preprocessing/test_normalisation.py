import numpy as np
import pytest
from scipy import sparse

from crl_core.layout import indicator
from crl_core.preprocessing.normalisation import dense, fit_transform, size_weights, uncapped


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
def test_sizes_ignore_a_dominant_gene_that_a_perturbation_lowers(container):
    rng = np.random.default_rng(0)
    condition, depth = np.repeat([0, 1], 1000), rng.lognormal(0, 0.3, 2000)
    rate = np.full((2000, 30), 10.0)
    rate[:, 0] = np.where(condition, 60, 300)
    counts = rng.poisson(rate * depth[:, None]).astype(np.float32)
    size = counts @ size_weights(container(counts), indicator(condition))

    def bias(estimate):
        return np.mean((estimate / depth)[1000:]) / np.mean((estimate / depth)[:1000])

    assert bias(counts.sum(axis=1)) < 0.65
    assert bias(size) == pytest.approx(1, abs=0.01)
    assert np.corrcoef(size, depth)[0, 1] > 0.97


@pytest.mark.parametrize(("family", "level"), [(1, 10_000), (4, 500)])
def test_sizes_ignore_genes_that_make_nearly_the_whole_total(family, level):
    condition, rate = np.repeat([0, 1], 500), np.full((1000, 23), 10.0)
    rate[:, :family] = np.where(condition, level / 20, level)[:, None]
    counts = np.random.default_rng(0).poisson(rate).astype(np.float32)
    size = counts @ size_weights(counts, indicator(condition))
    assert size[500:].mean() == pytest.approx(size[:500].mean(), rel=0.03)


@pytest.mark.parametrize("scale", ["counts", "log"])
def test_sparse_and_dense_blocks_agree_and_outliers_are_capped(scale):
    rng = np.random.default_rng(0)
    values, size = rng.poisson(0.5, (500, 4)).astype(np.float32), rng.uniform(0.5, 2, 500)
    values[0, 0] = 5000
    blocks, plain = (values, sparse.csr_array(values)), uncapped(scale, 4)
    results = [fit_transform(plain.logged(block, size), scale).tested(block, size) for block in blocks]
    assert dense(results[1]) == pytest.approx(results[0], rel=1e-4)
    assert results[0][0, 0] < (np.log1p(5000 / size[0]) if scale == "counts" else 5000) / 2
