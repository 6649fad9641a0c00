"""Stage `programs`: group the active perturbations by the hidden program that they act on."""

import importlib
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import compress
from pathlib import Path

import numpy as np
import pandas as pd

from crl_core.errors import InputError
from crl_core.layout import Layout
from crl_core.programs.checks import mixtures, poor_fits
from crl_core.programs.grouping import (
    GENE_COLUMN,
    Grouping,
    find_programs,
    group,
    name_programs,
    orientation,
    stability,
)
from crl_core.programs.profiles import (
    CELL_RESAMPLES,
    GENE_RESAMPLES,
    MOST_PROGRAMS,
    Profiles,
    profile_cells,
    profile_changes,
)
from crl_core.targets import aimed
from crl_core.wording import listed
from crlflow.data.cache.store import Draft, Ref
from crlflow.data.readers.tables import read_groups
from crlflow.data.vocabulary import Screen
from crlflow.tasks.effects import Check, Effects
from crlflow.tasks.measurements import Measurements
from crlflow.tasks.preprocess import Prepared
from crlflow.tasks.summaries import open_summary

# The customary Jaccard index below which a cluster is not trusted.
UNSTABLE = 0.6
ONLY_OWN_GENE = "only its own gene moved"
GUESSED = (
    "The programs are pairs of perturbations that were matched from the data, which can join a variable with "
    "its close child. If you know which belong together, give --groups."
)
PAIRED = (
    "Their mean shifts did not group the active perturbations, so they were matched in pairs that differ "
    "along one direction, as two hard interventions on one variable do. "
    "Stability is the mean Jaccard index with the pairs found in each half of the samples."
)


@dataclass(frozen=True)
class Programs:
    grouping: Grouping
    stability: dict[str, float]
    checks: list[Check]
    warnings: list[str]
    method: str
    # Only for condition summaries and bulk samples, which have no fit: gene, then a column for each program.
    loadings: pd.DataFrame | None = None

    @property
    def names(self) -> list[str]:
        return self.grouping.names

    @cached_property
    def members(self) -> pd.DataFrame:
        """The grouping as a table."""
        found = self.grouping
        named = {"perturbation": found.perturbations, "program": np.array(found.names, object)[found.program]}
        return pd.DataFrame(named, dtype=str).assign(
            sign=found.sign, strength=found.strength, stability=found.stability
        )


def run(
    draft: Draft,
    *,
    inputs: tuple[Path, ...],
    ingest: Ref,
    preprocess: Ref | None,
    effects: Ref,
    groups: Path | None,
    program_count: int | None,
    pairing: str | None,
    seed: int,
) -> Programs:
    """A condition summary and bulk samples have no `preprocess`.

    pairing: a module that can pair continuous measurements.
    """
    screen, found_effects, asked = ingest.load(Screen), effects.load(Effects), program_count
    tests, target = found_effects.tests, found_effects.arms["perturbation"]
    given, warnings = None, list[str]()
    if groups:
        tested = target[tests.perturbations]
        of_targets, warnings = given_groups(
            groups, list(tested.unique()), list(tested[tests.active].unique())
        )
        arms = tested.groupby(tested).groups
        given = {name: program for single, program in of_targets.items() for name in arms.get(single, [])}
    if not preprocess:
        singles = [open_summary(inputs, ingest, screen, context).denoised for context in screen.contexts]
        changes = np.vstack([each.changes for each in singles])
        noise = np.sqrt(np.mean([each.gene_noise for each in singles], axis=0), dtype=np.float32)
        found = _by_shifts(
            screen, profile_changes(tests, changes, changes / noise, seed), target, asked, given, warnings
        )
        return replace(found, loadings=_mean_changes(screen, tests.perturbations, changes, found.grouping))

    prepared, continuous = preprocess.load(Prepared), screen.scale == "continuous"
    guide = screen.cells["guide"].to_numpy(object)
    if prepared.entries:
        guide = np.array([*screen.guides.names * len(screen.contexts), ""], object)[prepared.entries.guide]
    profiles = profile_cells(prepared, preprocess, tests, continuous, seed, guide)
    found = _by_shifts(screen, profiles, target, asked, given, warnings)
    if pairing and not given and _mostly_alone(profiles, found.grouping, asked):
        space = Measurements.open(inputs, ingest, screen, prepared)
        if pairs := _in_pairs(pairing, space, prepared.layout, found.grouping, asked, seed):
            unstable = "Half of the samples give other pairs than"
            return _with_stability(pairs, _guide_checks(profiles), [GUESSED], PAIRED, unstable)
    return found


