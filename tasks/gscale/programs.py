"""Stage `programs` of GSCALE-I on measurements, where an intervention may change a variance and no mean."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from crl_core.arrays import Index
from crl_core.environments import Environments
from crl_core.methods.gscale.grouping import group_in_pairs
from crl_core.methods.gscale.pairing import PAIRING_SAMPLES
from crl_core.programs.grouping import stability
from crl_core.wording import listed
from crlflow.data.cache.store import Draft, Ref
from crlflow.data.screen.record import CONTROL, Screen
from crlflow.tasks import programs as by_shifts
from crlflow.tasks.measurements import Measured
from crlflow.tasks.naming import name_programs
from crlflow.tasks.preprocess import Prepared
from crlflow.tasks.programs import MOST_PROGRAMS, UNSTABLE, Programs
from crlflow.tasks.screening.profiles import profile

GUESSED = (
    "The programs are pairs of perturbations that were matched from the data, which can join a variable with "
    "its close child. If you know which belong together, give --groups."
)
METHOD = (
    "Their mean shifts did not group the active perturbations, so they were matched in pairs that differ "
    "along one direction, as two hard interventions on one variable do (GSCALE-I, uncoupled). "
    "Stability is the mean Jaccard index with the pairs found in each half of the samples."
)


def run(
    draft: Draft,
    *,
    inputs: tuple[Path, ...],
    ingest: Ref,
    preprocess: Ref,
    effects: Ref,
    groups: Path | None,
    programs: int | None,
    seed: int,
) -> Programs:
    """The usual programs, unless the perturbations are left alone by their shifts and do form pairs."""
    shifted = by_shifts.run(
        draft,
        ingest=ingest,
        preprocess=preprocess,
        effects=effects,
        groups=groups,
        programs=programs,
        seed=seed,
    )
    members = shifted.members.sort_values("strength", ascending=False, kind="stable", ignore_index=True)
    if groups or not 2 <= len(members) <= 2 * (programs or MOST_PROGRAMS):
        return shifted
    screen, prepared = ingest.load(Screen), preprocess.load(Prepared)
    active = pd.Index(prepared.singles).get_indexer(members["perturbation"])
    measurable = profile(preprocess, screen, prepared, active, seed).signatures.measurable
    if (measurable & members["program"].duplicated(keep=False)).mean() > 0.5:
        return shifted

    environment = pd.Index([CONTROL, *members["perturbation"]]).get_indexer(prepared.condition)
    space = Measured.open(inputs, ingest, screen, prepared)
    _, data = space.sample(environment, np.arange(len(members)), seed, PAIRING_SAMPLES)
    regroup = partial(group_in_pairs, nodes=programs, seed=seed)
    node = regroup(data)
    if node.max() + 1 == len(members):
        return shifted
    overlap = stability(node, _halves(data), regroup)
    return _paired(members.assign(stability=overlap), node, shifted.checks)


def _halves(data: Environments) -> Iterator[Environments]:
    """Alternate samples of each environment."""
    rows = np.argsort(data.environment, kind="stable")
    return (data.take(rows[start::2]) for start in (0, 1))


def _paired(members: pd.DataFrame, node: Index, checks: pd.DataFrame) -> Programs:
    """members: strongest first. A sign compares mean shifts, so it is kept only where those agreed."""
    pairs = members.groupby(node)
    names = name_programs(pairs["perturbation"].agg(list).tolist())
    agreed = members["program"] == pairs["program"].transform("first")
    sign = (members["sign"] * pairs["sign"].transform("first")).where(agreed, 1)
    table = members.assign(program=np.array(names, object)[node], sign=sign)
    stable = dict(zip(names, pairs["stability"].mean().tolist(), strict=True))
    shaky = [name for name in names if stable[name] < UNSTABLE]
    return Programs(
        names=names,
        members=table.iloc[np.argsort(node, kind="stable")].reset_index(drop=True),
        stability=stable,
        checks=checks[checks["check"] == "guides disagree"],
        warnings=[GUESSED] + [f"Half of the samples give other pairs than {listed(shaky)}."] * bool(shaky),
        method=METHOD,
    )
