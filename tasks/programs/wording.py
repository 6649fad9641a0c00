"""What the stage says of a grouping: its checks, warnings and method."""

from collections.abc import Iterator

import numpy as np

from crl_core.programs.checks import poor_fits
from crl_core.programs.profiles import Profiles
from crl_core.programs.structure import Structure
from crlflow.tasks.effects import Check

ONLY_OWN_GENE = "only its own gene moved"


def number_warnings(profiles: Profiles, found: Structure, asked: int | None) -> Iterator[str]:
    kept, n_dimensions = len(found.grouping.names), profiles.signatures.shift.shape[1]
    if asked and kept < asked:
        yield f"{asked} programs were asked for, but the active perturbations make only {kept}."
    if asked and found.natural > kept:
        yield (
            f"The active perturbations fall into {found.natural:,} groups. The {kept} with the largest "
            "effects are the programs, and the others' members joined the nearest. --programs sets the "
            "number."
        )
    if len(found.modelled.names) > n_dimensions:
        yield (
            f"{kept} programs cannot be told apart in the {n_dimensions} dimensions of these data, so "
            "their values and edges mean little. Ask for fewer with --programs or --groups."
        )


def guide_checks(profiles: Profiles) -> list[Check]:
    return [(name, "guides disagree", detail) for name, detail in profiles.guide_conflicts.items()]


def member_checks(profiles: Profiles, found: Structure, given: bool) -> Iterator[Check]:
    singles, only_own, parts = profiles.perturbations, profiles.only_own, found.parts
    labels, names = found.grouping.labels(singles), found.grouping.names
    for row in np.flatnonzero(parts.mixed).tolist():
        each = zip(parts.program[row], np.abs(parts.part[row]), strict=True)
        said = " and ".join(f"{part:.1f} parts of {names[program]}" for program, part in each if program >= 0)
        yield singles[row], "hits several programs", f"Its effect is {said}."
    for row, cosine in poor_fits(found.signatures, labels).items():
        if not (only_own[row] or parts.mixed[row]):
            detail = f"Its effect has a cosine of only {cosine:.2f} with the rest of {names[labels[row]]}."
            yield singles[row], "fits its program poorly", detail
    beside = " beside the shared response" * bool(found.shared.shape[1])
    for row in np.flatnonzero((labels < 0) & ~only_own & (not given)).tolist():
        detail = f"It is active, but its effect{beside} is like no program's, and too noisy to found one."
        yield singles[row], "has no program", detail
    for row in np.flatnonzero(only_own).tolist():
        place = "it was given no program" if labels[row] < 0 else "its program may be no more than that gene"
        if labels[row] < 0 or np.sum(labels == labels[row]) == 1:
            yield singles[row], ONLY_OWN_GENE, f"No effect on other genes was detected, so {place}."


def method(profiles: Profiles, found: Structure, asked: int | None, given: bool) -> str:
    if profiles.whiten is None:
        compared, resampling = "denoised changes", f"{profiles.n_resamples} resamples of the genes"
        ending = ". A program's loadings are its members' mean change."
    else:
        compared = (
            "mean shifts, whitened against the controls, without each one's own gene and corrected for "
            "sampling noise"
        )
        resampling = f"{profiles.n_resamples} bootstrap resamples of the cells"
        ending = ", times the chance of detecting the effect again."
    compared += ", less what unrelated ones share" * bool(found.shared.shape[1])
    learned = (
        f"the absolute cosines of their {compared}. Only clear shifts could found a "
        f"program, if its cosine with every other was clearly below {profiles.threshold}"
        f"{', or a lower bar between few rows' * (profiles.common < 1)}"
    ) + f"; {asked} programs were asked for" * bool(asked)
    learned += (
        ". One that fitted none stood alone if it surely changed its own gene or a variance"
        if (found.grouping.labels(profiles.perturbations) >= 0)[profiles.sure].any()
        else ""
    )
    several = "Further programs of a perturbation were found by forward selection."
    if given:
        return (
            f"Active perturbations were grouped into programs as the user specified. {several} Stability is "
            f"the mean Jaccard index with the groups learned in {resampling}{ending}"
        )
    return (
        f"Active perturbations were grouped into programs by {learned}. {several} Stability is the mean "
        f"Jaccard index of the groups over {resampling}{ending}"
    )
