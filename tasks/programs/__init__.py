"""Stage `programs`: group the active perturbations by the hidden program that they act on."""

import importlib
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import compress
from pathlib import Path

import numpy as np
import pandas as pd

from crl_core.layout import Layout
from crl_core.programs.grouping import Grouping, name_programs, stability
from crl_core.programs.profiles import MOST_MODELLED, Profiles, profile_cells, profile_changes
from crl_core.programs.structure import Structure, find_programs
from crl_core.targets import aimed
from crl_core.wording import listed
from crlflow.data.cache.store import Draft, Ref
from crlflow.data.vocabulary import Screen
from crlflow.tasks.effects import Check, Effects
from crlflow.tasks.measurements import Measurements
from crlflow.tasks.preprocess import Prepared
from crlflow.tasks.programs import genes, wording
from crlflow.tasks.programs.genes import Genes
from crlflow.tasks.programs.given import given_groups
from crlflow.tasks.summaries import open_summary

# The customary Jaccard index below which a cluster is not trusted.
UNSTABLE = 0.6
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
    # The rest is for programs that were found from shifts. Others have a fit each, and no member in common.
    genes: Genes | None = None
    fitted: Grouping | None = None
    several: pd.DataFrame | None = None
    family: list[int] | None = None
    # The share of each active perturbation's squared shift that lies along the shared responses, if any.
    shared: dict[str, float] = field(default_factory=dict)

    @property
    def modelled(self) -> Grouping:
        """The first programs, which the causal model is fitted on, and their members that have no other."""
        return self.fitted or self.grouping

    @property
    def memberships(self) -> pd.DataFrame:
        if self.several is not None:
            return self.several
        table = self.members.assign(weight=1.0, se=np.nan, support=np.nan)
        return table[["perturbation", "program", "weight", "se", "support", "sign"]]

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
        changes, variances = (
            np.vstack([getattr(each, name) for each in singles]) for name in ("changes", "variances")
        )
        noise = np.mean([each.gene_noise for each in singles], axis=0)
        profiles = profile_changes(tests, changes, variances, noise, seed)
        structure = _structure(screen, profiles, target, asked, given)
        of_genes = genes.of_changes(screen, changes, np.flatnonzero(tests.active), profiles, structure)
        return _described(screen, profiles, structure, of_genes, asked, bool(given), warnings)

    prepared, continuous = preprocess.load(Prepared), screen.scale == "continuous"
    guide = screen.cells["guide"].to_numpy(object)
    if prepared.entries:
        guide = np.array([*screen.guides.names * len(screen.contexts), ""], object)[prepared.entries.guide]
    profiles = profile_cells(prepared, preprocess, tests, continuous, seed, guide)
    structure = _structure(screen, profiles, target, asked, given)
    of_genes = genes.of_cells(screen, prepared, preprocess, profiles, structure)
    found = _described(screen, profiles, structure, of_genes, asked, bool(given), warnings)
    if pairing and not given and _mostly_alone(profiles, found.grouping, asked):
        space = Measurements.open(inputs, ingest, screen, prepared)
        if pairs := _in_pairs(pairing, space, prepared.layout, found.grouping, asked, seed):
            unstable = "Half of the samples give other pairs than"
            return _with_stability(pairs, wording.guide_checks(profiles), [GUESSED], PAIRED, unstable)
    return found


def _structure(
    screen: Screen, profiles: Profiles, target: pd.Series, asked: int | None, given: dict[str, str] | None
) -> Structure:
    """target: of each perturbation, which with contexts is an arm."""
    # What follows the target in an arm's name is its context.
    aims = [
        (gene + name.removeprefix(own), way)
        for name, own in target[profiles.perturbations].items()
        for gene, way in [aimed(own)]
    ]
    found = find_programs(profiles, asked, given, aims)
    if not any(screen.contexts) or given is not None:
        return found
    grouping = _named_by_targets(found.grouping, target)
    modelled = replace(found.modelled, names=grouping.names[: len(found.modelled.names)])
    return replace(found, grouping=grouping, modelled=modelled)


def _described(
    screen: Screen,
    profiles: Profiles,
    found: Structure,
    of_genes: Genes,
    asked: int | None,
    given: bool,
    warnings: list[str],
) -> Programs:
    checks = wording.guide_checks(profiles)
    method = "No perturbation had a detectable effect, so there are no programs." * bool(screen.singles)
    if profiles.perturbations:
        warnings = [*warnings, *wording.number_warnings(profiles, found, asked)]
        checks += wording.member_checks(profiles, found, given)
        method = wording.method(profiles, found, asked, given)
    resampled = "genes" if screen.summary or screen.bulk else "cells"
    unstable = f"Resampled {resampled} do not give these programs the same members:"
    shares = np.minimum(np.sum(found.shared**2, axis=1) / profiles.signatures.energy, 1).tolist()
    return replace(
        _with_stability(found.grouping, checks, warnings, method, unstable),
        genes=of_genes,
        fitted=found.modelled,
        several=pd.DataFrame(found.memberships(profiles.perturbations)),
        family=found.family.tolist(),
        shared=dict(zip(profiles.perturbations, shares, strict=True)) if found.shared.size else {},
    )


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
    if not 2 <= len(shifted.program) <= 2 * (asked or MOST_MODELLED):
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
