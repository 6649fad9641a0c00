from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from anndata import AnnData
from scipy import sparse

import crlflow
from crl_core import Design, Environments, FitOptions, InputError, analyse, mcc, recover, simulate

HARD = FitOptions(intervention="hard")
SMALL = {"n_programs": 3, "n_genes": 150, "n_cells": 500, "n_controls": 1000, "n_inert": 1}


@pytest.fixture(scope="module")
def screen():
    return crlflow.simulate("screen", seed=3, n_batches=2, n_pairs=1, **SMALL)


@pytest.fixture(scope="module")
def plain():
    screen = crlflow.simulate("screen", seed=3, **SMALL)
    environment = pd.Index(["control", *screen.uns["perturbations"].index]).get_indexer(
        screen.obs["perturbation"]
    )
    return screen, Environments(sparse.csr_array(screen.X).toarray(), environment, np.arange(4))


def test_one_call_gives_the_edges_of_the_pipeline(screen, cache):
    found = analyse(
        screen.X, screen.obs["perturbation"], options=HARD, genes=screen.var_names, batch=screen.obs["batch"]
    )
    quick = {"no_track": True, "no_umap": True, "workers": 1, "progress": False}
    result = crlflow.analyse(screen, cache=cache, intervention="hard", **quick)
    assert len(result.edges) == screen.uns["graph"].sum() > 0
    pd.testing.assert_frame_equal(pd.DataFrame(found.edges), result.edges, check_dtype=False, atol=1e-4)
    np.testing.assert_allclose(found.latents, result.cells.obsm["X_crl"], atol=0.01)
    q_values = result.perturbations.set_index("perturbation")["q_value"].dropna()
    assert found.q_values == pytest.approx(q_values.to_dict(), rel=1e-3)


def test_recover_takes_raw_counts_to_the_responder_model(plain):
    screen, data = plain
    rows = data.environment < 4
    fit = recover(Environments(data.values[rows], data.environment[rows], [2, 0, 1]), HARD)
    assert np.array_equal(fit.edges[np.ix_([2, 0, 1], [2, 0, 1])], screen.uns["graph"])
    assert mcc(screen.obsm["latents"], fit.encode(data.values)) > 0.9
    with pytest.raises(InputError, match="150 fitted columns"):
        fit.encode(data.values[:, :10])


def test_a_sensor_s_whole_numbers_are_not_taken_for_counts():
    data = simulate(Design("linear", "hard", nodes=2, dimension=2, samples=500), 0).data
    readings = np.rint(10 * (data.values - data.values.min(axis=0)))
    assert "responder" not in recover(Environments(readings, data.environment, data.node), HARD).method


def test_a_node_without_an_effect_is_named(plain):
    with pytest.raises(InputError, match="no effect of an intervention on 'node 3'"):
        recover(plain[1], method="responders")


def test_recover_refuses_what_it_would_otherwise_ignore(plain):
    data = plain[1]
    with pytest.raises(InputError, match="batches to `analyse`"):
        recover(replace(data, batch=data.environment % 2))
    with pytest.raises(InputError, match="no score estimator"):
        recover(data, scores="nonsense")
    with pytest.raises(InputError, match="no published form"):
        recover(data, FitOptions("published"), method="responders")


def test_a_screen_without_effects_has_no_programs(plain):
    controls = plain[1].samples(0)
    found = analyse(controls, np.resize(["NT+NT", "NT+NT", "A", "B", None], len(controls)), "NT+NT")
    assert list(found.q_values) == ["A", "B"] and not found.programs and found.latents.shape == (1000, 0)
    assert pd.DataFrame(found.edges).empty and "no graph" in found.verdict


def test_numbers_serve_as_labels_and_scarce_cells_are_warned_of(plain):
    found = analyse(plain[1].samples(0)[:100], np.repeat([3, 1, 2, np.nan], [40, 40, 15, 5]), 3)
    assert list(found.q_values) == ["1"]
    assert "to test '2'" in found.warnings[0] and "only 40 control cells" in found.warnings[1]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"counts": np.full((60, 3), 0.5)}, "Give raw counts, not normalised"),
        ({"counts": -np.ones((60, 3))}, "Give raw counts, not scaled"),
        ({"control": "Control"}, "No cell is labelled 'Control'"),
        ({"labels": ["control", "A"]}, "one entry for each of the 60 cells"),
        ({"labels": ["control"] * 10 + ["A"] * 50}, "10 usable controls"),
        ({"genes": ["a"]}, "each of the 3 columns"),
        ({"groups": {"B": "one"}}, "The groups name 'B'"),
        ({"groups": pd.Series({0: "one"})}, "The groups name '0'"),
        ({"counts": AnnData(np.ones((60, 3)))}, "such as its X"),
    ],
)
def test_wrong_input_is_explained(change, cause):
    with pytest.raises(InputError, match=cause):
        analyse(**{"counts": np.ones((60, 3)), "labels": ["control", "A"] * 30} | change)
