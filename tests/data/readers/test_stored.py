"""Rows of HDF5 matrices, whether they are read directly or through HDF5."""

import h5py
import numpy as np
import pytest
from scipy import sparse

from crl_core.errors import InputError
from crl_core.preprocessing.normalisation import dense
from crlflow.data.readers import stored
from crlflow.data.readers.rows import stack
from crlflow.data.readers.stored import locate

VALUES = np.random.default_rng(0).poisson(0.5, (60, 40)) * (np.arange(60) % 7 > 0)[:, None]
LAYOUTS = {
    "contiguous": {},
    "chunked": {"chunks": (17,), "maxshape": (None,)},
    "big-endian": {"dtype": ">i8"},
    "compressed": {"compression": "gzip"},
}


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr("crlflow.data.readers.rows.BLOCK_VALUES", 400)
    monkeypatch.setattr(stored, "LONG_ROW", 1)


def written(path, matrix, **layout):
    with h5py.File(path, "w") as file:
        if isinstance(matrix, np.ndarray):
            file["X"] = matrix
        else:
            group = file.create_group("X")
            group.attrs["shape"], group["indptr"] = matrix.shape, matrix.indptr
            arrays = {
                name: group.create_dataset(name, (matrix.nnz,), **{"dtype": "i4"} | layout)
                for name in ("data", "indices")
            }
            # Written by turns and from the end, chunks lie neither together nor in order.
            for start in range(0, matrix.nnz, 51)[::-1]:
                for name, array in arrays.items():
                    array[start : start + 51] = getattr(matrix, name)[start : start + 51]
                    file.flush()
        return stored.Stored.at(path, file, "X")


@pytest.mark.parametrize("layout", [*LAYOUTS, "dense"])
def test_every_layout_gives_the_same_rows(tmp_path, layout):
    path, matrix = tmp_path / "x.h5", VALUES if layout == "dense" else sparse.csr_array(VALUES)
    rows, wanted = written(path, matrix, **LAYOUTS.get(layout, {})), np.array([59, 0, 7, 8, 9, 8, 31])
    with h5py.File(path) as file:
        assert (locate(path, file["X" if layout == "dense" else "X/data"]) is None) == (
            layout == "compressed"
        )
    assert np.array_equal(dense(stack(list(rows.blocks()))), VALUES)
    assert np.array_equal(dense(rows.take(wanted)), VALUES[wanted])
    assert rows.take(wanted[:0]).shape == (0, 40)


def test_unsorted_and_repeated_indices_are_put_in_order(tmp_path):
    matrix = sparse.csr_array(([1, 2, 3, 4], [2, 0, 2, 1], [0, 3, 4]), shape=(2, 3))
    block = written(tmp_path / "x.h5", matrix).read(0, 2)
    assert (block.indices.tolist(), block.data.tolist()) == ([0, 2, 1], [2, 4, 4])


@pytest.mark.parametrize(("name", "value"), [("indices", 40), ("indices", -1), ("indptr", 10**6)])
def test_a_damaged_matrix_is_refused_before_a_compiled_loop_sees_it(tmp_path, name, value):
    rows = written(tmp_path / "x.h5", sparse.csr_array(VALUES))
    with h5py.File(rows.path, "r+") as file:
        file["X"][name][-1] = value
    with pytest.raises(InputError, match="Copy or export it again"):
        list(rows.blocks())


def test_a_file_that_took_anothers_name_is_located_afresh(tmp_path):
    before = written(tmp_path / "x.h5", sparse.csr_array(VALUES))
    before.read(0, 60)
    written(tmp_path / "y.h5", sparse.csr_array(VALUES[::-1]), **LAYOUTS["chunked"]).path.replace(before.path)
    assert np.array_equal(dense(before.read(0, 60)), VALUES[::-1])
