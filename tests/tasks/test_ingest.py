"""One screen in every format and every style of label is one screen."""

import gzip
import hashlib
import pickle
import warnings

import anndata as ad
import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.io
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

from crl_core.errors import InputError
from crl_core.preprocessing.assay import own_genes
from crl_core.preprocessing.normalisation import dense
from crlflow.data.readers import rows, stored
from crlflow.data.readers.formats import open_source
from crlflow.data.simulated.screens import simulate_screen
from crlflow.data.vocabulary import Screen
from crlflow.tasks.ingest import open_matrix

pytestmark = pytest.mark.filterwarnings("ignore")

CALLS = "crispr_analysis/protospacer_calls_per_cell.csv"


def spell(adata, single, joiner="+", control="control"):
    """Each cell's label, with each target spelt by the template `single`."""
    names = adata.obs["perturbation"].astype(str)
    return names.map(
        lambda n: control if n == "control" else joiner.join(map(single.format, n.split("+")[::-1]))
    )


def norman(adata):
    pairs = spell(adata, "{}", "_", "NegCtrl10").map(lambda name: name if "_" in name else f"{name}_NegCtrl0")
    return pairs + "__" + pairs + "_2"


def bare(adata, values=None, **columns):
    obs = pd.DataFrame(columns, index=adata.obs_names)
    return ad.AnnData(adata.X if values is None else values, obs=obs, var=adata.var[[]])


def with_identifiers(adata, column):
    adata.var = pd.DataFrame({column: adata.var_names}, index=[f"ENSG{n:011d}" for n in range(adata.n_vars)])
    return adata


def logged(adata):
    return sparse.csr_matrix(np.log1p(adata.X.toarray() / 3))


def guide_counts(adata):
    """Counts of guides with opaque names, and each guide's target."""
    carried = spell(adata, "{}", control="Non-Targeting").str.get_dummies("+")
    targets = pd.Series(carried.columns, index=[f"oligo{n}" for n in range(carried.shape[1])])
    return carried.set_axis(targets.index, axis=1) * 30 + np.eye(*carried.shape, dtype=int), targets


def saved(adata, folder, name="screen.h5ad"):
    (adata.write_zarr if name.endswith("zarr") else adata.write_h5ad)(folder / name)
    return folder / name


def scperturb(adata, folder):
    return saved(bare(adata, perturbation=spell(adata, "{}", "_"), **{"a/b": 1}), folder), {}


def gears(adata, folder):
    labels = spell(adata, "{}", control="ctrl").map(lambda n: n if "+" in n or n == "ctrl" else f"ctrl+{n}")
    copy = with_identifiers(bare(adata, logged(adata), condition=labels), "gene_name")
    copy.layers["counts"] = adata.X
    return saved(copy, folder), {}


def norman_csc(adata, folder):
    return saved(bare(adata, adata.X.tocsc(), guide_identity=norman(adata)), folder), {}


def zhang_zarr(adata, folder):
    return saved(bare(adata, guide_ids=spell(adata, "{}", ",", "")), folder, "screen.zarr"), {"control": ""}


def replogle_dense(adata, folder):
    labels = spell(adata, "{}_+_60145205.23-P1P2", "|", "non-targeting_00012")
    return saved(with_identifiers(bare(adata, adata.X.toarray(), sgID_AB=labels), "gene_name"), folder), {}


def seurat(adata, folder):
    codes, names = pd.factorize(adata.obs["perturbation"])
    copy = bare(adata, logged(adata).toarray() - 0.5, knocked=codes)
    copy.raw = ad.AnnData(adata.X, var=pd.DataFrame({"features": adata.var_names}).rename(index=str))
    pd.DataFrame({"Label": range(len(names)), "Target": names}).to_csv(
        folder / "map.csv", sep=";", index=False
    )
    return saved(copy, folder), {"perturbation": "knocked", "mapping": folder / "map.csv"}


