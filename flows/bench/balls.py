"""`crlflow bench balls`: GSCALE-I on pictures, as published and by default, beside the paper's figures."""

import time
from dataclasses import asdict, dataclass
from typing import Any, Literal

import numpy as np

from crl_core.fits import FitOptions
from crl_core.methods.gscale import method
from crl_core.metrics import mcc, shd
from crl_core.neural.training import Training
from crl_core.simulation.balls import render, sample_in_box, simulate
from crlflow.bench.runner import Bench

# The method was developed on seeds below this.
FIRST_SEED = 1000
TARGET = 0.90
# Table 15: the paper's mean MCC over five runs, and that of the best other method, by the number of balls.
PAPER, BUCHHOLZ = {2: 0.50, 3: 0.76}, {2: 0.87}
# New observational pictures, on which the MCC is taken.
TEST_PICTURES = 5000


@dataclass(frozen=True)
class Protocol:
    """size: the pixels of a side. samples: of each environment. rounds: the most of each training."""

    size: int
    samples: int
    rounds: int = Training.rounds


PROTOCOLS = {
    "quick": Protocol(16, 300, rounds=1),
    "default": Protocol(32, 1000),
    "full": Protocol(64, 10_000),
}
RUNS = {
    "refined": {"quick": 1, "default": 2, "full": 5},
    "published": {"quick": 1, "default": 1, "full": 5},
}


def run(bench: Bench) -> None:
    protocol, rows = PROTOCOLS[bench.size], []
    for balls in PAPER:
        measured = [
            _measured(bench, balls, method, variant)
            for method, variant in (("published", "published"), ("default", "refined"))
            if bench.wants(f"{balls} balls {method}")
        ]
        quoted = {"paper": PAPER[balls], "Buchholz et al.": BUCHHOLZ.get(balls), "target": TARGET}
        lines = [{"method": source, "MCC": f"{figure:.2f}"} for source, figure in quoted.items() if figure]
        rows += [{"balls": balls} | line for line in (lines + measured if measured else [])]
    bench.table(
        f"Balls, {protocol.size} x {protocol.size}, {protocol.samples:,} pictures an environment", rows
    )


def trial(
    balls: int,
    size: int,
    samples: int,
    rounds: int,
    variant: Literal["refined", "published"],
    seed: int,
    device: str,
) -> dict[str, Any]:
    drawn = simulate(seed, balls, size, samples)
    data, options = drawn.environments(), FitOptions(variant, "hard", seed=seed)
    start = time.process_time()
    fit = method.fit(data, options, Training(seed, device, rounds=rounds))
    seconds = time.process_time() - start
    truth = sample_in_box(drawn.model, [], TEST_PICTURES, np.random.default_rng([seed, 1]))
    latents = fit.encode(render(truth, size).reshape(TEST_PICTURES, -1) / np.float32(255))
    graph = drawn.model.graph
    return {
        "mcc": mcc(truth, latents),
        "shd": shd(graph, fit.edges),
        "edges": int(graph.sum()),
        "seconds": seconds,
    }


def _measured(bench: Bench, balls: int, method: str, variant: str) -> dict[str, Any]:
    case = asdict(PROTOCOLS[bench.size]) | {"balls": balls, "variant": variant, "device": bench.device}
    trials = bench.trials(
        trial, [case | {"seed": FIRST_SEED + number} for number in range(RUNS[variant][bench.size])]
    )
    return {
        "method": method,
        "MCC": f"{np.mean([t['mcc'] for t in trials]):.3f}",
        "runs": ", ".join(f"{t['mcc']:.3f}" for t in trials),
        "SHD / true edges": ", ".join(f"{t['shd']} / {t['edges']}" for t in trials),
        "processor seconds": ", ".join(f"{t['seconds']:.0f}" for t in trials),
    }
