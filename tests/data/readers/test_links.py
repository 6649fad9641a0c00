"""An input's digest follows what is read, wherever links lead, and nothing else."""

import shutil

import anndata
import h5py
import numpy as np
import pytest
import zarr
from PIL import Image
from scipy import sparse

from crl_core.errors import InputError
from crl_core.preprocessing.normalisation import dense
from crlflow.data.cache.digests import Input
from crlflow.data.readers.formats import open_source

COUNTS = np.random.default_rng(0).poisson(3, (90, 40)).astype("float32")


@pytest.fixture
def known(tmp_path):
    return lambda path: Input.of(path, tmp_path / "cache").digests


def read(path):
    return np.vstack([dense(block) for block in open_source(path).matrices["X"].rows.blocks()])


def staged_pictures(home, shade):
    (home / "staged").mkdir(parents=True)
    for label in ("control", "A"):
        (home / label).mkdir()
        Image.new("L", (8, 8), shade).save(home / label / "1.png")
        (home / "staged" / label).symlink_to(home / label)
    return home / "staged"


def test_pictures_in_linked_folders_are_known_by_their_content(tmp_path, known):
    first, same, other = (staged_pictures(tmp_path / str(at), shade) for at, shade in enumerate((1, 1, 2)))
    assert known(first) == known(same) != known(other)
    for name in (".DS_Store", "workflow.log", "A/notes.txt"):
        (first / name).write_text("not read")
    assert known(first) == known(same)
    (first / "labels.csv").write_text("file,label\nA/1.png,B\n")
    assert known(first) != known(same)


@pytest.mark.parametrize("version", [2, 3])
def test_a_zarr_store_is_known_by_its_linked_matrix_and_not_by_what_lies_in_it(tmp_path, known, version):
    store = tmp_path / "screen.zarr"
    with anndata.settings.override(zarr_write_format=version):
        anndata.AnnData(COUNTS, obsm={"X_pca": COUNTS[:, :2]}).write_zarr(store)
    (store / "X").rename(tmp_path / "X")
    (store / "X").symlink_to(tmp_path / "X")
    before = known(store)
    (store / "obs" / "up").symlink_to(store)
    (store / "README").write_text("not read")
    zarr.open_array(store / "obsm" / "X_pca", mode="r+")[0] = 7
    assert known(store) == before
    zarr.open_array(tmp_path / "X", mode="r+")[0] = 7
    assert known(store) != before
    shutil.rmtree(tmp_path / "X")
    with pytest.raises(InputError, match=r"keeps 'X' in .* missing"):
        known(store)


def in_hdf5(path, values):
    with h5py.File(path, "w") as file:
        file["values"] = values


def external_link(file, store):
    file["X"] = h5py.ExternalLink(store.name, "values")
    return in_hdf5


def virtual_dataset(file, store):
    layout = h5py.VirtualLayout(COUNTS.shape, COUNTS.dtype)
    layout[:] = h5py.VirtualSource(store.name, "values", COUNTS.shape)
    file.create_virtual_dataset("X", layout)
    return in_hdf5


def external_storage(file, store):
    file.create_dataset("X", COUNTS.shape, COUNTS.dtype, external=str(store))
    return lambda path, values: values.tofile(path)


def soft_link_to_an_unread_part(file, store):
    file["uns/elsewhere"] = h5py.ExternalLink(str(store), "/")
    file["X"] = h5py.SoftLink("/uns/elsewhere/values")
    return in_hdf5


def link_to_a_virtual_dataset(file, store):
    with h5py.File(store.with_name("middle.h5"), "w") as middle:
        virtual_dataset(middle, store)
    file["X"] = h5py.ExternalLink("middle.h5", "X")
    return in_hdf5


@pytest.mark.parametrize(
    "link",
    [
        external_link,
        virtual_dataset,
        external_storage,
        soft_link_to_an_unread_part,
        link_to_a_virtual_dataset,
    ],
)
def test_an_h5ad_is_known_by_the_files_behind_it_and_needs_them_whole(tmp_path, known, link):
    path, store = tmp_path / "screen.h5ad", tmp_path / "values.bin"
    anndata.AnnData(COUNTS).write_h5ad(path)
    with h5py.File(path, "r+") as file:
        del file["X"]
        file["obsm/X_pca"] = h5py.ExternalLink("gone.h5", "/")
        write = link(file, store)
    digests = []
    for values in (COUNTS, COUNTS + 1, COUNTS):
        write(store, values)
        np.testing.assert_array_equal(read(path), values)
        digests.append(known(path))
    assert digests[0] == digests[2] != digests[1]
    store.write_bytes(store.read_bytes()[:5000])
    with pytest.raises(InputError, match="missing, incomplete"):
        known(path)


@pytest.mark.parametrize(
    ("values", "chunk"),
    [(COUNTS, "X/1.0"), (sparse.csr_matrix(COUNTS), "X/data/0"), (sparse.csc_matrix(COUNTS), "X/indices/0")],
)
def test_a_chunk_that_has_not_arrived_is_not_read_as_zeros(tmp_path, values, chunk):
    with anndata.settings.override(zarr_write_format=2):
        anndata.AnnData(values).write_zarr(tmp_path / "a.zarr", chunks=(30, 20))
    (tmp_path / "a.zarr" / chunk).unlink()
    with pytest.raises(InputError, match=f"lacks the chunk {chunk}"):
        read(tmp_path / "a.zarr")


def test_chunks_that_are_left_out_for_being_empty_are_zeros(tmp_path):
    guides = np.repeat(np.eye(3, 40, dtype="float32") + np.eye(3, 40, 19), 30, axis=0)
    values = np.hstack([COUNTS, np.zeros_like(COUNTS), guides])
    with anndata.settings.override(zarr_write_format=2):
        anndata.AnnData(values).write_zarr(tmp_path / "a.zarr", chunks=(30, 20))
    assert not (tmp_path / "a.zarr/X/0.5").exists()
    np.testing.assert_array_equal(read(tmp_path / "a.zarr"), values)