def given_groups(path: Path, singles: list[str], active: list[str]) -> tuple[dict[str, str], list[str]]:
    """Each perturbation's program, in the file's order, and warnings of what does not match."""
    program = _respelled(path, singles)
    known, effective = set(singles), set(active)
    if not known & program.keys():
        raise InputError(
            f"{path.name} names none of this screen's perturbations. It has {listed(program)}; "
            f"the screen has {listed(singles)}."
        )
    if GENE_COLUMN in program.values():
        raise InputError(
            f"{path.name} has a program called {GENE_COLUMN!r}, a column of the results. Rename it."
        )
    problems = {
        "are not among the perturbations tested": [single for single in program if single not in known],
        "have no detectable effect, and so no program": [s for s in program if s in known - effective],
        "have an effect but no group, and so no program": [s for s in active if s not in program],
    }
    warnings = [f"Under --groups, these {what}: {listed(who)}." for what, who in problems.items() if who]
    return program, warnings


def _respelled(path: Path, singles: list[str]) -> dict[str, str]:
    """The file's programs under the screen's own spellings, wherever a name can mean only one of them."""
    alike = Counter(map(_folded, singles))
    spelling = {_folded(single): single for single in singles if alike[_folded(single)] == 1}
    programs: dict[str, str] = {}
    for name, program in read_groups(path).items():
        single = spelling.get(_folded(name), name)
        if programs.setdefault(single, program) != program:
            raise InputError(
                f"{path.name} spells {single!r} in two ways, with the programs {programs[single]!r} and "
                f"{program!r}. Keep one of them."
            )
    return programs


def _folded(name: str) -> str:
    """Without letter case, and with one separator for all: R writes NKX2-5 as NKX2.5."""
    return re.sub(r"[\s_.]", "-", name.casefold())


def _by_shifts(
    screen: Screen,
    profiles: Profiles,
    target: pd.Series,
    asked: int | None,
    given: dict[str, str] | None,
    warnings: list[str],
) -> Programs:
    """target: of each perturbation, which with contexts is an arm."""
    # What follows the target in an arm's name is its context.
    aims = [
        (gene + name.removeprefix(own), way)
        for name, own in target[profiles.perturbations].items()
        for gene, way in [aimed(own)]
    ]
    found, checks = find_programs(profiles, asked, given, aims), _guide_checks(profiles)
    if any(screen.contexts) and given is None:
        found = _named_by_targets(found, target)
    method = "No perturbation had a detectable effect, so there are no programs." * bool(screen.singles)
    if profiles.perturbations:
        warnings = [*warnings, *_number_warnings(profiles, len(found.names), asked, bool(given))]
        checks += _member_checks(profiles, found, bool(given))
        method = _method(profiles, asked, bool(given), screen.summary or screen.bulk)
    resampled = "genes" if screen.summary or screen.bulk else "cells"
    unstable = f"Resampled {resampled} do not give these programs the same members:"
    return _with_stability(found, checks, warnings, method, unstable)


def _named_by_targets(found: Grouping, target: pd.Series) -> Grouping:
    """A name has its context only where a target's arms lead different programs."""
    targets = [list(target[arms].unique()) for arms in found.members.values()]
    leaders = Counter(own[0] for own in targets)
    named = [
        own if leaders[own[0]] == 1 else arms
        for own, arms in zip(targets, found.members.values(), strict=True)
    ]
    return replace(found, names=name_programs(named))


