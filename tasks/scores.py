"""The stage `scores`: each environment's score difference, in the coordinates of `factors`."""

from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from crl_core.arrays import Index, Matrix, Stack
from crl_core.environments import Environments
from crl_core.layout import CONTROL
from crl_core.neural.training import Training
from crl_core.scores.estimators import ScoreSummary, find_estimator, suitable_estimator, summarise
from crlflow.data.cache.store import Draft, FolderCheckpoints, Ref
from crlflow.data.simulated.oracle import exact_scores
from crlflow.data.vocabulary import Screen
from crlflow.tasks.factors import environments
from crlflow.tasks.parallel import fan_out

# Environments in one task. Each task whitens the controls once, which costs as much as a few environments.
ENVIRONMENTS_PER_TASK = 8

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
    """`summary` is None, and `estimator` empty, where there is no program."""

    estimator: str = ""
    summary: ScoreSummary | None = None
    method: str = ""
    warnings: list[str] = field(default_factory=list)


def run(
    draft: Draft,
    *,
    inputs: tuple[Path, ...],
    ingest: Ref,
    programs: Ref,
    factors: Ref,
    scores: str | None,
    lscale_score_noise: float,
    device: str,
    seed: int,
) -> Estimated:
    continuous = ingest.peek("scale") == "continuous"
    if not programs.peek("names"):
        return Estimated()
    data = environments(factors)
    name = scores or (suitable_estimator(data) if continuous else "gaussian")
    estimator = find_estimator(name)
    if name == "exact":
        cells, values = _located(ingest, factors)
        estimator = exact_scores(
            inputs[0], factors.peek("perturbations"), cells, [], values, lscale_score_noise
        )
    if estimator.joint:
        differences = estimator.estimate(data, Training(seed, device, FolderCheckpoints(draft.checkpoints)))
        summary = summarise(name, differences, data)
    else:
        starts = np.arange(ENVIRONMENTS_PER_TASK, len(data.node), ENVIRONMENTS_PER_TASK)
        parts = [_part(data, chosen) for chosen in np.split(np.arange(1, len(data.node) + 1), starts)]
        summary = ScoreSummary(name, np.concatenate(fan_out(partial(_correlations, name, seed), parts)))
    return Estimated(name, summary, f"Score differences were computed {DESCRIPTIONS[name]}.")


def _located(ingest: Ref, factors: Ref) -> tuple[list[str], Matrix]:
    """The names and coordinates of the controls."""
    cells, coordinates = ingest.load(Screen).cells, factors.matrix("coordinates")
    rows = np.flatnonzero(cells["condition"] == CONTROL)
    return cells.index[rows].tolist(), coordinates.take(rows)


def _part(data: Environments, chosen: Index) -> Environments:
    """The controls and the chosen environments (ascending), numbered afresh."""
    rows = np.isin(data.environment, np.r_[0, chosen])
    environment = np.searchsorted(np.r_[0, chosen], data.environment[rows])
    node = np.unique(data.node[chosen - 1], return_inverse=True)[1]
    return Environments(data.values[rows], environment, node)


def _correlations(name: str, seed: int, data: Environments) -> Stack:
    return summarise(name, find_estimator(name).estimate(data, Training(seed)), data).correlations
