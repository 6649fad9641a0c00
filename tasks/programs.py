"""Stage `programs`: group the active perturbations by the hidden program that they act on."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from crl_core.arrays import Index, Mask, Vector
from crl_core.programs.checks import mixtures
from crl_core.programs.grouping import SAME_PROGRAM, fit_to_program, group, orientation, stability
from crl_core.programs.signatures import Signatures
from crl_core.wording import listed
from crlflow.data.cache.store import Draft, Ref
from crlflow.data.vocabulary import Screen
from crlflow.tasks.effects import CHECK_COLUMNS, Effects
from crlflow.tasks.naming import name_programs
from crlflow.tasks.preprocess import Prepared
from crlflow.tasks.screening.groups import given_groups
from crlflow.tasks.screening.profiles import RESAMPLES, profile

# About the most nodes that a person can follow in a drawn graph.
MOST_PROGRAMS = 20
# Measurements have no counting noise to bend them, so shifts at one node are parallel up to sampling error.
SAME_NODE = 0.95
# A member whose cosine with the others is clearly below this was only put there for want of a better place.
POOR_FIT = 0.5
# The most that a cosine's standard error excuses, or the weakest members would never be flagged.
NOISE_ALLOWANCE = 0.2
# The customary Jaccard index below which a cluster is not trusted.
UNSTABLE = 0.6
ONLY_OWN_GENE = "only its own gene moved"
MEMBER_TYPES = {"perturbation": str, "program": str, "sign": int, "strength": float, "stability": float}


@dataclass(frozen=True)
class Programs:
    names: list[str]
    # perturbation, program, sign (+1 = the way of the program's strongest), strength (the shift without its
    # own gene, in standard deviations of the controls), stability; by program, strongest first
    members: pd.DataFrame
    stability: dict[str, float]
    checks: pd.DataFrame  # perturbation, check, detail; flagged rows only
    warnings: list[str]
    method: str
    # Only for condition summaries, which have no fit: gene, then a column for each program.
    loadings: pd.DataFrame | None = None


def run(
    draft: Draft,
    *,
    ingest: Ref,
    preprocess: Ref,
    effects: Ref,
    groups: Path | None,
    programs: int | None,
    seed: int,
) -> Programs:
    screen, prepared, found = ingest.load(Screen), preprocess.load(Prepared), effects.load(Effects)
    active = np.flatnonzero(found.perturbations["active"])
    singles = [prepared.singles[single] for single in active]
    given = given_groups(groups, prepared.singles, singles) if groups else None
    warnings = given.warnings if given else []
    if not singles:
        members = pd.DataFrame(columns=list(MEMBER_TYPES)).astype(MEMBER_TYPES)
        method = "No perturbation had a detectable effect, so there are no programs." * bool(prepared.singles)
        return Programs([], members, {}, pd.DataFrame(columns=CHECK_COLUMNS, dtype=str), warnings, method)

    profiles = profile(preprocess, screen, prepared, active, seed)
    signatures = profiles.signatures
    own_only = _only_own_gene(screen, prepared, found, active) & ~signatures.measurable
    threshold = SAME_NODE if screen.scale == "continuous" else SAME_PROGRAM
    most = programs or _most_programs(screen, *signatures.shift.shape)
    regroup = partial(group, most=most, exactly=bool(programs), threshold=threshold, optional=own_only)
    labels = given.labels if given else regroup(signatures)
    if not given:
        natural = group(signatures, len(singles), threshold=threshold).max() + 1
        warnings += _number_warnings(natural, labels, programs)
    if (n_programs := labels.max() + 1) > (n_components := signatures.shift.shape[1]):
        warnings.append(
            f"{n_programs} programs cannot be told apart in the {n_components} dimensions of these data, so "
            "their values and edges mean little. Ask for fewer with --programs or --groups."
        )

    effect = found.perturbations["effect"].to_numpy()[active]
    strength = np.where(signatures.measurable, np.sqrt(signatures.energy), effect * ~own_only)
    order = [row for row in np.lexsort((-strength, ~signatures.measurable, labels)) if labels[row] >= 0]
    grouped = [[singles[row] for row in order if labels[row] == k] for k in range(labels.max() + 1)]
    names = given.names if given else name_programs(grouped)
    sign = orientation(signatures, labels, strength)
    # The user's groups are not less stable for leaving a perturbation out.
    judged = labels >= 0 if given else np.ones(len(labels), bool)
    overlap = stability(labels, profiles.resamples(), lambda again: np.where(judged, regroup(again), -1))
    table = {
        "perturbation": singles,
        "program": np.array([*names, ""], object)[labels],
        "sign": sign,
        "strength": strength,
        "stability": overlap * found.redetection[active],
    }
    members = pd.DataFrame(table).iloc[order].reset_index(drop=True).astype(MEMBER_TYPES)
    stable = {name: float(members["stability"][members["program"] == name].mean()) for name in names}
    if shaky := [name for name in names if stable[name] < UNSTABLE]:
        warnings.append(f"Resampled cells do not give these programs the same members: {listed(shaky)}.")
    left_over = judged & (labels < 0)
    checks = [*profiles.guide_checks, *_checks(signatures, labels, sign, own_only, left_over, singles, names)]
    return Programs(
        names=names,
        members=members,
        stability=stable,
        checks=pd.DataFrame(checks, columns=CHECK_COLUMNS, dtype=str),
        warnings=warnings,
        method=_method(given is not None, threshold, programs, most),
    )


def _most_programs(screen: Screen, n_active: int, n_components: int) -> int:
    """Programs need a dimension each. Noisy expression needs as many again to tell them from nuisance.

    An experiment on measurements that could have one intervention a node is taken at its word, however large.
    """
    if screen.scale != "continuous":
        return max(min(MOST_PROGRAMS, n_components // 2), 1)
    return n_active if n_active <= n_components else min(MOST_PROGRAMS, n_components)


def _only_own_gene(screen: Screen, prepared: Prepared, found: Effects, active: Index) -> Mask:
    changed = found.genes.groupby("perturbation")["gene"].agg(["first", "size"])
    sole = changed["first"][changed["size"] == 1].to_dict()
    owns = ((prepared.singles[single], prepared.own_gene[single]) for single in active)
    return np.array([own >= 0 and sole.get(name) == screen.genes[own] for name, own in owns])


def _number_warnings(natural: int, labels: Index, asked: int | None) -> list[str]:
    kept, warnings = labels.max() + 1, []
    if asked and kept < asked:
        warnings.append(f"{asked} programs were asked for, but the active perturbations make only {kept}.")
    if natural > kept:
        warnings.append(too_many(natural, kept, asked))
    return warnings


def too_many(natural: int, kept: int, asked: int | None) -> str:
    others = "joined the nearest" if asked else "have no program"
    return (
        f"The active perturbations fall into {natural:,} groups. The {kept} with the largest effects are the "
        f"programs, and the others' members {others}. --programs sets the number."
    )


def _checks(
    signatures: Signatures,
    labels: Index,
    sign: Vector,
    own_only: Mask,
    left_over: Mask,
    singles: list[str],
    names: list[str],
) -> Iterator[tuple[str, str, str]]:
    for row, mixture in mixtures(signatures, labels, sign).items():
        first, second = (names[program] for program in mixture.programs)
        detail = (
            "Its effect is {:.1f} parts of {} and {:.1f} parts of {}, where the model allows one program."
        )
        yield (
            singles[row],
            "hits several programs",
            detail.format(mixture.parts[0], first, mixture.parts[1], second),
        )
    cosine = fit_to_program(signatures, labels)
    for row in np.flatnonzero(
        ~own_only & (cosine + np.minimum(signatures.error, NOISE_ALLOWANCE) < POOR_FIT)
    ).tolist():
        detail = f"Its effect has a cosine of only {cosine[row]:.2f} with the rest of {names[labels[row]]}."
        yield singles[row], "fits its program poorly", detail
    for row in np.flatnonzero(left_over & ~own_only).tolist():
        detail = "It is active, but its group is not among those with the largest effects."
        yield singles[row], "has no program", detail
    for row in np.flatnonzero(own_only).tolist():
        place = (
            "so it was given no program"
            if labels[row] < 0
            else "so its program may be no more than that gene"
        )
        yield singles[row], ONLY_OWN_GENE, f"No effect on other genes was detected, {place}."


def _method(given: bool, threshold: float, asked: int | None, most: int) -> str:
    learned = (
        "average linkage on the absolute cosines of their mean shifts, whitened against the controls, "
        f"without each one's own gene and corrected for sampling noise (cut at {threshold}; "
        + (f"{asked} programs asked for)" if asked else f"at most {most} programs)")
    )
    resampling = f"{RESAMPLES} bootstrap resamples of the cells"
    weighted = "times the chance of detecting the effect again"
    if given:
        return (
            "Active perturbations were grouped into programs as the user specified. Stability is the mean "
            f"Jaccard index with the groups found in {resampling} by {learned}, {weighted}."
        )
    return (
        f"Active perturbations were grouped into programs by {learned}. Stability is the mean Jaccard index "
        f"of the groups over {resampling}, {weighted}."
    )
