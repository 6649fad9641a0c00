import json
import os
import shutil
import time
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest

from crl_core.errors import InputError
from crlflow.data.cache import digests
from crlflow.data.cache.records import load_stored, save_file
from crlflow.data.cache.store import FORMAT_VERSION, FolderCheckpoints, Ref, build


@dataclass(frozen=True)
class Inner:
    values: np.ndarray


@dataclass(frozen=True)
class Record:
    name: str = "x"
    inner: tuple[Inner, ...] = ()
    by_label: dict[str, Inner] | None = None
    table: pd.DataFrame | None = None


def test_small_arrays_share_a_zarr_array_and_a_store_s_content_repeats(tmp_path):
    arrays = np.arange(3), np.arange(2.0**18), np.eye(2, dtype=np.float32)
    first, second = (Ref(tmp_path, "stage", key) for key in "ab")
    for ref in (first, second):
        build(ref, lambda draft: Record(inner=tuple(map(Inner, arrays))))
    assert {path.name for path in first.path.iterdir() if path.is_dir()} == {"packed", "a1"}
    for read, array in zip(first.load(Record).inner, arrays, strict=True):
        np.testing.assert_array_equal(read.values, array, strict=True)
    assert first.content() == second.content()


def test_records_keep_labels_that_could_not_be_zarr_keys(tmp_path):
    table = pd.DataFrame({"a/b": pd.Categorical(["nan", "NA"]), "n": [1, 2]}, index=["c1", "c2"])
    record = Record(
        inner=(Inner(np.array(["é", "", "é"])), Inner(np.empty((0, 3)))),
        by_label={"a/b": Inner(np.eye(2)), "A/B": Inner(np.arange(3)), "array": Inner(np.array([True]))},
        table=table,
    )
    save_file(tmp_path / "record.zip", record, 1)
    loaded = load_stored(tmp_path / "record.zip", Record, 1)
    assert loaded.inner[0].values.tolist() == ["é", "", "é"]
    assert loaded.inner[1].values.shape == (0, 3)
    for label, inner in record.by_label.items():
        np.testing.assert_array_equal(loaded.by_label[label].values, inner.values, strict=True)
    pd.testing.assert_frame_equal(loaded.table, table)


def test_a_newer_format_is_refused(tmp_path):
    save_file(tmp_path / "record.zip", Record(), format_version=2)
    with pytest.raises(InputError, match="newer crlflow"):
        load_stored(tmp_path / "record.zip", Record, format_version=1)


def with_matrix(draft):
    matrix = draft.matrix("values", (10, 2), chunk_rows=4)
    matrix.write(slice(0, 10), np.arange(20).reshape(10, 2))
    return Record()


def test_a_matrix_is_read_by_chunks_and_by_rows(tmp_path):
    ref = Ref(tmp_path, "stage", "key")
    build(ref, with_matrix)
    assert [len(block) for _, block in ref.matrix("values").chunks()] == [4, 4, 2]
    assert ref.matrix("values").take([9, 0, 9])[:, 0].tolist() == [18, 0, 18]
    assert json.loads((ref.path / "zarr.json").read_text())["attributes"]["format_version"] == FORMAT_VERSION


def test_a_failed_stage_leaves_only_its_checkpoints(tmp_path):
    ref = Ref(tmp_path, "stage", "key")

    def failing(draft):
        with_matrix(draft)
        assert not ref.path.exists()
        (draft.checkpoints / "step").write_text("3")
        raise RuntimeError("stopped")

    with pytest.raises(RuntimeError):
        build(ref, failing)
    assert [path.suffix for path in ref.path.parent.iterdir()] == [".checkpoints"]
    build(ref, lambda draft: Record((draft.checkpoints / "step").read_text()))
    assert ref.peek("name") == "3"
    assert list(ref.path.parent.iterdir()) == [ref.path]


