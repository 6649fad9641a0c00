"""`crlflow bench speed`: time and memory beside scanpy and crispyx, and how they grow to a million cells.

Every contender is a new process with an empty cache, timed from its start to its exit. No timing is cached,
since only times of one run can be compared.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import astuple, dataclass, replace
from importlib import metadata, util
from pathlib import Path

import h5py
import psutil
from anndata.io import read_elem

from crlflow.api.result import Result
from crlflow.bench.runner import FIRST_SEED, Bench, Figures
from crlflow.bench.speed_data import Shape, write_busy_screen, write_screen

# Perturbations, the active among them, cells of each, controls and genes.
BESIDE = {"quick": Shape(10, 8, 200, 1000, 1000), "default": Shape(45, 32, 2000, 10_000, 20_000)}
# Each is set beside the one that has ten times as many. A million cells of 20,000 genes are a file of 21 GB.
GROWTH = {
    "ten times the cells": {
        "quick": (Shape(10, 8, 200, 1000, 400), Shape(10, 8, 2000, 10_000, 400)),
        "default": (Shape(45, 32, 2000, 10_000, 5000), Shape(45, 32, 20_000, 100_000, 5000)),
        "full": (Shape(45, 32, 2000, 10_000, 20_000), Shape(45, 32, 20_000, 100_000, 20_000)),
    },
    "ten times the perturbations": {
        "quick": (Shape(20, 8, 100, 1000, 400), Shape(200, 80, 100, 1000, 400)),
        "default": (Shape(1000, 250, 100, 4000, 8000), Shape(10_000, 2500, 100, 40_000, 8000)),
    },
}
SCREENS = {"programs": write_screen, "busy": write_busy_screen}
# A contender's time is its best, after a small screen has paid for what it compiles and keeps.
ROUNDS = {"quick": 1, "default": 1, "full": 4}
# Memory grows by 40 MB at most between two looks. Listing the processes costs more, and is done less often.
LOOK_SECONDS, LOOKS_A_LISTING = 0.02, 10

READ = """
import sys
buffer = bytearray(2**24)
with open(sys.argv[1], "rb", buffering=0) as file:
    while file.readinto(buffer):
        pass
"""
SCANPY = """
import sys
import scanpy as sc
data = sc.read_h5ad(sys.argv[1])
sc.pp.normalize_total(data)
sc.pp.log1p(data)
sc.pp.highly_variable_genes(data, n_top_genes=2000)
sc.pp.pca(data, n_comps=50)
"""
CRISPYX = """
import sys
import crispyx as cx
logged = f"{sys.argv[2]}/logged.h5ad"
cx.pp.normalize_total_log1p(sys.argv[1], logged)
cx.pp.highly_variable_genes(logged, flavor="mean_dispersion", n_top_genes=2000, cell_mask=None)
cx.pp.pca(logged, n_comps=50)
"""
PEERS = {"scanpy": SCANPY, "crispyx": CRISPYX}
PREPROCESS = """
import sys
from crlflow.pipeline import compute
from crlflow.settings.job import Settings
compute(Settings(inputs=[sys.argv[1]], cache=sys.argv[2], no_track=True), until="preprocess")
"""
COMMAND_LINE = "from crlflow.cli.commands import main; main()"


@dataclass(frozen=True)
class Cost:
    """wall, cpu: in seconds. memory: the peak of the summed resident sizes, in GB."""

    wall: float
    cpu: float
    memory: float


@dataclass(frozen=True)
class _Analysis:
    cost: Cost
    stages: dict[str, float]  # seconds
    found: Figures  # columns that say whether the answer was right


@dataclass(frozen=True)
class _Track:
    """Where the contenders run. folder: holds the screens, which are kept. compiled: Numba's cache."""

    folder: Path
    compiled: Path

    def screen(self, shape: Shape, kind: str = "programs") -> Path:
        path = self.folder / f"speed-{kind}-{'-'.join(map(str, astuple(shape)))}.h5ad"
        if not path.exists():
            SCREENS[kind](path, shape, FIRST_SEED)
        return path

    def python(self, script: str, *arguments: object) -> Cost:
        environment = os.environ | {"NUMBA_CACHE_DIR": str(self.compiled)}
        return measure([sys.executable, "-c", script, *arguments], environment)

    def warm(self, path: Path) -> Path:
        """The file, just read, so that every contender finds it in the page cache."""
        self.python(READ, path)
        return path

    def script(self, script: str, path: Path) -> Cost:
        with tempfile.TemporaryDirectory(dir=self.folder) as cache:
            return self.python(script, self.warm(path), cache)

    def analyse(self, path: Path, *flags: str) -> _Analysis:
        with tempfile.TemporaryDirectory(dir=self.folder) as scratch:
            out, cache = Path(scratch, "results"), Path(scratch, "cache")
            cost = self.python(COMMAND_LINE, "run", self.warm(path), "--out", out, "--cache", cache, *flags)
            result = Result(out)
            stages = {stage["name"]: stage["seconds"] for stage in result.summary["stages"]}
            return _Analysis(cost, stages, _found(path, result))