def old_h5ad(adata, folder):
    codes, names = pd.factorize(spell(adata, "{}", " + ", "NT"))
    with h5py.File(folder / "old.h5ad", "w") as file:
        file["obs"] = np.rec.fromarrays([adata.obs_names.to_numpy("S"), codes], names="index,gene_target")
        file["var"] = np.rec.fromarrays([adata.var_names.to_numpy("S")], names="index")
        file["uns/gene_target_categories"] = names.to_numpy("S")
        for part in ("data", "indices", "indptr"):
            file[f"X/{part}"] = getattr(adata.X, part)
        file["X"].attrs.update(h5sparse_format="csr", h5sparse_shape=adata.shape)
    return folder / "old.h5ad", {}


def mudata_labels(adata, folder):
    from mudata import MuData

    both = MuData({"rna": bare(adata), "adt": bare(adata)[:, :1].copy()})
    both.obs["target_gene"] = spell(adata, "{}", ";", "non-targeting")
    both.write(folder / "screen.h5mu")
    return folder / "screen.h5mu", {}


def mudata_guides(adata, folder):
    from mudata import MuData

    counts, targets = guide_counts(adata)
    guides = ad.AnnData(counts[::-1], var=targets.to_frame("intended_target_name"))
    MuData({"gene": bare(adata), "guide": guides}).write(folder / "screen.h5mu")
    return folder / "screen.h5mu", {}


def cell_ranger(adata, folder, calls):
    """Write the guide files, and return the features and the features x cells matrix."""
    counts, targets = guide_counts(adata)
    targets.rename_axis("id").to_frame("target_gene_name").to_csv(folder / "feature_reference.csv")
    if calls:
        called = (counts > 1).apply(lambda row: "|".join(row.index[row]), axis=1).rename_axis("cell_barcode")
        (folder / "crispr_analysis").mkdir()
        table = pd.DataFrame({"num_features": 1, "feature_call": called, "num_umis": "30|30"})[::-1]
        table.to_csv(folder / CALLS)
    features = {
        "id": [f"ENSG{n:011d}" for n in range(adata.n_vars)] + list(targets.index),
        "name": [*adata.var_names, *targets.index],
        "feature_type": ["Gene Expression"] * adata.n_vars + ["CRISPR Guide Capture"] * len(targets),
    }
    return pd.DataFrame(features), sparse.hstack([adata.X, counts.to_numpy()], "csr", int).T


def save_h5(path, features, matrix, cells):
    with h5py.File(path, "w") as file:
        for part in ("data", "indices", "indptr", "shape"):
            file[f"matrix/{part}"] = getattr(matrix, part)
        for name in features:
            file[f"matrix/features/{name}"] = features[name].to_numpy("S")
        file["matrix/barcodes"] = cells.to_numpy("S")
    return path


def cell_ranger_h5(adata, folder, calls=True):
    return save_h5(
        folder / "filtered_feature_bc_matrix.h5", *cell_ranger(adata, folder, calls), adata.obs_names
    ), {}


def cell_ranger_folder(adata, folder, calls=True):
    features, matrix = cell_ranger(adata, folder, calls)
    (inner := folder / "filtered_feature_bc_matrix").mkdir()
    with gzip.open(inner / "matrix.mtx.gz", "wb", compresslevel=1) as file:
        scipy.io.mmwrite(file, matrix, symmetry="general")
    features.to_csv(inner / "features.tsv.gz", sep="\t", header=False, index=False)
    (inner / "barcodes.tsv").write_text("\n".join(adata.obs_names))
    return inner, {}


def cell_ranger_without_calls(adata, folder):
    cell_ranger_folder(adata, folder, calls=False)
    return folder, {}


def cell_ranger_2(adata, folder):
    with h5py.File(folder / "lane_filtered_gene_bc_matrices_h5.h5", "w") as file:
        for part in ("data", "indices", "indptr", "shape"):
            file[f"GRCh38/{part}"] = getattr(adata.X.T, part)
        file["GRCh38/genes"] = np.array([f"ENSG{n:011d}" for n in range(adata.n_vars)], "S")
        file["GRCh38/gene_names"] = adata.var_names.to_numpy("S")
        file["GRCh38/barcodes"] = adata.obs_names.to_numpy("S")
    spell(adata, "{}_pDS263").to_frame("guide identity").to_parquet(folder / "calls.parquet")
    return folder / "lane_filtered_gene_bc_matrices_h5.h5", {"labels": folder / "calls.parquet"}


