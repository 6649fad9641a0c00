"""Which of a screen's measured combinations can be scored, and what is done with them before scoring."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from crl_core.arrays import Index, Matrix
from crl_core.combinations.forecasts import forecast
from crl_core.combinations.learning import FEWEST_COMBINATIONS, learn
from crl_core.combinations.predictor import MOST_MEMBERS, Members, Predictor
from crl_core.wording import listed
from crlflow.data.vocabulary import Screen
from crlflow.tasks.programs import Programs

# With fewer cells, a measured mean is mostly noise.
FEWEST_CELLS = 30


@dataclass(frozen=True)
class Scorable:
    """labels, members: the combinations that can be scored. left_out: why the others cannot, in sentences."""

    labels: list[str]
    members: list[Members]
    left_out: list[str]


def scorable(screen: Screen, singles: Sequence[str], cells: Mapping[str, float]) -> Scorable:
    """cells: each label's number of cells, NaN where a summary does not say."""
    row = {name: number for number, name in enumerate(singles)}
    labels, members, few, orphans, large = [], [], [], [], []
    for label, targets in sorted(screen.combinations.items()):
        if cells.get(label, 0) < FEWEST_CELLS:
            few.append(label)
        elif not row.keys() >= set(targets):
            orphans.append(label)
        elif len(targets) > MOST_MEMBERS:
            large.append(label)
        else:
            labels.append(label)
            members.append(tuple(row[target] for target in targets))
    reasons = {
        f"they have fewer than {FEWEST_CELLS} cells": few,
        "one of their singles was not measured": orphans,
        f"they have more than {MOST_MEMBERS} targets": large,
    }
    left_out = [
        f"Combinations not scored because {why}: {listed(which)}." for why, which in reasons.items() if which
    ]
    return Scorable(labels, members, left_out)


def program_codes(programs: Programs, singles: Sequence[str]) -> Index:
    """Each single's place in `programs.names`, or -1."""
    program = programs.members.set_index("perturbation")["program"].reindex(singles)
    return pd.Index(programs.names, dtype=object).get_indexer(program)


def with_learning(
    predictor: Predictor, members: Sequence[Members], means: Matrix, rng: np.random.Generator
) -> tuple[Predictor, list[str]]:
    """The predictor corrected by the measured `means` (combinations, genes), or a warning."""
    if len(members) < FEWEST_COMBINATIONS:
        return predictor, [
            f"--learn-from-pairs needs {FEWEST_COMBINATIONS} measured combinations with their singles, and "
            f"this screen has {len(members)}. The predictions use the singles alone."
        ]
    predicted = forecast(predictor, members, rng).means
    correction = learn(predictor.singles, members, predicted - predictor.singles.control, means - predicted)
    return replace(predictor, correction=correction), []
