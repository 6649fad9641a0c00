"""The stage `scores`: each environment's score difference, in the coordinates of `factors`."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from crl_core.layout import CONTROL
from crl_core.neural.training import Training
from crl_core.scores.estimators import ScoreSummary, find_estimator, suitable_estimator, summarise
from crlflow.data.cache.store import Draft, FolderCheckpoints, Ref
from crlflow.data.simulated.oracle import exact_scores
from crlflow.data.vocabulary import Screen
from crlflow.tasks.factors import environments

DESCRIPTIONS = {
    "gaussian": "from a Gaussian for each environment, its covariance shrunk towards the controls'",
    "mixture": "from a mixture of responding and unaffected cells",
    "ratio": "as gradients of a classifier's log density ratio, structured as the change of one mechanism",
    "plain-ratio": "as gradients of a classifier's log density ratio",
    "ssm": "by sliced score matching with variance reduction",
    "exact": "from the simulation's ground truth",
}


@dataclass(frozen=True)
class Estimated:
    """`summary` is None where there is no program."""

    summary: ScoreSummary | None = None
    method: str = ""


def run(
    draft: Draft,
    *,
    inputs: tuple[Path, ...],
    ingest: Ref,
    factors: Ref,
    scores: str | None,
    lscale_score_noise: float,
    device: str,
    seed: int,
) -> Estimated:
    if not (perturbations := factors.peek("perturbations")):
        return Estimated()
    data = environments(factors)
    name = scores or (suitable_estimator(data) if ingest.peek("scale") == "continuous" else "gaussian")
    estimator = find_estimator(name)
    if name == "exact":
        cells = ingest.load(Screen).cells
        controls = np.flatnonzero(cells["condition"] == CONTROL)
        named, values = cells.index[controls].tolist(), factors.matrix("coordinates").take(controls)
        estimator = exact_scores(inputs[0], perturbations, named, [], values, lscale_score_noise)
    differences = estimator.estimate(data, Training(seed, device, FolderCheckpoints(draft.checkpoints)))
    return Estimated(
        summarise(name, differences, data), f"Score differences were computed {DESCRIPTIONS[name]}."
    )
