import os
import sys
from dataclasses import dataclass

import platformdirs
import pytest

from crlflow.data.cache.digests import REMEMBERED_BYTES, digest
from crlflow.data.cache.leases import lease
from crlflow.data.cache.store import Ref, build

KEY = "0123456789abcdef" * 2
RELEASED = [f"stores/ingest-{KEY}.zarr/zarr.json", f"results/{KEY}/genes.csv", f"digests/{KEY}"]
RELEASED += [
    "publish.lock",
    "prefect/prefect.db",
    "prefect/prefect.db-wal",
    f"leases/{KEY}.lease/screen.h5ad",
]


@dataclass(frozen=True)
class Record:
    number: int = 1


@pytest.fixture(autouse=True)
def generous_umask():
    before = os.umask(0o002)
    yield
    os.umask(before)


def fill(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


def exposed(folder):
    """The files that the group or others can get at."""
    if not folder.stat().st_mode & 0o077:
        return set()
    return set().union(*map(exposed, folder.iterdir())) if folder.is_dir() else {folder}


def use(cache):
    build(Ref(cache, "fit", KEY), lambda draft: Record())


def test_a_new_cache_is_private_and_the_folders_above_it_are_as_usual(tmp_path):
    use(tmp_path / "project" / "cache")
    assert (tmp_path / "project" / "cache").stat().st_mode & 0o777 == 0o700
    assert (tmp_path / "project").stat().st_mode & 0o777 == 0o775


@pytest.mark.parametrize("own", [[], ["notes.txt", "stores/a.txt", "results/k562/a.csv", "prefect/flow.py"]])
def test_an_open_cache_is_closed_but_for_the_users_own_files(tmp_path, own):
    cache = tmp_path / "cache"
    fill(cache, RELEASED + own)
    use(cache)
    assert exposed(cache) == {cache / name for name in own}
    assert cache.stat().st_mode & 0o777 == 0o775


def test_a_linked_folder_keeps_its_permissions_and_its_stores_are_private(tmp_path):
    fill(tmp_path / "scratch", RELEASED[:1])
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache" / "stores").symlink_to(stores := tmp_path / "scratch" / "stores")
    use(tmp_path / "cache")
    assert stores.stat().st_mode & 0o777 == 0o775
    assert not exposed(stores)


@pytest.mark.skipif(sys.platform != "linux", reason="only there does XDG_CACHE_HOME move the default cache")
def test_the_default_cache_is_closed_whole(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    fill(cache := platformdirs.user_cache_path("crlflow"), RELEASED)
    with lease(cache):
        assert cache.stat().st_mode & 0o777 == 0o700


def test_a_cache_that_begins_with_a_digest_is_private(tmp_path):
    (tmp_path / "screen.csv").write_bytes(bytes(REMEMBERED_BYTES))
    digest(tmp_path / "screen.csv", tmp_path / "cache")
    assert len(list(tmp_path.glob("cache/digests/*"))) == 1
    assert (tmp_path / "cache").stat().st_mode & 0o777 == 0o700
