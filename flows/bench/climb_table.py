"""The rows of the CLIMB benchmarks, for vectors and for images."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from crlflow.bench.runner import mean_and_error

# The methods were developed on seeds below this.
FIRST_SEED = 1000


def table_row(model: str, trials: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """One model's line, from what `crl_core.benchmarks.climb.score_trial` gave for each seed."""

    def mean(figure: str, digits: int = 3) -> str:
        values = [trial[figure] for trial in trials if figure in trial]
        return mean_and_error(values, digits) if values else ""

    styled = any(trial.get("agreement") != trial.get("agreement_with_style") for trial in trials)
    between = f"{mean('agreement')} ({mean('agreement_with_style')})" if styled else mean("agreement")
    return {
        "Model": model,
        "Seeds": len(trials),
        "MCC, noise": mean("noise"),
        "MCC, factors": mean("factors"),
        "Between runs": between,
        "Graph called": f"{sum(trial['identified'] for trial in trials)} of {len(trials)}",
        "Median SHD": f"{np.median([trial['shd'] for trial in trials]):g}",
        "Composition": mean("composition"),
        "Reversibility": mean("reversibility"),
        "Effectiveness": mean("effectiveness", 2),
        "CPU seconds": f"{np.mean([trial['seconds'] for trial in trials]):.0f}",
    }
