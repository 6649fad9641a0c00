"""What only large screens do, made to happen on a small one: compiled loops, many tasks, tables on disk."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from crl_core import tables
from crl_core.layout import indicator
from crl_core.preprocessing.genes import Sums, add_sums
from crl_core.preprocessing.normalisation import dense, fit_transform, uncapped
from crlflow import simulate
from crlflow.data.cache import scratch
from crlflow.data.cache.scratch import on_disk
from crlflow.data.results.model import load_model
from crlflow.tasks.evaluate.scorecard import Evaluation
from crlflow.tasks.network import GeneNetwork
from crlflow.tasks.preprocess import kernels


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("scale", ["counts", "log"])
def test_compiled_loops_agree_with_the_array_code(scale, container):
    rng = np.random.default_rng(0)
    # Hundreds of different values in a cell, so that they take each other's slots.
    values = rng.poisson(rng.lognormal(1, 3, 600), (50, 600)) * rng.choice([1, 1.001], 600)
    values[0, :20] *= 1000
    block = container((values if scale == "counts" else np.log1p(values)).astype(np.float32))
    size, group = rng.uniform(0.5, 2, 50), rng.integers(-1, 3, 50)
    regressors = rng.normal(size=(50, 2)) * (group < 1)[:, None]
    transform = fit_transform(uncapped(scale, 600).logged(block, size), scale)
    ours, theirs = ([Sums(np.zeros((3, 600), "f"), np.zeros((2, 600))) for _ in range(3)] for _ in range(2))
    members = indicator(group, 3) + indicator(np.where(group == 1, 2, -1), 3)
    kernels.add_sums(ours, transform, block, size, members, regressors)
    add_sums(theirs, transform, block, size, members, regressors)
    for found, sums in zip(ours, theirs, strict=True):
        for name, table in vars(sums).items():
            assert (np.abs(getattr(found, name) - table) <= 1e-4 * np.abs(table).max(axis=0)).all()
    genes = np.arange(0, 600, 7)
    selected, tested = kernels.select(block, genes, transform.of_genes(genes), size)
    assert np.array_equal(selected, dense(block)[:, genes])
    np.testing.assert_allclose(tested, dense(transform.tested(block, size))[:, genes], rtol=1e-5)


def test_the_large_screens_way_gives_the_same_results_with_any_workers(stages, monkeypatch, tmp_path):
    options = {"n_cells": 80, "n_controls": 200, "n_genes": 60, "n_nuisance": 1, "n_batches": 2}
    simulate("screen", n_programs=1, n_inert=1, knockdown=0.8, **options).write_h5ad(tmp_path / "x.h5ad")

    def run(name, until="evaluate", workers=1):
        return stages(tmp_path / "x.h5ad", until, cache=tmp_path / name, workers=workers)

    def coordinates(refs):
        return refs["factors"].matrix("coordinates").read(slice(None))

    def results(refs):
        singles = load_model(refs["extrapolate"].files).predictor.singles
        z, surprise = (
            refs["preprocess"].matrix(name).read(slice(None)) for name in ("gene_z", "own_surprise")
        )
        return z, surprise, np.abs(coordinates(refs)), singles.changes, singles.gene_noise

    small = run("small")
    monkeypatch.setattr("crlflow.tasks.preprocess.COMPILED_FROM", 0)
    monkeypatch.setattr(tables, "HELD_ENTRIES", 100)
    monkeypatch.setattr(tables, "BLOCK_ENTRIES", 60)
    monkeypatch.setattr("crlflow.data.cache.matrices.CHUNK_VALUES", 9000)
    monkeypatch.setattr("crlflow.data.readers.rows.BLOCK_VALUES", 6000)
    large = run("large")
    for expected, found in zip(results(small), results(large), strict=True):
        np.testing.assert_allclose(found, expected, atol=2e-3 * np.abs(expected).max())
    assert np.array_equal(coordinates(run("parallel", "factors", workers=3)), coordinates(large))
    checked, checked_large = (refs["evaluate"].load(Evaluation).singles for refs in (small, large))
    measured = ["perturbation", "mmd_floor", "mmd_control"]
    pd.testing.assert_frame_equal(checked_large[measured], checked[measured], atol=1e-3)


def test_a_network_from_tables_on_disk_is_the_same(stages, monkeypatch, tmp_path):
    options = {"n_active": 9, "n_inert": 11, "n_cells": 100, "n_genes": 80, "knockdown": 0.8}
    simulate("screen", n_programs=3, **options).write_h5ad(tmp_path / "x.h5ad")

    def edges(name):
        return (
            stages(tmp_path / "x.h5ad", "network", cache=tmp_path / name)["network"].load(GeneNetwork).edges
        )

    held, shapes = edges("held"), set()
    monkeypatch.setattr(tables, "HELD_ENTRIES", 100)
    monkeypatch.setattr(tables, "BLOCK_ENTRIES", 60)
    monkeypatch.setattr(scratch, "on_disk", lambda *words: shapes.add(words[1]) or on_disk(*words))
    pd.testing.assert_frame_equal(edges("resting"), held, rtol=1e-4)
    assert len(held) > 5 and {(20, 80), (20, 20)} <= shapes
    assert all(path.suffix == ".zarr" for path in (tmp_path / "resting" / "stores").iterdir())
