"""Stage `programs`: group the active perturbations by the hidden program that they act on."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from crl_core.combinations.denoising import denoise
from crl_core.programs.checks import mixtures, poor_fits
from crl_core.programs.finding import GENE_COLUMN, Grouping, find_programs
from crl_core.programs.grouping import group, orientation
from crl_core.programs.profiles import (
    CELL_RESAMPLES,
    GENE_RESAMPLES,
    Profiles,
    profile_cells,
    profile_changes,
)
from crl_core.wording import listed
from crlflow.data.cache.store import Draft, Ref
from crlflow.data.screen.record import Screen
from crlflow.tasks.effects import CHECK_COLUMNS, Effects
from crlflow.tasks.effects.checks import Check
from crlflow.tasks.effects.summaries import read_singles
from crlflow.tasks.gscale.space import Measured
from crlflow.tasks.preprocess import Prepared
from crlflow.tasks.programs import pairs
from crlflow.tasks.programs.groups import given_groups

# The customary Jaccard index below which a cluster is not trusted.
UNSTABLE = 0.6
ONLY_OWN_GENE = "only its own gene moved"
MEMBER_TYPES = {"perturbation": str, "program": str, "sign": int, "strength": float, "stability": float}


@dataclass(frozen=True)
class Programs:
    names: list[str]
    members: pd.DataFrame  # the columns of MEMBER_TYPES, which mean what they do in a Grouping
    stability: dict[str, float]
    checks: pd.DataFrame  # perturbation, check, detail; flagged rows only
    warnings: list[str]
    method: str
    # Only for condition summaries, which have no fit: gene, then a column for each program.
    loadings: pd.DataFrame | None = None

    @property
    def grouping(self) -> Grouping:
        table, program = self.members, pd.Index(self.names).get_indexer(self.members["program"])
        numbers = (table[column].to_numpy() for column in ("sign", "strength", "stability"))
        return Grouping(self.names, list(table["perturbation"]), program, *numbers)


def run(
    draft: Draft,
    *,
    inputs: tuple[Path, ...],
    ingest: Ref,
    preprocess: Ref | None,
    effects: Ref,
    groups: Path | None,
    programs: int | None,
    needs: tuple[str, ...],
    pairing: str | None,
    seed: int,
) -> Programs:
    """A condition summary has no `preprocess`.

    needs: the method's. Unless it needs programs, `programs` counts its own latents; the perturbations are
    still grouped, because predictions rest on the groups. pairing: a module that can pair measurements.
    """
    screen, tests = ingest.load(Screen), effects.load(Effects).tests
    prepared, continuous = preprocess.load(Prepared) if preprocess else None, screen.scale == "continuous"
    if preprocess and prepared:
        guide = screen.cells["guide"].to_numpy(object)
        profiles = profile_cells(prepared, preprocess, tests, continuous, seed, guide)
    else:
        singles = denoise(read_singles(inputs, ingest, screen)[1])
        profiles = profile_changes(tests, singles.changes, singles.whitened(), seed)
    asked = programs if "programs" in needs or screen.summary else None
    given, warnings = (
        given_groups(groups, tests.perturbations, profiles.perturbations) if groups else (None, [])
    )
    found, checks = find_programs(profiles, asked, given), list(_guide_checks(profiles))

    paired = None
    if pairing and prepared and continuous and not given:
        space = Measured.open(inputs, ingest, screen, prepared)
        paired = pairs.in_pairs(pairing, space, prepared.layout, profiles, found, asked, seed)
    if paired:
        found, method, warnings = paired, pairs.METHOD, [pairs.GUESSED]
        unstable = "Half of the samples give other pairs than"
    elif profiles.perturbations:
        warnings += _number_warnings(profiles, len(found.names), asked, bool(given))
        checks += _member_checks(profiles, found, bool(given))
        method = _method(profiles, asked, bool(given), screen.summary)
        resampled = "genes" if screen.summary else "cells"
        unstable = f"Resampled {resampled} do not give these programs the same members:"
    else:
        method = "No perturbation had a detectable effect, so there are no programs." * bool(
            tests.perturbations
        )
    stable = {name: float(found.stability[found.program == k].mean()) for k, name in enumerate(found.names)}
    if shaky := [name for name in found.names if stable[name] < UNSTABLE]:
        warnings.append(f"{unstable} {listed(shaky)}.")
    return Programs(
        names=found.names,
        members=_members(found),
        stability=stable,
        checks=pd.DataFrame(checks, columns=CHECK_COLUMNS, dtype=str),
        warnings=warnings,
        method=method,
        loadings=_mean_changes(screen, singles.changes, found) if screen.summary else None,
    )


def _members(found: Grouping) -> pd.DataFrame:
    program = np.array(found.names, object)[found.program]
    columns = found.perturbations, program, found.sign, found.strength, found.stability
    return pd.DataFrame(dict(zip(MEMBER_TYPES, columns, strict=True))).astype(MEMBER_TYPES)


def _mean_changes(screen: Screen, changes: np.ndarray, found: Grouping) -> pd.DataFrame:
    signed = found.sign[:, None] * changes[pd.Index(screen.singles).get_indexer(found.perturbations)]
    means = {name: signed[found.program == k].mean(axis=0) for k, name in enumerate(found.names)}
    return pd.DataFrame({GENE_COLUMN: screen.genes, **means})


def _number_warnings(profiles: Profiles, kept: int, asked: int | None, given: bool) -> Iterator[str]:
    n_active, n_dimensions = profiles.signatures.shift.shape
    if asked and kept < asked:
        yield f"{asked} programs were asked for, but the active perturbations make only {kept}."
    natural = kept if given else group(profiles.signatures, n_active, threshold=profiles.threshold).max() + 1
    if natural > kept:
        others = "joined the nearest" if asked else "have no program"
        yield (
            f"The active perturbations fall into {natural:,} groups. The {kept} with the largest effects are "
            f"the programs, and the others' members {others}. --programs sets the number."
        )
    if kept > n_dimensions:
        yield (
            f"{kept} programs cannot be told apart in the {n_dimensions} dimensions of these data, so "
            "their values and edges mean little. Ask for fewer with --programs or --groups."
        )


def _guide_checks(profiles: Profiles) -> Iterator[Check]:
    for name, conflict in profiles.guide_conflicts.items():
        detail = (
            f"Guide {conflict.weakest} repeats {max(conflict.share, 0):.0%} of the effect of guide "
            f"{conflict.strongest}. One may have failed, or the other may hit something else."
        )
        yield name, "guides disagree", detail


def _member_checks(profiles: Profiles, found: Grouping, given: bool) -> Iterator[Check]:
    singles, signatures, only_own = profiles.perturbations, profiles.signatures, profiles.only_own
    labels, names = found.labels(singles), found.names
    for row, mixture in mixtures(
        signatures, labels, orientation(signatures, labels, profiles.strength)
    ).items():
        shares = zip(mixture.parts, mixture.programs, strict=True)
        parts = " and ".join(f"{part:.1f} parts of {names[program]}" for part, program in shares)
        detail = f"Its effect is {parts}, where the model allows one program."
        yield singles[row], "hits several programs", detail
    for row, cosine in poor_fits(signatures, labels).items():
        if not only_own[row]:
            detail = f"Its effect has a cosine of only {cosine:.2f} with the rest of {names[labels[row]]}."
            yield singles[row], "fits its program poorly", detail
    for row in np.flatnonzero((labels < 0) & ~only_own & (not given)).tolist():
        detail = "It is active, but its group is not among those with the largest effects."
        yield singles[row], "has no program", detail
    for row in np.flatnonzero(only_own).tolist():
        place = "it was given no program" if labels[row] < 0 else "its program may be no more than that gene"
        yield singles[row], ONLY_OWN_GENE, f"No effect on other genes was detected, so {place}."


def _method(profiles: Profiles, asked: int | None, given: bool, summary: bool) -> str:
    number = f"{asked} programs asked for" if asked else f"at most {profiles.most} programs"
    compared = (
        "denoised changes"
        if summary
        else "mean shifts, whitened against the controls, without each one's own gene and corrected for "
        "sampling noise"
    )
    learned = (
        f"average linkage on the absolute cosines of their {compared} (cut at {profiles.threshold}; {number})"
    )
    resampling, ending = (
        (f"{GENE_RESAMPLES} resamples of the genes", ". A program's loadings are its members' mean change.")
        if summary
        else (
            f"{CELL_RESAMPLES} bootstrap resamples of the cells",
            ", times the chance of detecting the effect again.",
        )
    )
    if given:
        return (
            "Active perturbations were grouped into programs as the user specified. Stability is the mean "
            f"Jaccard index with the groups found in {resampling} by {learned}{ending}"
        )
    return (
        f"Active perturbations were grouped into programs by {learned}. Stability is the mean Jaccard index "
        f"of the groups over {resampling}{ending}"
    )
