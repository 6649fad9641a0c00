"""`crlflow cache`. Pruning beside a real run is among the tests of faults."""

import os
import shutil
import time
from dataclasses import dataclass

import numpy as np
import pytest
from typer.testing import CliRunner

from crl_core.errors import InputError
from crlflow.cli.commands import application
from crlflow.data.cache import leases, upkeep
from crlflow.data.cache.store import MANIFEST, Ref, build
from crlflow.data.results.outputs import publish

DAY = 86_400
KEY = "0123456789abcdef" * 2


@dataclass(frozen=True)
class Record:
    values: np.ndarray


def aged(path, seconds):
    os.utime(path, (time.time() - seconds,) * 2)


def written(path, text="mine"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def store(cache, stage, days=0):
    ref = Ref(cache, stage, KEY)
    build(ref, lambda draft: Record(np.random.default_rng(0).random(1000)))
    aged(ref.path, days * DAY)
    return ref


def command(cache, *words):
    words = ["cache", *words, "--cache", str(cache)]
    done = CliRunner().invoke(application(words), words, catch_exceptions=False)
    return done.exit_code, done.stdout


def test_age_is_the_last_use_and_the_least_recently_used_go_first(tmp_path):
    old, reused, young = (
        store(tmp_path, "old", 40),
        store(tmp_path, "reused", 50),
        store(tmp_path, "young", 2),
    )
    assert reused.claim()
    listed = [line.split("/")[1].split("-")[0] for line in command(tmp_path)[1].splitlines()[:-1]]
    assert listed == ["old", "young", "reused"]
    assert old.path.name in command(tmp_path, "prune", "--older-than", "30d", "--dry-run")[1]
    command(tmp_path, "verify")
    command(tmp_path, "prune")
    assert old.exists()
    command(tmp_path, "prune", "--older-than", "30")
    assert (old.exists(), young.exists()) == (False, True)
    command(tmp_path, "prune", "--max-size", "12kB")
    assert list(tmp_path.glob("stores/*")) == [reused.path]


@pytest.mark.parametrize("words", [["--older-than", "3m"], ["--older-than", "-1"], ["--max-size", "50"]])
def test_an_unclear_limit_removes_nothing(tmp_path, words):
    ref = store(tmp_path, "old", 400)
    with pytest.raises(InputError, match=words[0]):
        command(tmp_path, "prune", *words)
    assert ref.exists()


def test_only_its_own_is_removed(tmp_path):
    cache, elsewhere = tmp_path / "cache", store(tmp_path / "elsewhere", "fit")
    (store(cache, "unlisted").path / MANIFEST).unlink()
    written(cache / "stores" / f"fit-{KEY}.checkpoints" / "step")
    written(cache / "stores" / f"fit-{KEY}.draft-{KEY}" / "chunk")
    written(cache / "digests" / KEY, KEY)
    publish(cache / "results" / KEY, [written(tmp_path / "edges.csv")], {"key": KEY, "stages": []})
    publish(cache / "results" / "paper", [tmp_path / "edges.csv"], {"key": KEY, "stages": []})
    linked = store(cache, "linked")
    shutil.rmtree(linked.path / "packed")
    (linked.path / "packed").symlink_to(elsewhere.path / "a0")
    (cache / "stores" / elsewhere.path.name).symlink_to(elsewhere.path)
    names = [
        "notes.txt",
        "stores/mine.zarr/zarr.json",
        f"stores/mine-{KEY}.zarr/zarr.json",
        "leases/flat.lease",
    ]
    names += [f"digests/{KEY[::-1]}", f"results/{KEY}/notes.txt", "input-20240101/screen.h5ad", "prefect/db"]
    theirs = [written(cache / name) for name in names] + [written(store(cache, "noted").path / "notes.txt")]
    theirs += [*cache.glob("results/paper/*"), cache / "publish.lock"]

    assert command(cache, "prune", "--max-size", "0")[0] == 0
    assert {path for path in cache.rglob("*") if path.is_file()} == set(theirs)
    assert elsewhere.exists()
    assert (cache / "stores" / elsewhere.path.name).is_symlink()


def test_a_run_on_another_host_is_alive_until_it_falls_silent(tmp_path):
    unused, used = store(tmp_path, "unused", 3), store(tmp_path, "used", 1)
    holder = written(leases.lease_folder(tmp_path, KEY) / leases.HOLDER, "another-host")
    draft = written(tmp_path / "stores" / f"fit-{KEY}.draft-{KEY}" / "chunk")
    aged(holder, 2 * DAY)
    assert "Kept 1 entry" in command(tmp_path, "prune", "--max-size", "0")[1]
    assert (unused.exists(), used.exists(), draft.exists()) == (False, True, True)
    aged(holder.parent, leases.SILENT_SECONDS + 1)
    command(tmp_path, "prune", "--max-size", "0")
    assert not upkeep.entries(tmp_path)


def test_a_lease_keeps_beating(tmp_path, monkeypatch):
    monkeypatch.setattr(leases, "BEAT_SECONDS", 0.01)
    with leases.lease(tmp_path) as folder:
        aged(folder, DAY)
        for _ in range(1000):
            if time.time() - folder.stat().st_mtime < 60:
                return
            time.sleep(0.01)
    pytest.fail("the lease was never touched")


def test_verify_finds_a_flipped_bit_that_left_size_and_time_alone(tmp_path):
    sound, rotten = store(tmp_path, "sound"), store(tmp_path, "rotten")
    chunk = rotten.path / "packed" / "c" / "0"
    content, before = bytearray(chunk.read_bytes()), chunk.stat()
    content[500] ^= 1
    chunk.write_bytes(content)
    os.utime(chunk, ns=(before.st_atime_ns, before.st_mtime_ns))
    status, printed = command(tmp_path, "verify")
    assert status == 1
    assert f"{rotten.path.name}: the content of packed/c/0" in printed
    assert command(tmp_path, "verify", "--remove")[0] == 0
    assert list(tmp_path.glob("stores/*")) == [sound.path]
