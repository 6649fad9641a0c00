"""The command under every fault, alone and on a cluster, with real processes.

Most tests start from a copy of one finished run's cache, less the stage that they are about.
"""

import json
import os
import shutil
import signal
import socket
from functools import partial
from itertools import count
from pathlib import Path

import fault_rig as rig
import h5py
import pytest
from fault_rig import STAGES
from forks import Child, eventually, fails, has_ended, succeeds, warmed

import crlflow
from crlflow.data.cache.store import CHECKSUMS
from crlflow.settings.running import Running

USUAL = ["--cache", "cache", "--no-track", "--no-umap", "--workers", 1]
# One path that leads each process to its own folder, as /tmp does on each node of a cluster.
UNSHARED = Path("/proc/self/cwd")


class Lab:
    """A folder with a screen, a cache and results, and the processes that were started in it."""

    def __init__(self, home):
        self.home, self.children, self.numbers = home, [], count()
        self.screen, self.cache, self.out = home / "screen.h5ad", home / "cache", home / "out"

    def start(self, target, *faults, home=None):
        log = self.home / f"{next(self.numbers)}.log"
        self.children.append(Child(log, home or self.home, target, faults))
        return self.children[-1]

    def run(self, *flags, faults=(), processes=False, screen="screen.h5ad"):
        words = ["run", screen, "--out", "out", *USUAL, *flags]
        return self.start(partial(rig.command, *words, processes=processes), *faults)

    def gate(self, stage, after=False):
        return rig.Gate(self.home / f"gate-{next(self.numbers)}", stage, after)

    def scheduler(self):
        file = self.home / "address"
        child = self.start(partial(rig.scheduler, file))
        return child, eventually(lambda: file.exists() and file.read_text())

    def worker(self, address, name, *faults, home=None, **options):
        child = self.start(
            partial(rig.worker, address, name, self.home / name, **options), *faults, home=home
        )
        eventually((self.home / name).exists)
        return child

    def store(self, stage):
        return next(self.cache.glob(f"stores/{stage}-*.zarr"), None)

    def forget(self, *stages):
        for stage in stages:
            shutil.rmtree(self.store(stage))

    def content(self, stage):
        return json.loads((self.store(stage) / CHECKSUMS).read_bytes())

    def tables(self):
        return {table.name: table.read_bytes() for table in self.out.glob("*.csv")}

    def computed(self):
        return [stage["name"] for stage in crlflow.Result(self.out).summary["stages"] if not stage["cached"]]

    def close(self):
        for child in self.children:
            child.end()


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    lab = Lab(tmp_path_factory.mktemp("reference"))
    with warmed(rig):
        succeeds(lab.start(partial(rig.write_screen, lab.screen)))
        succeeds(lab.run())
        yield lab


@pytest.fixture
def lab(reference, tmp_path):
    lab = Lab(shutil.copytree(reference.home, tmp_path / "a lab"))
    yield lab
    lab.close()


def chunk(store):
    return max(store.glob("values/c/*/*"), key=lambda file: file.stat().st_size)


def alter(screen):
    """Other counts in the same file, of the same size."""
    with h5py.File(screen, "r+") as file:
        values = file["X"] if isinstance(file["X"], h5py.Dataset) else file["X/data"]
        values[:50] += 5


def test_a_run_killed_in_every_stage_in_turn_gives_the_same_results(lab, reference):
    shutil.rmtree(lab.cache)
    shutil.rmtree(lab.out)
    for number, stage in enumerate(STAGES):
        gate = lab.gate(stage, after=stage in ("preprocess", "factors"))
        child = lab.run(faults=[gate])
        os.kill(*gate.held(), signal.SIGKILL)
        assert child.wait()[1].count("cached") == max(number - 1, 0)
        assert lab.store(stage) is None
    succeeds(lab.run())
    assert lab.computed() == ["report"]
    assert lab.tables() == reference.tables()
    assert not list(lab.cache.glob("stores/*.draft-*"))


@pytest.mark.parametrize("first", [True, False])
def test_a_run_killed_while_it_swaps_its_results_in_is_no_result_yet(lab, reference, first):
    if first:
        shutil.rmtree(lab.out)
    assert lab.run(faults=[rig.killed_while_swapping]).wait()[0] == -signal.SIGKILL
    with pytest.raises(crlflow.InputError, match="no finished run"):
        crlflow.Result(lab.out)
    succeeds(lab.run())
    assert sorted(path.name for path in lab.out.iterdir()) == sorted(p.name for p in reference.out.iterdir())


@pytest.mark.parametrize(
    ("send", "number", "status"),
    [(os.killpg, signal.SIGINT, 130), (os.kill, signal.SIGTERM, 143), (os.kill, signal.SIGKILL, -9)],
)
def test_no_child_outlives_a_signal(lab, send, number, status):
    lab.forget("preprocess")
    gate = lab.gate("preprocess")
    child = lab.run("--workers", 2, faults=[gate], processes=True)
    (busy,), family = gate.held(), child.family()
    assert busy in [member.pid for member in family]
    send(child.pid, number)
    fails(child, status, "preprocess" if status < 0 else "Interrupted")
    eventually(lambda: all(map(has_ended, family)))


