"""Telling screens from what else gathers in a watched folder."""

import pytest

from crlflow.batch.jobs import Batch
from crlflow.batch.runner import find_jobs, opened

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


@pytest.fixture
def watched(tmp_path):
    """A batch on a folder with these files."""

    def make(files, settle=0):
        for name, text in files.items():
            (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "in" / name).write_bytes(text.encode("latin-1"))
        flags = {"cache": tmp_path / "cache", "control": "all", "sampler": {"steps": 50}}
        return Batch(tmp_path / "in", tmp_path / "out", None, flags, settle)

    return make


def test_what_looks_like_a_screen_and_cannot_be_read_counts_against_the_batch(watched):
    unreadable = {"a.RDS": "", "b.tar.gz": "", "c/outs/metrics_summary.csv": "", "lab/crlflow.toml": ""}
    harmless = dict.fromkeys(["d.h5ad", "d.rds", "plan.xlsx", "archive/old.h5ad"], "") | {"notes.txt": "\xe9"}
    with opened(watched(unreadable | harmless | {"large.txt": "\xe9,1,2,3\n" * 20_000}), True) as run:
        assert run.index.unreadable == ["a.RDS", "b.tar.gz", "c", "lab"]
        assert [entry.name for entry in run.index.screens] == ["d", "large"]
        assert run.index.tally == "2 pending, 4 unreadable"
        assert not run.index.model_copy(update={"screens": []}).succeeded
    with opened(watched({}, settle=3600), True) as run:
        assert not run.index.unreadable


@pytest.mark.parametrize("file", ["run1.toml", "RUN1.toml.txt", "run1/crlflow.toml", "run1/run1.toml"])
def test_a_screens_own_settings_lie_beside_it_or_in_its_folder(watched, file):
    up = "../" * ("/" in file)
    own = f'control = "NT"\nlabels = "{up}counts.csv"\n[sampler]\nadjusted = false'
    files = {"run1/matrix.mtx": "", "b.h5ad": "", "counts.csv": MEASUREMENTS, "gone.toml": "", file: own}
    (other, mine), passed_over = find_jobs(watched(files))
    assert (mine.own_settings, mine.settings.control, other.settings.control) == (file, "NT", "all")
    assert dict(mine.settings.sampler) == {"steps": 50, "adjusted": False}
    assert passed_over == {
        "counts.csv": "It is read with run1.",
        "gone.toml": "It holds settings, but no screen has its name.",
    }


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        *((f'{name} = "x"', f"cannot set '{name}'") for name in ("out", "cache", "scheduler", "inputs")),
        ("Overwrite = true\nno-track = true", "cannot set 'no_track'"),
        ('[SLURM]\nsetup = ["module load x"]', "cannot set 'slurm'"),
        ('[notify]\nwebhook = "http://127.0.0.1:1/"', "cannot set 'notify'"),
        ('groups = "../private.csv"', "outside the watched folder"),
        ('labels = ["link.csv"]', "outside the watched folder"),
        ('mapping = "a\\u0000"', "outside the watched folder"),
        ("control = NT", "is not TOML"),
        pytest.param("a = " + "[" * 5000, "is not TOML", id="deep"),
        pytest.param("#" * 200_000, "not a small file", id="large"),
        ("fdr = 2", "'fdr' cannot be 2"),
    ],
)
def test_own_settings_that_are_wrong_or_overreach_fail_their_screen_alone(watched, tmp_path, text, problem):
    batch = watched({"a.h5ad": "", "a.toml": text, "b.h5ad": ""})
    (tmp_path / "private.csv").touch()
    (batch.source / "link.csv").symlink_to(tmp_path / "private.csv")
    (batch.source / "loop").symlink_to("loop")
    (mine, other), _ = find_jobs(batch)
    assert mine.settings is None and mine.problem.startswith("a.toml: ") and problem in mine.problem
    assert other.settings.out == tmp_path / "out" / "b"


def test_two_settings_files_for_one_screen_are_refused(watched):
    (job,), _ = find_jobs(watched({"a.h5ad": "", "a.toml": "", "a.h5ad.toml": ""}))
    assert "Keep one" in job.problem


def test_cell_rangers_archives_beside_its_matrix_are_no_failure(watched):
    ends = ["filtered_feature_bc_matrix.h5", "raw_feature_bc_matrix.tar.gz", "crispr_analysis.tar.gz"]
    with opened(watched({f"s_{end}": "" for end in ends}), True) as run:
        assert len(run.index.screens) == 1 and not run.index.unreadable


@pytest.mark.parametrize("mistake", ["", "fdr = 2", 'contrl = "NT"'])
@pytest.mark.parametrize("labels", ["a.csv", "counts.csv"])
def test_a_file_that_own_settings_name_is_no_screen(watched, labels, mistake):
    files = {"a.h5ad": "", labels: MEASUREMENTS, "a.toml": f'labels = "{labels}"\n{mistake}'}
    (job,), passed_over = find_jobs(watched(files))
    assert (job.inputs[0].name, bool(job.problem)) == ("a.h5ad", bool(mistake))
    assert passed_over == {labels: "It is read with a.h5ad."}
