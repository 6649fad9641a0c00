"""Table 13 of Varici et al.: the MMD of generated cells, for singles and for pairs."""

from pathlib import Path
from typing import Any

from crl_core.combinations.scoring import CEILING, OURS
from crlflow.bench.predicting import evaluated
from crlflow.bench.runner import Bench, mean_and_error
from crlflow.tasks.evaluate.scorecard import Evaluation

PAPER = {"singles": "0.057 ± 0.013", "pairs": "0.208 ± 0.036"}
VARIANTS = ("published", "refined")
COLUMNS = ("paper's estimate", "its floor", "unbiased", "unbiased floor", "unbiased, controls")


def run(bench: Bench) -> None:
    found = bench.trials(discrepancies, [{"path": bench.path, "variant": variant} for variant in VARIANTS])
    rows = []
    for kind, paper in PAPER.items():
        for variant, figures in zip(VARIANTS, found, strict=True):
            columns = zip(COLUMNS, figures[kind], strict=True)
            measured = {name: mean_and_error(values, 4) if values else "none" for name, values in columns}
            rows.append(
                {
                    "cells of": f"{len(figures[kind][0])} {kind}",
                    "variant": variant,
                    "paper": paper,
                    **measured,
                }
            )
    bench.table("MMD of generated against held-out cells (Table 13)", rows)
    bench.note(
        "The paper's estimate is the biased one of Zhang et al. (2023), on 32 cells. It depends on the genes "
        "and their normalisation, so compare it with its floor, which is real cells against real cells."
    )


def discrepancies(path: Path, variant: str) -> dict[str, Any]:
    """For singles and for pairs, a list of values for each of `COLUMNS`."""
    with evaluated(path, variant=variant) as refs:
        evaluation = refs["evaluate"].load(Evaluation)
    table = evaluation.table
    singles = evaluation.singles.reindex(
        columns=["mmd_published", "mmd_published_floor", "mmd_generated", "mmd_floor", "mmd_control"]
    )
    pairs = [
        (OURS, "mmd_published"),
        (CEILING, "mmd_published"),
        (OURS, "mmd"),
        (CEILING, "mmd"),
        ("no change", "mmd"),
    ]
    return {
        "singles": [singles[column].tolist() for column in singles],
        "pairs": [
            table["value"][(table["method"] == who) & (table["metric"] == what)].tolist()
            for who, what in pairs
        ],
    }