@pytest.mark.parametrize("damage", [os.unlink, lambda path: os.truncate(path, 3)])
def test_a_damaged_store_is_not_cached_and_can_be_rebuilt(tmp_path, damage):
    ref = Ref(tmp_path, "stage", "key")
    build(ref, with_matrix)
    damage(ref.path / "values" / "c" / "1" / "0")
    assert not ref.exists()
    build(ref, with_matrix)
    assert ref.matrix("values").take([5]).tolist() == [[10, 11]]


def test_the_first_of_two_runs_to_publish_stands(tmp_path):
    ref = Ref(tmp_path, "stage", "key")

    def overtaken(draft):
        build(ref, lambda draft: Record("first"))
        return Record("second")

    build(ref, overtaken)
    assert ref.load(Record).name == "first"


def test_an_input_is_known_by_its_content(tmp_path):
    cache, first, second = tmp_path / "cache", tmp_path / "a", tmp_path / "b"
    first.write_text("one")
    second.write_text("one")
    before, times = digests.digest(first, cache), first.stat()
    assert digests.digest(second, cache) == before
    first.write_text("two")
    os.utime(first, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert digests.digest(first, cache) != before


def test_a_large_input_is_read_once_however_young(tmp_path, monkeypatch):
    (tmp_path / "a").write_bytes(bytes(digests.REMEMBERED_BYTES))
    before = digests.digest(tmp_path / "a", tmp_path / "cache")
    with monkeypatch.context() as patch:
        patch.delattr(digests, "checksum")
        assert digests.digest(tmp_path / "a", tmp_path / "cache") == before
    (memory,) = tmp_path.glob("cache/digests/*")
    memory.write_text("")
    assert digests.digest(tmp_path / "a", tmp_path / "cache") == before


def test_an_input_that_grows_while_it_is_digested_is_refused(tmp_path, monkeypatch):
    (tmp_path / "a").write_text("one")
    monkeypatch.setattr(digests, "checksum", lambda path: str(path.write_text("one more")))
    with pytest.raises(InputError, match="changed while"):
        digests.digest(tmp_path / "a", tmp_path / "cache")


def test_a_chunk_overwritten_at_its_own_size_is_not_cached(tmp_path):
    ref = Ref(tmp_path, "stage", "key")
    build(ref, with_matrix)
    chunk = ref.path / "values" / "c" / "1" / "0"
    later = (chunk.stat().st_mtime + 60,) * 2
    os.utime(chunk, later)
    assert ref.exists()
    chunk.write_bytes(chunk.read_bytes()[::-1])
    os.utime(chunk, later)
    assert not ref.exists()


def test_a_source_that_was_damaged_and_rebuilt_meanwhile_taints_the_store_and_its_checkpoints(tmp_path):
    source, ref = Ref(tmp_path, "source", "key"), Ref(tmp_path, "stage", "key")
    build(source, with_matrix)

    def reading(draft):
        (source.path / "values" / "c" / "1" / "0").unlink()
        FolderCheckpoints(draft.checkpoints).save("fit", source.matrix("values").take([5]).tobytes())
        time.sleep(digests.FINE_TICK_SECONDS)
        build(source, with_matrix)
        return Record()

    with pytest.raises(OSError, match=r"'source' .* damaged"):
        build(ref, reading, [source])
    assert list(ref.path.parent.iterdir()) == [source.path]


def test_a_draft_that_lost_its_files_is_not_published(tmp_path):
    ref = Ref(tmp_path, "stage", "key")

    def emptied(draft):
        matrix = draft.matrix("values", (8, 1), chunk_rows=4)
        matrix.write(slice(0, 4), np.ones((4, 1)))
        shutil.rmtree(draft.path)
        matrix.write(slice(4, 8), np.ones((4, 1)))
        return Record()

    with pytest.raises(OSError, match="removed during the run"):
        build(ref, emptied)
    assert not ref.path.exists()


def test_a_truncated_checkpoint_counts_as_absent(tmp_path):
    checkpoints = FolderCheckpoints(tmp_path)
    checkpoints.save("fit", bytes(range(100)))
    assert checkpoints.load("fit") == bytes(range(100))
    os.truncate(tmp_path / "fit", 50)
    assert checkpoints.load("fit") is None
