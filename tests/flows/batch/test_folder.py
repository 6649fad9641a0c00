"""Telling screens from what else gathers in a watched folder."""

from crlflow.batch.jobs import Batch
from crlflow.batch.runner import find_jobs

MEASUREMENTS = "perturbation,a,b,c\n" + "control,1,0.5,-2e-3\n" * 5
FILES = {
    "day7.v2.h5ad": "",
    "table.csv": MEASUREMENTS,
    "store.zarr/zarr.json": "",
    "run1/outs/filtered_feature_bc_matrix.h5": "",
    "GSM1_matrix.mtx.gz": "",
    "GSM1_barcodes.tsv": "AAAC-1\n",
    "GSM1_features.tsv": "ENSG1\tA\n",
    "GSM1_protospacer_calls_per_cell.csv": MEASUREMENTS,
    "s_filtered_feature_bc_matrix.h5": "",
    "s_raw_feature_bc_matrix.h5": "",
    "s_molecule_info.h5": "",
    "README.txt": "Sequenced on 2024-05-01, lanes 1 and 2\n",
    "samples.csv": "name,cells\nday7,5000\n",
    "seurat.rds": "",
    "day8.h5ad.part": "",
    "figures/umap.png": "",
    ".day9.h5ad.Xy12Zq": "",
    "._day7.v2.h5ad": "",
    "~$samples.xlsx": "",
    "labels.csv": MEASUREMENTS,
    "results/filtered_feature_bc_matrix.h5": "",
}


def test_only_screens_are_taken_and_the_rest_is_accounted_for(tmp_path):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    flags = {"labels": [tmp_path / "labels.csv"], "cache": tmp_path / "cache"}
    jobs, passed_over = find_jobs(Batch(tmp_path, tmp_path / "results", flags=flags))

    assert {job.name: job.settings.inputs[0].name for job in jobs} == {
        "day7.v2": "day7.v2.h5ad",
        "table": "table.csv",
        "store": "store.zarr",
        "run1": "run1",
        "GSM1": "GSM1_matrix.mtx.gz",
        "s_filtered_feature_bc_matrix": "s_filtered_feature_bc_matrix.h5",
    }
    companions = {name for name, reason in passed_over.items() if "read with GSM1_matrix" in reason}
    assert companions == {"GSM1_barcodes.tsv", "GSM1_features.tsv", "GSM1_protospacer_calls_per_cell.csv"}
    assert passed_over.keys() - companions == {
        "s_raw_feature_bc_matrix.h5",
        "s_molecule_info.h5",
        "README.txt",
        "samples.csv",
        "seurat.rds",
        "day8.h5ad.part",
        "figures",
    }
    assert "Export" in passed_over["seurat.rds"]
