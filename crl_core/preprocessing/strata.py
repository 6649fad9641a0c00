"""Which groups of cells get a baseline of their own, and which are units that vary at random."""

from dataclasses import dataclass, field

import numpy as np

from crl_core.arrays import Index, Mask
from crl_core.layout import MIN_CELLS, Guides, Layout, crossed, refines

GUIDES, BATCHES, CULTURES = "guides", "batches", "each condition's replicates"
# The fewest controls from which a stratum gets its own baseline. The tests allow for that baseline's error.
STRATUM_CONTROLS = 3
# The share of the perturbed cells that must keep controls of their own under the first column, and under
# each further one. Only power depends on these: a column that is not a stratum is a random effect.
FIRST_KEEPS, FURTHER_KEEPS = 0.5, 0.9


@dataclass(frozen=True)
class CellGroups:
    """The ways in which cells are grouped, each a code for every cell under its column's name."""

    guide: Index  # -1 where it is not known
    samples: dict[str, Index]  # batches, lanes, wells, donors
    replicates: list[str]  # the samples that are cultures grown apart
    populations: dict[str, Index] = field(default_factory=dict)  # never compared with each other's controls
    clusters: dict[str, Index] = field(default_factory=dict)  # found from the expression, coarsest first
    guides: Guides | None = None  # by name, where they are known

    def take(self, rows: Index) -> "CellGroups":
        """The same for some cells, with the codes running from 0 again."""
        samples, populations, clusters = (
            {name: np.unique(code[rows], return_inverse=True)[1] for name, code in columns.items()}
            for columns in (self.samples, self.populations, self.clusters)
        )
        guides = self.guides and self.guides.take(rows)
        return CellGroups(self.guide[rows], samples, self.replicates, populations, clusters, guides)


def stratify(
    always: dict[str, Index], if_possible: dict[str, Index], control: Mask, called: Mask
) -> tuple[Index, list[str]]:
    """Each cell's stratum, and the columns whose combinations the strata are. Only `called` cells decide."""
    strata, used, kept = np.zeros(len(control), int), list[str](), 1.0
    for name, values in (always | if_possible).items():
        if refines(strata[called], values[called]):
            continue
        replaces = refines(values[called], strata[called])
        finer = values if replaces else crossed(strata, values)
        share = _share_with_controls(finer, control, called & ~control)
        if name in always or share >= kept * (FURTHER_KEEPS if set(used) - set(always) else FIRST_KEEPS):
            strata, used, kept = finer, [name] if replaces else [*used, name], share
    return strata, used


def lacks_controls(group: Index, control: Mask) -> Mask:
    """The cells of the groups that hold too few controls for a baseline."""
    return np.bincount(group, control)[group] < STRATUM_CONTROLS


def _share_with_controls(stratum: Index, control: Mask, perturbed: Mask) -> float:
    served = ~lacks_controls(stratum, control)
    if np.sum(served & control) < MIN_CELLS:
        return 0.0
    return float(served[perturbed if perturbed.any() else control].mean())


def find_units(layout: Layout, groups: CellGroups) -> dict[str, Index]:
    """Each cell's unit of every kind that the batches' baselines do not account for; -1 for none."""
    if not layout.singles:
        return {}
    kept, batch = layout.kept, layout.batch
    loose = [name for name, sample in groups.samples.items() if not refines(batch[kept], sample[kept])]
    units = {f"values of {name!r}": groups.samples[name] for name in loose}
    if not np.isin(batch[kept], batch[layout.control]).all():
        units[BATCHES] = batch
    units[GUIDES] = groups.guide
    if replicates := [groups.samples[name] for name in groups.replicates]:
        units[CULTURES] = crossed(layout.conditions[1], *replicates)
    distinct: dict[str, Index] = {}
    for name, unit in units.items():
        repeats = any(
            refines(unit[kept], u[kept]) and refines(u[kept], unit[kept]) for u in distinct.values()
        )
        if not repeats and len(np.unique(unit[kept & (unit >= 0)])) > 1:
            distinct[name] = np.where(kept, unit, -1)
    return distinct


def is_replicated(layout: Layout, kind: str) -> bool:
    """Whether a perturbation, or the controls of one batch, are in several units of a kind."""
    unit, batch = layout.units[kind], layout.batch * layout.control * (kind != BATCHES)
    studied = (unit >= 0) & (layout.code >= 0)
    return not refines(crossed(layout.code, batch)[studied], unit[studied])