def _with_stability(
    found: Grouping, checks: list[Check], warnings: list[str], method: str, unstable: str
) -> Programs:
    """unstable: the words with which a warning of unstable programs begins."""
    stable = {name: float(found.stability[found.program == k].mean()) for k, name in enumerate(found.names)}
    if shaky := [name for name in found.names if stable[name] < UNSTABLE]:
        warnings = [*warnings, f"{unstable} {listed(shaky)}."]
    return Programs(found, stable, checks, warnings, method)


def _mostly_alone(profiles: Profiles, shifted: Grouping, asked: int | None) -> bool:
    """Whether the shifts left most perturbations alone, as when an intervention changes only a variance."""
    if not 2 <= len(shifted.program) <= 2 * (asked or MOST_PROGRAMS):
        return False
    measurable = list(compress(profiles.perturbations, profiles.signatures.measurable))
    accompanied = np.bincount(shifted.program)[shifted.program] > 1
    together = np.isin(shifted.perturbations, measurable) & accompanied
    return bool(together.mean() <= 0.5)


def _in_pairs(
    pairing: str, space: Measurements, layout: Layout, shifted: Grouping, asked: int | None, seed: int
) -> Grouping | None:
    """The programs that the module `pairing` finds, if any is a pair."""
    module, rank = importlib.import_module(pairing), np.argsort(-shifted.strength, kind="stable")
    members, each = [shifted.perturbations[row] for row in rank], np.arange(len(rank))
    _, data = space.sample(layout.environment(members), each, seed, module.PAIRING_SAMPLES)
    regroup = partial(module.group_in_pairs, nodes=asked, seed=seed)
    node = regroup(data)
    if node.max() + 1 == len(members):
        return None
    rows = np.argsort(data.environment, kind="stable")
    overlap = stability(node, (data.take(rows[half::2]) for half in (0, 1)), regroup)
    # A sign compares mean shifts, so it is kept only where those agreed.
    first = np.unique(node, return_index=True)[1][node]
    program, sign = shifted.program[rank], shifted.sign[rank]
    sign = np.where(program == program[first], sign * sign[first], 1)
    return Grouping.of(members, node, sign, shifted.strength[rank], overlap, each)


def _mean_changes(screen: Screen, singles: list[str], changes: np.ndarray, found: Grouping) -> pd.DataFrame:
    signed = found.sign[:, None] * changes[pd.Index(singles).get_indexer(found.perturbations)]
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


def _guide_checks(profiles: Profiles) -> list[Check]:
    return [(name, "guides disagree", detail) for name, detail in profiles.guide_conflicts.items()]


def _member_checks(profiles: Profiles, found: Grouping, given: bool) -> Iterator[Check]:
    singles, signatures, only_own = profiles.perturbations, profiles.signatures, profiles.only_own
    labels, names = found.labels(singles), found.names
    sign = orientation(signatures, labels, profiles.strength)
    for row, mixture in mixtures(signatures, labels, sign).items():
        parts = " and ".join(f"{part:.1f} parts of {names[program]}" for program, part in mixture.items())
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
    if summary:
        compared, resampling = "denoised changes", f"{GENE_RESAMPLES} resamples of the genes"
        ending = ". A program's loadings are its members' mean change."
    else:
        compared = (
            "mean shifts, whitened against the controls, without each one's own gene and corrected for "
            "sampling noise"
        )
        resampling = f"{CELL_RESAMPLES} bootstrap resamples of the cells"
        ending = ", times the chance of detecting the effect again."
    cut = f"cut at {profiles.threshold}; {number}"
    learned = f"average linkage on the absolute cosines of their {compared} ({cut})"
    if given:
        return (
            "Active perturbations were grouped into programs as the user specified. Stability is the mean "
            f"Jaccard index with the groups found in {resampling} by {learned}{ending}"
        )
    return (
        f"Active perturbations were grouped into programs by {learned}. Stability is the mean Jaccard index "
        f"of the groups over {resampling}{ending}"
    )