def test_a_stage_whose_worker_dies_is_done_again(lab, reference):
    lab.forget("preprocess")
    gate = lab.gate("preprocess", after=True)
    child = lab.run(faults=[gate], processes=True)
    os.kill(*gate.held(), signal.SIGKILL)
    gate.open()
    succeeds(child)
    assert lab.content("preprocess") == reference.content("preprocess")


def test_an_item_whose_worker_dies_is_done_again(lab):
    running = Running(cache=lab.cache, workers=2, no_track=True)
    printed = succeeds(lab.start(partial(rig.print_squares, running, lab.home / "died")))
    assert (lab.home / "died").exists()
    assert json.loads(printed) == [0, 1, 4, 9, 16, 25]


def test_a_stage_that_kills_every_worker_is_named_and_spares_the_next_screen(lab, reference):
    lab.forget("programs")
    alter(shutil.copy(lab.screen, lab.home / "deadly.h5ad"))
    (lab.home / "sheet.csv").write_text("name,input\ndeadly,deadly.h5ad\nout,screen.h5ad\n")
    batch = partial(rig.command, "batch", "sheet.csv", "--out", ".", "--settle", 0, *USUAL)
    fails(lab.start(batch, partial(rig.deadly, "ingest")), 1, "tried 'ingest' died")
    outcomes = json.loads((lab.home / "index.json").read_bytes())["screens"]
    assert [screen["status"] for screen in outcomes] == ["failed", "done"]
    assert lab.computed() == ["programs"]
    assert lab.content("programs") == reference.content("programs")


def test_two_runs_compute_one_stage_at_once(lab, reference):
    lab.forget("preprocess", "programs")
    gate = lab.gate("preprocess", after=True)
    both = [lab.run(faults=[gate]) for _ in range(2)]
    gate.held(2)
    gate.open()
    for child in both:
        succeeds(child)
    assert lab.tables() == reference.tables()
    assert lab.content("programs") == reference.content("programs")
    assert len(list(lab.cache.glob("stores/*"))) == len(STAGES)


def test_pruning_spares_a_live_run_and_clears_up_after_a_killed_one(lab):
    lab.forget("programs")
    gate = lab.gate("programs")
    child = lab.run(faults=[gate])
    gate.held()
    os.kill(child.pid, signal.SIGSTOP)
    prune = partial(rig.command, "cache", "prune", "--cache", "cache", "--max-size", 0)
    succeeds(lab.start(prune))
    kept = sorted(path.name.partition("-")[0] for path in lab.cache.glob("stores/*"))
    assert kept == sorted(STAGES[: STAGES.index("programs") + 1])
    child.end()
    succeeds(lab.start(prune))
    assert not list(lab.cache.glob("*/*"))


DAMAGE = pytest.mark.parametrize("damage", [os.unlink, lambda path: os.truncate(path, 100)])


@DAMAGE
def test_a_chunk_damaged_between_runs_is_made_again(lab, reference, damage):
    damage(chunk(lab.store("preprocess")))
    succeeds(lab.run())
    assert lab.computed() == ["preprocess"]
    assert lab.content("preprocess") == reference.content("preprocess")


@DAMAGE
def test_a_chunk_damaged_during_a_run_spoils_no_later_stage(lab, damage):
    lab.forget("effects")
    gate = lab.gate("effects")
    child = lab.run(faults=[gate])
    gate.held()
    damage(chunk(lab.store("preprocess")))
    gate.open()
    fails(child, 1, "'preprocess' in")
    assert lab.store("effects") is None


def test_a_result_file_truncated_during_a_run_is_not_published(lab, reference):
    lab.forget("report")
    gate = lab.gate("report", after=True)
    child = lab.run(faults=[gate])
    gate.held()
    os.truncate(lab.store("extrapolate") / "files" / "model.zarr.zip", 100)
    gate.open()
    fails(child, 1, "'extrapolate' in")
    assert (lab.out / "model.zarr.zip").read_bytes() == (reference.out / "model.zarr.zip").read_bytes()


