"""effects.h5ad and guides.csv."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest

import crlflow


@pytest.fixture(scope="module")
def result(cache):
    """G0 has guides that leave a fifth, a half and all of it. Half of B's cells have 20 genes eightfold."""
    rng, sizes = np.random.default_rng(0), {"NT_1": 400, "NT_2": 400, "G0_1": 200, "G0_2": 200, "G0_3": 200}
    sizes |= {"G0_4": 3, "rare_1": 6, "rare_2": 6} | {f"B{number}_1": 60 for number in range(20)}
    guide = pd.Series(np.repeat(list(sizes), list(sizes.values())))
    rate, left = np.full((len(guide), 100), 4.0), guide.map({"G0_1": 0.2, "G0_2": 0.5}).fillna(1).to_numpy()
    rate[:, :6] *= left[:, None]
    rate[guide.str.startswith("B") & (rng.random(len(guide)) < 0.5), 10:30] *= 8
    rate[:, 99] = 0
    obs = pd.DataFrame({"guide": guide, "perturbation": guide.str[:-2], "depth": 1e5}).rename(index=str)
    screen = ad.AnnData(
        rng.poisson(rate).astype("f"), obs=obs, var=pd.DataFrame(index=[f"G{g}" for g in range(100)])
    )
    return crlflow.analyse(screen, cache=cache, no_track=True, no_umap=True, workers=1, progress=False)


def test_the_table_holds_the_called_genes_and_all_others(result):
    table, genes = result.effects, result.genes
    for layer, column in ((None, "log2_fold_change"), ("q_value", "q_value")):
        values = table.to_df(layer).stack()[pd.MultiIndex.from_frame(genes[["perturbation", "gene"]])]
        np.testing.assert_allclose(values, genes[column], rtol=1e-4, atol=1e-30)
    assert (table["G0"].layers["q_value"] <= 0.01).sum() == (genes["perturbation"] == "G0").sum()


def test_what_was_not_tested_is_missing(result):
    table = result.effects
    for values in (table.to_df(), table.to_df("se"), table.to_df("q_value")):
        assert values["G99"].isna().all() and values.loc["rare"].isna().all()
        assert values.drop(index="rare", columns="G99").notna().all(axis=None)
    assert table.obs.loc["rare", ["n_cells", "tested"]].tolist() == [12, False]


def test_standard_errors_hold_where_cells_escape(result):
    table = result.effects[result.effects.obs_names.str.startswith("B")]
    errors = (
        table.X - np.log2(np.where((np.arange(100) >= 10) & (np.arange(100) < 30), 4.5, 1))
    ) / table.layers["se"]
    assert 0.6 < np.sqrt(np.mean(errors[:, 10:30] ** 2)) < 1.4
    assert 0.8 < np.sqrt(np.mean(errors[:, 30:99] ** 2)) < 1.1


def test_each_guide_has_its_cells_knockdown_and_agreement(result):
    assert list(result.guides) == ["guide", "perturbation", "n_cells", "knockdown", "agreement"]
    guides = result.guides.set_index("guide")
    np.testing.assert_allclose(guides["knockdown"][["G0_1", "G0_2", "G0_3"]], [0.8, 0.5, 0], atol=0.1)
    assert guides["agreement"]["G0_2"] > 0.8 and abs(guides["agreement"]["G0_3"]) < 0.2
    assert guides["n_cells"][["G0_4", "rare_1", "NT_1"]].tolist() == [3, 6, 400]
    assert guides.loc[["G0_4", "rare_1", "NT_1", "B0_1"], ["knockdown", "agreement"]].isna().all(axis=None)