def geo(adata, folder):
    scipy.io.mmwrite(folder / "GSE1_filtered_matrix.mtx", adata.X.T)
    genes = with_identifiers(bare(adata), "name").var
    genes.to_csv(folder / "GSE1_filtered_genes.tsv.gz", sep="\t", header=False)
    (folder / "GSE1_filtered_barcodes.tsv").write_text("\n".join(adata.obs_names))
    norman(adata).rename("guide_identity").rename_axis("cell_barcode").to_csv(folder / "identities.csv.gz")
    return folder / "GSE1_filtered_matrix.mtx", {"labels": folder / "identities.csv.gz"}


def csv(adata, folder):
    adata.to_df().assign(Perturbation=spell(adata, "{}g1", control="NTg4")).to_csv(folder / "screen.csv")
    return folder / "screen.csv", {}


def parquet(adata, folder):
    adata.to_df().assign(guide=spell(adata, "{}_2", "_", "NT_1")).to_parquet(folder / "screen.parquet")
    return folder / "screen.parquet", {}


def transposed_with_calls(adata, folder):
    adata.to_df().T.rename(columns=lambda cell: cell.replace("-", ".")).to_csv(
        folder / "screen.tsv.gz", sep="\t"
    )
    calls = spell(adata, "lib_v2_{}-A", control="lib_v2_non-targeting_1").str.split("+").explode()[::-1]
    calls.rename("gRNA").rename_axis("cell").to_csv(folder / "calls.csv")
    return folder / "screen.tsv.gz", {"labels": folder / "calls.csv"}


def row_for_row(adata, folder):
    adata.to_df().to_csv(folder / "screen.csv", sep=";", decimal=",", index=False, encoding="utf-8-sig")
    spell(adata, "{}").to_csv(folder / "labels.csv", index=False, lineterminator="\r\n")
    return folder / "screen.csv", {"labels": folder / "labels.csv"}


def lanes(adata, folder):
    half = adata.n_obs // 2
    return [
        gears(adata[:half].copy(), folder)[0],
        saved(bare(adata[half:, ::-1], condition=spell(adata[half:], "{}")), folder, "b.h5ad"),
    ], {"batch": ""}


WRITERS = [
    *(
        scperturb,
        gears,
        norman_csc,
        zhang_zarr,
        replogle_dense,
        seurat,
        old_h5ad,
        mudata_labels,
        mudata_guides,
    ),
    *(cell_ranger_h5, cell_ranger_folder, cell_ranger_without_calls, csv, parquet, transposed_with_calls),
    *(cell_ranger_2, geo, row_for_row, lanes),
]


@pytest.fixture(scope="module")
def truth():
    adata = simulate_screen(
        3, n_programs=3, edge_probability=1, n_pairs=1, n_cells=150, n_controls=300, n_genes=100
    )
    adata.obs_names = [
        "".join(row) + "-1" for row in np.random.default_rng(0).choice(list("ACGT"), (adata.n_obs, 16))
    ]
    return bare(adata, perturbation=adata.obs["perturbation"])


def ingested(stages, source, **flags):
    ref = stages(source, until="ingest", **flags)["ingest"]
    matrix = open_matrix(ref, source if isinstance(source, list) else [source])
    return ref.load(Screen), np.vstack([dense(block) for _, block in matrix.chunks()])