def test_an_input_replaced_between_runs_is_read_again(lab):
    before = lab.screen.stat()
    alter(lab.screen)
    os.utime(lab.screen, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert "cached" not in lab.run(faults=[partial(rig.deadly, "preprocess")]).wait()[1]
    assert len(list(lab.cache.glob("stores/ingest-*.zarr"))) == 2


@pytest.mark.parametrize(("held", "stage"), [("ingest", "ingest"), ("programs", "extrapolate")])
def test_an_input_replaced_during_a_run_leaves_no_store(lab, held, stage):
    lab.forget(*{held, stage})
    gate = lab.gate(held)
    child = lab.run(faults=[gate])
    gate.held()
    alter(shutil.copy(lab.screen, lab.home / "new"))
    (lab.home / "new").replace(lab.screen)
    gate.open()
    fails(child, 2, "screen.h5ad changed")
    assert lab.store(stage) is None


@pytest.mark.parametrize(("missing", "flag"), [(["preprocess"], "--cache"), ([], "--out")])
def test_a_full_disk_is_named_and_earlier_results_survive(lab, missing, flag):
    lab.forget(*missing)
    before = {path: path.read_bytes() for path in lab.out.iterdir()}
    fails(lab.run(faults=[partial(rig.files_limited, 10_000)]), 1, f"choose another {flag}")
    assert {path: path.read_bytes() for path in lab.out.iterdir()} == before
    assert len(list(lab.cache.glob("stores/*"))) == len(STAGES) - len(missing)


def test_an_existing_cluster_gives_the_same_stores_and_says_that_it_has_no_gpu(lab, reference, tmp_path):
    lab.forget("ingest", "preprocess", "effects", "extrapolate")
    _, address = lab.scheduler()
    for name in ("one", "two"):
        lab.worker(address, name, home=tmp_path)
    fails(lab.run("--scheduler", address, "--device", "cuda"), 2, "needs a worker with a GPU")
    assert lab.store("ingest") is None
    printed = succeeds(lab.run("--scheduler", address, faults=[partial(rig.deadly, "ingest")]))
    assert printed.count("use the CPU") == 1
    for stage in ("ingest", "preprocess", "effects"):
        assert lab.content(stage) == reference.content(stage)


def test_ctrl_c_stops_the_stage_on_an_existing_cluster_and_leaves_the_cluster(lab):
    lab.forget("extrapolate")
    gate, (_, address) = lab.gate("extrapolate"), lab.scheduler()
    lab.worker(address, "only", gate)
    child = lab.run("--scheduler", address)
    gate.held()
    os.kill(child.pid, signal.SIGINT)
    fails(child, 130, "Interrupted")
    eventually(lambda: not list(lab.cache.glob("stores/extrapolate-*")))
    gate.open()
    succeeds(lab.run("--scheduler", address))


def test_neural_work_goes_to_the_gpu_worker(lab):
    _, address = lab.scheduler()
    lab.worker(address, "plain")
    lab.worker(address, "gpu", resources={"GPU": 1})
    running = Running(scheduler=address, cache=lab.cache, no_track=True)
    neural, mixed = json.loads(succeeds(lab.start(partial(rig.print_placements, running))))
    assert neural == ["gpu", "auto", ["gpu"]]
    assert mixed[0] == "gpu"
    assert "plain" in mixed[2]


@pytest.mark.skipif(not UNSHARED.exists(), reason="needs Linux's /proc")
def test_a_worker_that_sees_other_files_is_refused(lab, reference, tmp_path):
    lab.forget("ingest")
    _, address = lab.scheduler()
    node = shutil.copytree(reference.home, tmp_path / "node")
    alter(node / "screen.h5ad")
    lab.worker(address, "apart", home=node)
    fails(lab.run("--scheduler", address, "--cache", UNSHARED / "cache"), 2, "does not share the cache")
    fails(lab.run("--scheduler", address, screen=UNSHARED / "screen.h5ad"), 2, "does not see")
    assert lab.store("ingest") is None


def test_a_worker_with_other_source_is_refused_even_if_it_joins_late(lab):
    lab.forget("ingest")
    _, address = lab.scheduler()
    gate = lab.gate("ingest")
    first, child = lab.worker(address, "first", gate), lab.run("--scheduler", address)
    gate.held()
    lab.worker(address, "stale", rig.other_source)
    first.end()
    fails(child, 2, "has crlflow's source")
    fails(lab.run("--scheduler", address), 2, "has crlflow's source")
    assert lab.store("ingest") is None


def test_a_scheduler_that_is_down_or_has_no_workers_is_named(lab):
    lab.forget("extrapolate")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        fails(lab.run("--scheduler", address, faults=[rig.hasty]), 2, "Cannot reach a Dask scheduler")
        closed.listen()
        fails(lab.run("--scheduler", address, faults=[rig.hasty]), 2, "no answer")
    fails(lab.run("--scheduler", "ftp://127.0.0.1"), 2, "unknown address scheme")
    _, address = lab.scheduler()
    fails(lab.run("--scheduler", address, faults=[rig.impatient]), 1, "has had no worker")
    lab.worker(address, "paused", memory_limit="1MB")
    fails(lab.run("--scheduler", address, faults=[rig.impatient]), 1, "has had no worker")


@pytest.mark.parametrize(
    ("victim", "number", "words"),
    [
        ("scheduler", signal.SIGKILL, "stopped answering"),
        ("scheduler", signal.SIGSTOP, "stopped answering"),
        ("worker", signal.SIGKILL, "has had no worker"),
    ],
)
def test_a_cluster_that_vanishes_in_mid_run_is_named(lab, victim, number, words):
    lab.forget("extrapolate")
    gate, (scheduler, address) = lab.gate("extrapolate"), lab.scheduler()
    worker = lab.worker(address, "only", gate)
    child = lab.run("--scheduler", address, faults=[rig.impatient])
    gate.held()
    os.kill({"scheduler": scheduler, "worker": worker}[victim].pid, number)
    fails(child, 1, words)