def run(bench: Bench) -> None:
    folder = bench.path or bench.tables.path.parent
    with tempfile.TemporaryDirectory() as compiled:
        track = _Track(folder, Path(compiled))
        if bench.wants("help"):
            cost = min((track.python(COMMAND_LINE, "--help") for _ in range(3)), key=lambda each: each.wall)
            bench.note(f"`crlflow --help` answers in {cost.wall:.2f} s (best of three; the target is 0.3 s).")
        peers = {name: script for name, script in PEERS.items() if util.find_spec(name)}
        if bench.size != "quick":
            small = track.screen(replace(BESIDE["default"], cells=250, controls=2500))
            for script in (*peers.values(), PREPROCESS):
                track.script(script, small)
        for kind in SCREENS:
            if bench.wants(f"scanpy and tracking, {kind}"):
                _beside_peers(bench, track, peers, kind)
        if missing := sorted(PEERS.keys() - peers.keys()):
            bench.note(f"`pip install {' '.join(missing)}` adds the missing ratios.")
        for name, shapes in GROWTH.items():
            if bench.wants(name):
                _growth(bench, track, name, shapes.get(bench.size, shapes["default"]))


def _beside_peers(bench: Bench, track: _Track, peers: Mapping[str, str], kind: str) -> None:
    shape = BESIDE.get(bench.size, BESIDE["default"])
    path, scripts = track.screen(shape, kind), {"read": READ, **peers, "ours": PREPROCESS}
    rounds = [
        {name: track.script(script, path) for name, script in scripts.items()}
        for _ in range(ROUNDS[bench.size])
    ]
    best = {name: min((each[name] for each in rounds), key=lambda cost: cost.wall) for name in scripts}
    whole, tracked = track.analyse(path, "--no-track"), track.analyse(path)
    rows = {
        "One plain read of the file": (best["read"], ""),
        **{f"{name} {metadata.version(name)}": (best[name], "") for name in peers},
        "ingest and preprocess": (best["ours"], "1/4 of scanpy's time, 1/3 of crispyx's"),
        "The whole analysis, --no-track": (whole.cost, "1.25 of scanpy's time"),
        "The whole analysis, tracked": (tracked.cost, ""),
    }
    bench.table(
        f"The screen '{kind}': {_described(path, shape)}",
        [
            {"Job": job, **_columns(cost)}
            | {f"Time over {name}'s": cost.wall / best[name].wall for name in peers}
            | {"Target": target}
            for job, (cost, target) in rows.items()
        ],
    )
    bench.table("Seconds in each stage, and what was found", [whole.stages | whole.found])
    bench.note(
        f"Tracking, with a new Prefect database, adds {tracked.cost.wall - whole.cost.wall:.1f} s and "
        f"{tracked.cost.memory - whole.cost.memory:.2f} GB."
    )


def _growth(bench: Bench, track: _Track, name: str, shapes: Sequence[Shape]) -> None:
    paths = [track.screen(shape) for shape in shapes]
    runs = [track.analyse(path, "--no-track") for path in paths]
    rows = [
        {
            "Screen": _described(path, shape),
            "Perturbations": f"{shape.perturbations:,}",
            **_columns(each.cost),
        }
        | {"Time over the first": each.cost.wall / runs[0].cost.wall, **each.found}
        for shape, path, each in zip(shapes, paths, runs, strict=True)
    ]
    bench.table(f"Growth to {name}, untracked: the targets are 12 times the time, and 6 GB", rows)
    bench.table("Seconds in each stage", [each.stages for each in runs])


def _described(path: Path, shape: Shape) -> str:
    with h5py.File(path) as file:
        stored = len(file["X/data"]) / shape.n_cells
    size = path.stat().st_size / 1e9
    return f"{shape.n_cells:,} x {shape.genes:,}, {stored:,.0f} values a cell, {size:.1f} GB"


def _columns(cost: Cost) -> dict[str, str]:
    return {"Seconds": f"{cost.wall:.1f}", "CPU seconds": f"{cost.cpu:.1f}", "Peak GB": f"{cost.memory:.2f}"}


def _found(path: Path, result: Result) -> Figures:
    """The calls against the planted truth, to show that the work was done."""
    with h5py.File(path) as file:
        truth = read_elem(file["uns/perturbations"])["program"]
    table = result.perturbations
    planted = truth[table["perturbation"]].to_numpy() >= 0
    called = table["program"].notna().to_numpy()
    return {
        "Active ones found": f"{(called & planted).sum():,} of {planted.sum():,}",
        "Inert ones called": f"{(called & ~planted).sum():,} of {(~planted).sum():,}",
        "Programs": f"{table['program'].nunique()} of {truth.max() + 1}",
        "Edges": len(result.edges),
    }


def measure(command: Sequence[object], environment: Mapping[str, str] | None = None) -> Cost:
    """Run the command to its end. Pages that its processes share are counted in each of them."""
    cpu: dict[int, float] = {}
    peak, looks, start = 0, 0, time.perf_counter()
    with (
        tempfile.TemporaryFile() as output,
        subprocess.Popen(list(map(str, command)), stdout=output, stderr=output, env=environment) as child,
    ):
        family = [psutil.Process(child.pid)]
        while child.poll() is None:
            resident, looks = 0, looks + 1
            if looks % LOOKS_A_LISTING == 0:
                family[1:] = family[0].children(recursive=True)
            for process in family:
                with suppress(psutil.NoSuchProcess), process.oneshot():
                    resident += process.memory_info().rss
                    cpu[process.pid] = sum(process.cpu_times()[:2])
            peak = max(peak, resident)
            time.sleep(LOOK_SECONDS)
        wall = time.perf_counter() - start
        if child.returncode:
            output.seek(0)
            said = output.read().decode(errors="replace")
            raise ChildProcessError(f"A timed command ended with status {child.returncode}:\n{said[-2000:]}")
    return Cost(wall, sum(cpu.values()), peak / 1e9)
