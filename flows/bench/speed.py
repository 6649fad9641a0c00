"""`crlflow bench speed`: time and memory beside scanpy, and how they grow to a million cells.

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
from dataclasses import astuple, dataclass
from importlib import metadata, util
from pathlib import Path

import h5py
import psutil
from anndata.io import read_elem

from crlflow.api.result import Result
from crlflow.bench.runner import FIRST_SEED, Bench, Figures
from crlflow.bench.speed_data import Shape, write_screen

# Perturbations, the active among them, cells of each, and controls. The first screen is also scanpy's.
DESIGNS = {
    "quick": ((10, 8, 200, 1000), (40, 8, 500, 4000), (200, 40, 100, 4000)),
    "default": ((45, 32, 2000, 10_000), (2000, 500, 500, 40_000), (10_000, 2500, 100, 40_000)),
}
# Genes beside scanpy, and in the rows on growth. A million cells of 20,000 genes are a file of 21 GB.
GENES = {"quick": (1000, 400), "default": (20_000, 5000), "full": (20_000, 20_000)}
# The first round pays for what a contender compiles and keeps. The ratios are those of the last.
ROUNDS = {"quick": 1, "default": 2, "full": 4}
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

    def screen(self, shape: Shape) -> Path:
        path = self.folder / f"speed-{'-'.join(map(str, astuple(shape)))}.h5ad"
        if not path.exists():
            write_screen(path, shape, FIRST_SEED)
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
    designs, (genes, fewer) = DESIGNS.get(bench.size, DESIGNS["default"]), GENES[bench.size]
    with tempfile.TemporaryDirectory() as compiled:
        track = _Track(folder, Path(compiled))
        if bench.wants("help"):
            cost = min((track.python(COMMAND_LINE, "--help") for _ in range(3)), key=lambda each: each.wall)
            bench.note(f"`crlflow --help` answers in {cost.wall:.2f} s (best of three; the target is 0.3 s).")
        if bench.wants("scanpy and tracking"):
            _beside_scanpy(bench, track, Shape(*designs[0], genes))
        rows = zip(("million cells", "many perturbations"), designs[1:], strict=True)
        if larger := [design for row, design in rows if bench.wants(row)]:
            _growth(bench, track, [Shape(*design, fewer) for design in (designs[0], *larger)])


def _beside_scanpy(bench: Bench, track: _Track, shape: Shape) -> None:
    path, has_scanpy = track.screen(shape), util.find_spec("scanpy") is not None
    rounds = [
        (
            track.script(READ, path),
            track.script(SCANPY, path) if has_scanpy else None,
            track.script(PREPROCESS, path),
        )
        for _ in range(ROUNDS[bench.size])
    ]
    read, scanpy, ours = rounds[-1]
    whole, tracked = track.analyse(path, "--no-track"), track.analyse(path)
    name = f"scanpy {metadata.version('scanpy')}" if has_scanpy else "scanpy"
    rows = {
        "One plain read of the file": (read, ""),
        f"{name}, in memory": (scanpy, ""),
        "ingest and preprocess": (ours, "1/3 of both"),
        "The whole analysis, --no-track": (whole.cost, "4 times the time"),
        "The whole analysis, tracked": (tracked.cost, "4 times the time"),
    }
    for number, (_, theirs, earlier) in enumerate(rounds[:-1], 1):
        rows |= {
            f"{name}, round {number}": (theirs, ""),
            f"ingest and preprocess, round {number}": (earlier, ""),
        }
    bench.table(
        f"Beside scanpy: {_described(path, shape)}",
        [
            {"Job": job, **_columns(cost), **_ratios(cost, scanpy, "scanpy's"), "Target": target}
            for job, (cost, target) in rows.items()
            if cost
        ],
    )
    if not has_scanpy:
        bench.note("scanpy is not installed, so there are no ratios. `pip install scanpy` adds them.")
    bench.note(
        f"Tracking, with a new Prefect database and worker processes in place of threads, adds "
        f"{tracked.cost.wall - whole.cost.wall:.1f} s and {tracked.cost.memory - whole.cost.memory:.2f} GB."
    )


def _growth(bench: Bench, track: _Track, shapes: list[Shape]) -> None:
    """The first screen is the measure of the others, and so must not be the one that pays for compiling."""
    paths = [track.screen(shape) for shape in shapes]
    track.script(PREPROCESS, paths[0])
    runs = [track.analyse(path, "--no-track") for path in paths]
    rows, stages = [], []
    for shape, path, each in zip(shapes, paths, runs, strict=True):
        screen = {"Screen": _described(path, shape), "Perturbations": f"{shape.perturbations:,}"}
        rows.append(screen | _columns(each.cost) | _ratios(each.cost, runs[0].cost, "the first") | each.found)
        stages.append({"Perturbations": screen["Perturbations"], **each.stages})
    bench.table(
        "Growth, untracked: with 2,000 perturbations the targets are 12 times the time and 4 GB", rows
    )
    bench.table("Seconds in each stage", stages)


def _described(path: Path, shape: Shape) -> str:
    with h5py.File(path) as file:
        stored = len(file["X/data"]) / shape.n_cells
    size = path.stat().st_size / 1e9
    return f"{shape.n_cells:,} x {shape.genes:,}, {stored:,.0f} values a cell, {size:.1f} GB"


def _columns(cost: Cost) -> dict[str, str]:
    return {"Seconds": f"{cost.wall:.1f}", "CPU seconds": f"{cost.cpu:.1f}", "Peak GB": f"{cost.memory:.2f}"}


def _ratios(cost: Cost, base: Cost | None, name: str) -> dict[str, float]:
    if base is None:
        return {}
    return {f"Time over {name}": cost.wall / base.wall, f"Memory over {name}": cost.memory / base.memory}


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
