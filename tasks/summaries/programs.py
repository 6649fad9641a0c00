"""Stage `programs` for a condition summary: group the active singles by the direction of their change."""

from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from crl_core.arrays import Index
from crl_core.combinations.denoising import Singles, denoise
from crl_core.programs.grouping import SAME_PROGRAM, group, orientation, stability
from crl_core.programs.signatures import Signatures
from crlflow.data.cache.store import Draft, Ref
from crlflow.data.vocabulary import Screen
from crlflow.tasks.effects import CHECK_COLUMNS, Effects
from crlflow.tasks.naming import GENE_COLUMN, name_programs
from crlflow.tasks.programs import MEMBER_TYPES, MOST_PROGRAMS, Programs, too_many
from crlflow.tasks.screening.groups import given_groups
from crlflow.tasks.summaries.rows import read_singles

RESAMPLES = 20


def run(
    draft: Draft,
    *,
    inputs: tuple[Path, ...],
    ingest: Ref,
    effects: Ref,
    groups: Path | None,
    programs: int | None,
    seed: int,
) -> Programs:
    screen, rng = ingest.load(Screen), np.random.default_rng(seed)
    singles = denoise(read_singles(inputs, ingest, screen)[1])
    active = np.flatnonzero(effects.load(Effects).perturbations["active"])
    named = [screen.singles[single] for single in active]
    given = given_groups(groups, screen.singles, named) if groups else None
    warnings, checks = given.warnings if given else [], pd.DataFrame(columns=CHECK_COLUMNS, dtype=str)
    loadings = pd.DataFrame({GENE_COLUMN: screen.genes})
    if not named:
        members = pd.DataFrame(columns=list(MEMBER_TYPES)).astype(MEMBER_TYPES)
        method = "No perturbation had a detectable effect, so there are no programs."
        return Programs([], members, {}, checks, warnings, method, loadings=loadings)

    signatures = _signatures(singles, active, np.arange(len(screen.genes)))
    regroup = partial(group, most=programs or MOST_PROGRAMS, exactly=bool(programs))
    labels = given.labels if given else regroup(signatures)
    strength = np.linalg.norm(singles.changes[active], axis=1).astype(float)
    order = [row for row in np.lexsort((-strength, labels)) if labels[row] >= 0]
    grouped = [[row for row in order if labels[row] == k] for k in range(labels.max() + 1)]
    names = given.names if given else name_programs([[named[row] for row in rows] for rows in grouped])
    sign = orientation(signatures, labels, strength)
    draws = (rng.integers(len(screen.genes), size=len(screen.genes)) for _ in range(RESAMPLES))
    table = {
        "perturbation": named,
        "program": np.array([*names, ""], object)[labels],
        "sign": sign,
        "strength": strength,
        "stability": stability(labels, (_signatures(singles, active, genes) for genes in draws), regroup),
    }
    members = pd.DataFrame(table).iloc[order].reset_index(drop=True).astype(MEMBER_TYPES)
    for name, rows in zip(names, grouped, strict=True):
        loadings[name] = (sign[rows, None] * singles.changes[active[rows]]).mean(axis=0)
    if not given and (natural := group(signatures, len(named)).max() + 1) > len(names):
        warnings.append(too_many(natural, len(names), programs))
    how = (
        "as the user specified"
        if given
        else f"by average linkage on the absolute cosines of their denoised changes (cut at {SAME_PROGRAM})"
    )
    return Programs(
        names=names,
        members=members,
        stability=members.groupby("program", sort=False)["stability"].mean().to_dict(),
        checks=checks,
        warnings=warnings,
        method=(
            f"Active perturbations were grouped into programs {how}. A program's loadings are its members' "
            f"mean change. Stability is the mean Jaccard index of the groups over {RESAMPLES} resamples of "
            "the genes."
        ),
        loadings=loadings,
    )


def _signatures(singles: Singles, active: Index, genes: Index) -> Signatures:
    """Denoised changes have no sampling noise left to correct for."""
    shift = singles.whitened(active)[:, genes].astype(float)
    return Signatures(
        shift, np.zeros(len(shift)), np.zeros((len(shift), 1)), np.linalg.norm(shift, axis=1) > 0
    )
