import anndata as ad
import numpy as np
import pandas as pd
import pytest

from crl_core.errors import InputError
from crlflow.api import inspection
from crlflow.pipeline import steps
from crlflow.settings.job import Settings

VALUES = np.random.default_rng(0).normal(size=(90, 4)) * [1, 2, 3, 4]


def table(folder, **columns):
    pd.DataFrame(VALUES, columns=list("abcd")).assign(**columns).to_csv(folder / "x.csv", index=False)
    return folder / "x.csv"


def read(path, method="climb", **flags):
    return inspection.inspect_input(Settings(inputs=[path], method=method, programs=2, **flags))


@pytest.mark.parametrize("kind", ["csv", "h5ad", "npy"])
def test_without_labels_every_cell_is_a_control_for_climb_alone(tmp_path, kind):
    table(tmp_path)
    ad.AnnData(VALUES).write_h5ad(tmp_path / "x.h5ad")
    np.save(tmp_path / "x.npy", VALUES)
    receipt = read(path := tmp_path / f"x.{kind}")
    assert (receipt.conditions, receipt.n_genes, receipt.summary) == ({"control": 90}, 4, False)
    text = inspection.as_text(receipt, Settings(inputs=[path], method="climb", programs=2))
    assert "No labels are used" in text and "--method climb --programs 2" in text
    with pytest.raises(InputError, match="no perturbation labels"):
        read(path, "gscale")


def test_the_commonest_label_stands_in_for_missing_controls(tmp_path):
    path = table(tmp_path, label=["CD4+ T"] * 25 + ["B"] * 35 + ["negative"] * 25 + [""] * 5)
    receipt = read(path)
    assert receipt.conditions == {"control": 35, "CD4+ T": 25, "negative": 25}
    assert receipt.controls == ["B"] and receipt.dropped_cells == {"no call": 5}
    assert read(path, perturbation="").conditions == {"control": 90}
    with pytest.raises(InputError, match="no controls"):
        read(path, "lscale")
    with pytest.raises(InputError, match="no cell is labelled 'NT'"):
        read(path, control="NT")


def test_labels_that_name_single_cells_are_not_used(tmp_path):
    assert read(table(tmp_path, label=[f"s{row}" for row in range(90)])).conditions == {"control": 90}


def test_labels_under_an_unusual_name_are_pointed_out(tmp_path):
    receipt = read(table(tmp_path, arm=["ctrl", "A"] * 45), covariates="arm")
    assert "--perturbation arm" in receipt.warnings[0] and receipt.columns["covariates"] == "arm"


def test_a_table_without_a_header_does_not_lose_its_first_row(tmp_path):
    np.savetxt(tmp_path / "x.csv", VALUES, delimiter=",")
    with pytest.raises(InputError, match="no header"):
        read(tmp_path / "x.csv")


def test_the_methods_that_need_labels_share_one_ingest(tmp_path):
    path = table(tmp_path)
    lscale, gscale, climb = (
        next(steps(Settings(inputs=[path], method=method, programs=2, cache=tmp_path / "cache"))).ref
        for method in ("lscale", "gscale", "climb")
    )
    assert lscale == gscale != climb