def fingerprint(folder):
    return {path: hashlib.md5(path.read_bytes()).digest() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("writer", WRITERS)
def test_every_format_and_style_of_label_gives_the_same_screen(stages, truth, tmp_path, writer):
    source, flags = writer(truth, tmp_path)
    before = fingerprint(tmp_path)
    screen, values = ingested(stages, source, **flags)
    np.testing.assert_array_equal(values, truth.X.toarray())
    assert screen.cells["condition"].tolist() == truth.obs["perturbation"].tolist()
    assert (screen.genes, screen.scale, screen.warnings) == (list(truth.var_names), "counts", [])
    assert set(screen.cells["batch"]) == {""} and not screen.has_depth
    assert fingerprint(tmp_path) == before


def test_formats_give_the_same_programs_and_graph(stages, truth, tmp_path_factory):
    """The test above shows that all formats give one screen. These are the ways its matrix can be served."""
    from crlflow.tasks.graph import Graph
    from crlflow.tasks.programs import Programs

    results = []
    for writer in (scperturb, replogle_dense, cell_ranger_folder):
        source, flags = writer(truth, tmp_path_factory.mktemp("format"))
        refs = stages(source, until="graph", intervention="hard", **flags)
        results.append((refs["programs"].load(Programs).members, refs["graph"].load(Graph).edges))
    members, edges = results[0]
    assert members["program"].nunique() == 3 and len(edges) > 0
    for other_members, other_edges in results[1:]:
        pd.testing.assert_frame_equal(other_members, members, atol=1e-3)
        pd.testing.assert_frame_equal(other_edges, edges, atol=1e-3)


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(
    writer=st.sampled_from(
        [scperturb, norman_csc, replogle_dense, cell_ranger_h5, cell_ranger_folder, csv, parquet]
    ),
    shape=st.tuples(st.integers(2, 25), st.integers(1, 9)),
    density=st.sampled_from([0.05, 0.5, 1.0]),
    block_values=st.integers(1, 300),
    seed=st.integers(0, 999),
)
def test_any_matrix_reads_back_in_blocks_of_any_size(
    tmp_path_factory, writer, shape, density, block_values, seed
):
    rng = np.random.default_rng(seed)
    values = (rng.integers(1, 70_000, shape) * (rng.random(shape) < density)).astype(np.float32)
    adata = ad.AnnData(
        sparse.csr_matrix(values), obs={"perturbation": rng.choice(["control", "A"], shape[0])}
    )
    adata.obs_names, adata.var_names = "cell" + adata.obs_names, "G" + adata.var_names
    keep = rng.random(shape[0]) < 0.7
    keep[0] = True
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(action="ignore"):
        for name in (
            "readers.rows.BLOCK_VALUES",
            "readers.stored.SAMPLE_VALUES",
            "readers.wide_tables.PIECE_BYTES",
        ):
            patch.setattr(f"crlflow.data.{name}", block_values)
        path = writer(adata, tmp_path_factory.mktemp("any"))[0]
        matrix = open_source(path).matrices["X"].rows
        np.testing.assert_array_equal(
            dense(rows.stack(list(rows.kept_blocks(matrix.blocks(), keep)))), values[keep]
        )
        assert set(dense(matrix.sample(keep)).ravel()) <= {0, *values[keep].ravel()}
        if matrix.key:
            with stored.opened(path) as root:
                in_place = stored.Stored.at(path, root, matrix.key)
            order = rng.integers(shape[0], size=7)
            np.testing.assert_array_equal(dense(in_place.take(order)), values[order])


def test_an_h5ad_is_read_where_it_lies_even_in_part(stages, truth, tmp_path):
    half = np.arange(truth.n_obs) % 2
    path = saved(bare(truth, perturbation=truth.obs["perturbation"], half=half), tmp_path)
    ref = stages(path, until="ingest", where="half=1")["ingest"]
    matrix = pickle.loads(pickle.dumps(open_matrix(ref, [path])))
    assert matrix.stored.path == path
    np.testing.assert_array_equal(matrix.take(np.array([4, 0, 4])).toarray(), truth.X[[9, 1, 9]].toarray())


@pytest.mark.parametrize("writer", [cell_ranger_h5, cell_ranger_folder])
def test_a_changed_file_beside_the_input_is_read_again(stages, truth, tmp_path, writer):
    source, _ = writer(truth, tmp_path)
    assert "P1" in ingested(stages, source)[0].singles
    reference = tmp_path / "feature_reference.csv"
    reference.write_text(reference.read_text().replace("P1", "MYC"))
    assert "MYC" in ingested(stages, source)[0].singles


def test_cell_rangers_calls_serve_beside_other_files_and_lanes(stages, truth, tmp_path):
    (first := tmp_path / "multi/per_sample_outs/s/count").mkdir(parents=True)
    (second := tmp_path / "second").mkdir()
    cell_ranger_h5(truth, first)
    cell_ranger_h5(truth, second, calls=False)
    expected = truth.obs["perturbation"].tolist()
    bare(truth, cluster=1).obs.to_csv(tmp_path / "clusters.csv")
    lanes = [tmp_path / "multi", second]
    for source, labels in [(first, tmp_path / "clusters.csv"), (saved(bare(truth), tmp_path), second)]:
        assert ingested(stages, source, labels=labels)[0].cells["condition"].tolist() == expected
    assert ingested(stages, lanes)[0].cells["condition"].tolist() == expected + [""] * len(expected)
    reference = second / "feature_reference.csv"
    reference.write_text(reference.read_text().replace("P1", "MYC"))
    with pytest.raises(InputError, match="'P1' in one lane and 'MYC' in another"):
        ingested(stages, lanes)


def multi(adata, outs, version, writer=cell_ranger_h5):
    """The output of `cellranger multi`, with two samples. Returns each cell's sample."""
    samples = np.repeat(["early", "late"], [adata.n_obs // 3, adata.n_obs - adata.n_obs // 3])
    outs.mkdir(parents=True)
    for name in ("early", "late"):
        (folder := outs / "per_sample_outs" / name / ("count" if version < 10 else "")).mkdir(parents=True)
        features, matrix = cell_ranger(adata, folder, calls=True)
        (folder / "feature_reference.csv").rename(outs / "feature_reference.csv")
        cells = adata.obs_names[samples == name]
        calls = pd.read_csv(folder / CALLS, index_col=0)
        # No count could tell that Cell Ranger made no call for a sample's first cell.
        calls.loc[cells[1:]].to_csv(folder / CALLS)
        save_h5(folder / "sample_filtered_feature_bc_matrix.h5", features, matrix[:, samples == name], cells)
    if version >= 10:
        writer(adata, outs, calls=False)
    return samples


@pytest.mark.parametrize(
    ("version", "writer", "given"),
    [
        (10, cell_ranger_h5, ["."]),
        (10, cell_ranger_h5, ["outs/filtered_feature_bc_matrix.h5"]),
        (10, cell_ranger_folder, ["outs/filtered_feature_bc_matrix"]),
        (10, cell_ranger_h5, ["outs/per_sample_outs"]),
        (10, cell_ranger_h5, ["outs/per_sample_outs/early", "outs/per_sample_outs/late"]),
        (9, None, ["outs"]),
    ],
)
def test_multi_gives_its_own_calls_and_its_samples(stages, truth, tmp_path, version, writer, given):
    samples = multi(truth, tmp_path / "run/outs", version, writer)
    screen, values = ingested(stages, [tmp_path / "run" / path for path in given])
    np.testing.assert_array_equal(values, truth.X.toarray())
    expected = truth.obs["perturbation"].astype(str).where(pd.Index(samples).duplicated(), "")
    assert screen.cells["condition"].tolist() == expected.tolist()
    assert screen.obs["sample"].tolist() == list(samples)


def test_a_sample_without_calls_is_called_from_its_counts(stages, truth, tmp_path):
    samples = multi(truth, outs := tmp_path / "outs", 10)
    late = outs / "per_sample_outs/late"
    (late / CALLS).write_text("cell_barcode,num_features,feature_call,num_umis\n")
    (late / "sample_filtered_feature_bc_matrix.h5").unlink()
    (late / "sample_filtered_barcodes.csv").write_text(
        "".join(f"GRCh38,{cell}\n" for cell in truth.obs_names[samples == "late"])
    )
    for screen, _ in (ingested(stages, outs), ingested(stages, saved(bare(truth), tmp_path), labels=outs)):
        assert screen.cells["condition"].tolist() == ["", *truth.obs["perturbation"][1:]]
        assert screen.obs["sample"].tolist()[1:] == list(samples[1:])


def test_a_changed_sample_is_read_again(stages, truth, tmp_path):
    multi(truth, outs := tmp_path / "outs", 10)
    matrix, early = outs / "filtered_feature_bc_matrix.h5", outs / "per_sample_outs/early"
    assert ingested(stages, matrix)[0].receipt.dropped_cells == {"no call": 2}
    pd.read_csv(early / CALLS)[1:].to_csv(early / CALLS, index=False)
    assert ingested(stages, matrix)[0].receipt.dropped_cells == {"no call": 3}
    early.rename(early.with_name("first"))
    assert set(ingested(stages, matrix)[0].obs["sample"]) == {"first", "late"}


def test_a_truncated_matrix_market_file_is_refused(stages, truth, tmp_path):
    folder, _ = cell_ranger_folder(truth, tmp_path)
    lines = gzip.decompress((folder / "matrix.mtx.gz").read_bytes()).splitlines(keepends=True)
    (folder / "matrix.mtx.gz").write_bytes(gzip.compress(b"".join(lines[:-5]), 1))
    with pytest.raises(InputError, match="header promises"):
        stages(folder, until="ingest")


def test_schraivogel_as_its_users_had_it_is_the_h5ad(stages, shared):
    folder = shared / "formats" / "schraivogel2020"
    expected, expected_values = ingested(stages, shared / "schraivogel2020.h5ad")
    screen, values = ingested(
        stages, folder / "gene_expression_counts.csv", labels=folder / "assignments_t5.csv"
    )
    np.testing.assert_array_equal(values, expected_values)
    pd.testing.assert_frame_equal(screen.cells.drop(columns="guide"), expected.cells.drop(columns="guide"))
    assert screen.genes == expected.genes and len(screen.singles) == 14


def test_norman_as_one_table_is_the_h5ad(stages, shared):
    expected, expected_values = ingested(stages, shared / "norman2019_singles.h5ad")
    screen, values = ingested(stages, shared / "formats" / "norman2019_singles.tsv.gz", perturbation="arm")
    np.testing.assert_array_equal(values, expected_values)
    pd.testing.assert_frame_equal(screen.cells, expected.cells)
    assert screen.receipt.columns == {"perturbation": "arm", "batch": "gemgroup", "depth": "total_umi"}


@pytest.mark.parametrize(
    ("name", "flags", "scale", "singles", "combinations"),
    [
        ("papalexi2021.h5ad", {}, "counts", 25, 0),
        ("formats/two_studies.h5ad", {"where": "dataset=norman19"}, "log", 18, 15),
        ("sachs2005.csv", {"control": "cd3cd28"}, "continuous", 8, 0),
        ("wessels2023_means.h5ad", {}, "log", 14, 113),
    ],
)
def test_real_screens_are_read_with_flags_alone(stages, shared, name, flags, scale, singles, combinations):
    screen = stages(shared / name, until="ingest", **flags)["ingest"].load(Screen)
    assert (screen.scale, len(screen.singles), len(screen.combinations)) == (scale, singles, combinations)


@pytest.mark.parametrize(
    ("version", "column"), [("0.5.0", "bulk_labels: 'Dendritic'"), ("0.7.0", "obs_cat: 'f'")]
)
def test_old_files_open_and_are_refused_for_having_no_labels(stages, shared, version, column):
    with pytest.raises(InputError, match=f"(?s)no perturbation labels.*{column}"):
        stages(shared / "formats" / f"anndata_v{version}.h5ad", until="ingest")


def test_a_singles_own_gene_is_found_whatever_its_case(stages):
    data = simulate_screen(n_programs=1, n_cells=30, n_controls=30, n_genes=40)
    screen = stages(data, until="ingest")["ingest"].load(Screen)
    assert own_genes(screen.genes, [screen.genes[3].lower(), "other"], screen.scale).tolist() == [3, -1]
