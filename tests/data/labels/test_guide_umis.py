"""Guide calls on public counts, judged by the targets' own genes."""

import anndata
import numpy as np
import pandas as pd
import pytest

from crlflow.data.labels.calls import read_calls
from crlflow.data.vocabulary import Request


def called(path):
    """The pairs of cell and guide."""
    guides = read_calls(path, Request((path,))).table.iloc[:, 0].dropna().str.split("|").explode()
    return set(guides.items())


def test_calls_of_few_umis_show_the_knockdown_and_the_rest_do_not(shared):
    path = shared / "gasperini2019_guide_umis.csv.gz"
    screen, calls = anndata.read_h5ad(shared / "gasperini2019.h5ad"), called(path)
    rows = pd.read_csv(path).merge(pd.read_csv(shared / "gasperini2019_guides.csv"))
    rows = rows[rows["target"].isin(screen.var_names) & (rows["umis"] < 5)]
    shares = screen.to_df().div(screen.obs["gene_n_umis"], axis=0)
    pairs = zip(rows["cell"], rows["target"], strict=True)
    left = np.array([shares.at[pair] for pair in pairs]) / shares.mean()[rows["target"]].to_numpy()
    is_call = np.array([pair in calls for pair in zip(rows["cell"], rows["guide"], strict=True)])
    assert is_call.sum() > 150 and left[is_call].mean() < 0.8 and left[~is_call].mean() > 0.93


@pytest.mark.parametrize("zeros", [False, True])
def test_a_matrix_and_its_long_table_give_the_same_calls(shared, tmp_path, zeros):
    counts = anndata.read_h5ad(shared / "formats/schraivogel2020/gRNA_counts.h5ad")[:3000].copy()
    counts.write_h5ad(tmp_path / "wide.h5ad")
    long = counts.to_df().stack().rename_axis(["cell", "guide"]).rename("umis")
    long[zeros | (long > 0)].sample(frac=1, random_state=0).to_csv(tmp_path / "long.csv")
    assert called(tmp_path / "long.csv") == called(tmp_path / "wide.h5ad")


def test_another_callers_output_is_kept_whole(shared):
    path = shared / "formats/schraivogel2020/assignments_t5.csv"
    assert called(path) == set(pd.read_csv(path).set_index("cell")["gRNA"].items())
