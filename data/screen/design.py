"""The design of a screen: how many rows each condition has in each context, and whether that can answer."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from scipy import sparse

from crl_core.errors import InputError
from crl_core.layout import CONTROL, MIN_CELLS, Guides, arm, indicator
from crl_core.wording import counted, flag, listed
from crlflow.data.labels.conditions import NO_LABELS
from crlflow.data.labels.label_columns import Labelling
from crlflow.data.screen.samples import FEW_COMPARISONS, FEW_REPLICATES, check_samples, sample_design
from crlflow.data.vocabulary import Groupings, Request

# Their effects' covariance is held whole: 800 MB.
MOST_CROWDED_TARGETS = 10_000
NO_CONTROL_GUIDES = (
    "No control guides were found beside the targets, so the targets that are like the median one stand in for "
    "them. That is wrong if most targets do one and the same thing. If there are control guides, name them "
    "with --control or --mapping."
)
AS_SAMPLES = " If the rows are bulk samples, name the column of their replicates with --replicate."


def are_few(labelling: Labelling) -> bool:
    """Whether conditions have too few rows to be tested as cells, as bulk samples have."""
    sizes = (
        labelling.condition[labelling.called].groupby(_contexts(labelling)[labelling.called]).value_counts()
    )
    targets = labelling.targets
    n_targets = np.array([len(targets[name]) for _, name in sizes.index])
    controls, singles = sizes[n_targets == 0], sizes[n_targets == 1]
    return bool(singles.median() < MIN_CELLS) and not (controls.max() >= MIN_CELLS <= singles.max())


def _contexts(labelling: Labelling) -> pd.Series:
    return pd.Series(labelling.context, index=labelling.labels.index)


@dataclass(frozen=True)
class Design:
    """cells: `condition`, `context`, `guide` and, in a summary, `n_cells`."""

    cells: pd.DataFrame
    labelling: Labelling
    request: Request
    bulk: bool

    @cached_property
    def guides(self) -> Guides:
        """Those of the controls and the singles, or with many guides a cell all of them."""
        condition, parsed, targets = self.cells["condition"], self.labelling.parsed, self.labelling.targets
        if not self.labelling.crowded:
            alone = condition.isin([name for name, own in targets.items() if len(own) < 2])
            pairs = pd.MultiIndex.from_frame(
                self.cells[["condition", "guide"]][alone & (self.cells["guide"] != "")]
            )
            kinds = pairs.unique().sort_values()
            code = kinds.get_indexer(pd.MultiIndex.from_frame(self.cells[["condition", "guide"]]))
            return Guides(
                [guide for _, guide in kinds], [name for name, _ in kinds], indicator(code, len(kinds))
            )
        aims = {guide: own or (CONTROL,) for guide, own in parsed.meanings.items() if own is not None}
        kinds = sorted((target, guide) for guide, own in aims.items() for target in own)
        place = {kind: number for number, kind in enumerate(kinds)}
        code, labels = pd.factorize(self.labelling.labels.where(condition != ""))
        rows = [
            sorted({place[aim, guide] for guide in parsed.carried[label] for aim in aims[guide]})
            for label in labels
        ]
        columns, ends = np.concatenate([*rows, []]).astype(np.int32), np.cumsum([0, *map(len, rows), 0])
        carried = sparse.csr_array(
            (np.ones(len(columns), np.float32), columns, ends), (len(rows) + 1, len(kinds))
        )
        return Guides([guide for _, guide in kinds], [target for target, _ in kinds], carried[code])

    @cached_property
    def sizes(self) -> dict[str, pd.Series]:
        """In each context, each condition's cells, or those that carry each target. NaN where unknown."""
        called = self.cells[self.cells["condition"] != ""]
        if "n_cells" in called:
            return {
                name: rows["n_cells"].set_axis(rows["condition"]) for name, rows in called.groupby("context")
            }
        if not self.labelling.crowded:
            return {name: rows["condition"].value_counts() for name, rows in called.groupby("context")}
        code, names = pd.factorize(pd.Index(self.guides.targets))
        carries = (self.guides.carried @ indicator(code)) > 0
        cells = {
            name: carries[(self.cells["context"] == name).to_numpy()]
            for name in sorted(set(called["context"]))
        }
        sizes = {name: pd.Series(rows.sum(axis=0), index=names) for name, rows in cells.items()}
        return {name: own[own > 0] for name, own in sizes.items()}

    @cached_property
    def enough(self) -> dict[str, pd.Series]:
        """The same for the conditions and contexts that can be tested."""
        least = 0 if self.bulk else self.request.fewest_cells
        large = {name: sizes[~(sizes < least)] for name, sizes in self.sizes.items()}
        return {name: sizes for name, sizes in large.items() if not name or self.singles(sizes)}

    @property
    def small(self) -> dict[str, int]:
        """The rows of the others."""
        return {
            arm(name, context) if name != CONTROL or not context else f"{CONTROL} in {context}": int(size)
            for context, sizes in self.sizes.items()
            for name, size in sizes.drop(self.enough[context].index if context in self.enough else [])
            .sort_index()
            .items()
        }

    @property
    def rare(self) -> pd.Series:
        """The rows that are left out for that. A cell with many guides informs the others that it has."""
        context, condition = self.cells["context"], self.cells["condition"]
        kept = [(name, each) for name, sizes in self.enough.items() for each in sizes.index]
        is_kept = (
            context.isin(self.enough)
            if self.labelling.crowded
            else pd.MultiIndex.from_arrays([context, condition]).isin(kept)
        )
        return (condition != "") & ~is_kept

    def singles(self, sizes: pd.Series) -> list[str]:
        targets = self.labelling.targets
        return sorted(
            name
            for name in sizes.index
            if name != CONTROL and (self.labelling.crowded or len(targets[name]) == 1)
        )

    def check(self, groupings: Groupings, covariates: pd.DataFrame, advice: str) -> list[str]:
        """Refuse what cannot be answered, and give warnings. advice: ends a refusal for too few cells."""
        if self.request.context and not self.request.ratios:
            self._check_contexts()
        self._check_sizes(advice)
        warnings = [
            f"No perturbation of one target has enough {'samples' if self.bulk else 'cells'} where "
            f"{self.request.context} is {name!r}, so that context is left out."
            for name in self.sizes
            if name not in self.enough
        ]
        for context, sizes in self.enough.items():
            where, singles = f" in {context!r}" * bool(context), self.singles(sizes)
            rows = np.flatnonzero(
                (self.cells["context"] == context) & self.cells["condition"].isin([CONTROL, *singles])
            )
            if self.request.replicate:
                warnings += self._check_replicates(groupings, context, singles, where)
            if self.bulk:
                condition = pd.Index([CONTROL, *singles]).get_indexer(self.cells["condition"].iloc[rows])
                design = sample_design(groupings, covariates, rows, condition)[1]
                warnings += check_samples(
                    design, singles, [*groupings.populations, *groupings.samples, *covariates], where
                )
        if self.labelling.crowded and self._control_cells(beside_targets=True) < MIN_CELLS:
            warnings.append(NO_CONTROL_GUIDES)
        return warnings

    def _control_cells(self, beside_targets: bool) -> int:
        has_control = self.guides.carried @ (self.guides.target_among([CONTROL]) == 0) > 0
        return int(np.sum(has_control & ((self.cells["condition"] != CONTROL) | (not beside_targets))))

    def _check_contexts(self) -> None:
        least, name = 1 if self.bulk else MIN_CELLS, self.request.context
        controls = {
            context: sizes.get(CONTROL, 0) for context, sizes in self.sizes.items() if context in self.enough
        }
        bare = [context for context, count in controls.items() if count < least]
        # With many guides a cell, a library without control guides has a baseline all the same.
        if bare and not (self.labelling.crowded and not any(controls.values())):
            found = (
                "no controls"
                if not controls[bare[0]]
                else f"only {controls[bare[0]]:.0f} controls, of the {least} needed,"
            )
            others = [context for context in controls if context not in bare]
            remedy = (
                f"Take the others with --where, as in {flag('where', f'{name}={others[0]}')}, or"
                if others
                else "Check --control, or"
            )
            raise InputError(
                f"--context: there are {found} where {name} is {listed(bare, 5)}. Each context needs its own, "
                f"or a perturbation cannot be told from the context itself. {remedy} leave out --context if "
                "one set of controls serves all."
            )

    def _check_sizes(self, advice: str) -> None:
        labelling, request = self.labelling, self.request
        sizes = pd.concat([pd.Series(dtype=float), *self.sizes.values()])
        controls, others = (
            sizes[sizes.index == CONTROL].sum(min_count=1) if CONTROL in sizes else 0,
            sizes[sizes.index != CONTROL],
        )
        if controls < request.fewest_cells and labelling.column == NO_LABELS:
            raise InputError(
                f"There are {controls:.0f} usable cells, and at least {request.fewest_cells} are needed. Check "
                "that the input has a row for each cell, and check --where."
            )
        needs_controls = not (labelling.column == NO_LABELS or labelling.crowded or request.ratios)
        if needs_controls and controls < (least := 1 if self.bulk else MIN_CELLS):
            raise InputError(
                f"There are {controls:.0f} usable control cells, labelled "
                f"{listed(labelling.parsed.controls, 5)}, and at least {least} are needed. Check --control "
                f"and --where, or add lanes.{advice}"
            )
        if request.labels_optional:
            return
        if others.empty:
            raise InputError(
                f"There are no perturbations: the column {labelling.column!r} holds only controls and cells "
                f"without a call ({listed(labelling.parsed.targets)}). Check --perturbation and --where."
            )
        if not any(map(self.singles, self.enough.values())):
            largest = ", ".join(f"{name} has {size:.0f}" for name, size in others.nlargest(5).items())
            raise InputError(
                f"There are no perturbations of one target{f' with at least {MIN_CELLS} cells' * (not self.bulk)} in the column "
                f"{labelling.column!r}: {largest}. If these are guides, or names with a joining sign in them, "
                f"give their targets with --mapping.{advice}"
            )
        if labelling.crowded and len(others) > MOST_CROWDED_TARGETS:
            raise InputError(
                f"With many guides a cell, at most {MOST_CROWDED_TARGETS:,} targets are estimated together, "
                f"counted once in each context, and this screen has {len(others):,}. Take a part of it with --where."
            )

    def _check_replicates(
        self, groupings: Groupings, context: str, singles: list[str], where: str
    ) -> list[str]:
        name, inside = (
            groupings.replicate,
            (self.cells["context"] == context) & (self.cells["condition"] != ""),
        )
        replicate = groupings.table[name][inside].astype(str)
        if replicate.nunique() < 2:
            raise InputError(
                f"--replicate: {name!r} has the one value {replicate.iloc[0]!r}{where}, so nothing is replicated."
            )
        if self.labelling.crowded or self.request.ratios:
            return []
        held = replicate.groupby(self.cells["condition"][inside]).agg(frozenset)
        if alone := [
            single for single in singles if len(held[single]) == 1 and not held[single] & held[CONTROL]
        ]:
            raise InputError(
                f"--replicate: {listed(alone, 5)}{where} {'is' if len(alone) == 1 else 'are each'} confounded "
                f"with a replicate. All of {alone[0]!r} lies where {name} is {min(held[alone[0]])!r}, without "
                "controls, so its effect cannot be told from that culture's own. Repeat it in a second replicate, "
                "or leave it out by giving it an empty target in --mapping."
            )
        sizes = held[[CONTROL, *singles]].map(len)
        comparisons = (sizes - 1).sum() - max(len(held[CONTROL] & frozenset().union(*held[singles])) - 1, 0)
        if comparisons < 1 and not self.bulk:
            raise InputError(
                f"--replicate: no perturbation{where} is in two replicates of {name!r}, so nothing shows how "
                "its effect would vary between cultures. Add a replicate, or leave the flag out."
            )
        return [FEW_REPLICATES.format(where)] * bool(comparisons <= FEW_COMPARISONS and not self.bulk)

    def describe(self, groupings: Groupings) -> str:
        """In a sentence, for the receipt."""
        return "; ".join(self._facts(groupings))

    def _facts(self, groupings: Groupings) -> Iterator[str]:
        called = self.cells["condition"] != ""
        if self.labelling.crowded:
            each = self.guides.carried.sum(axis=1)[called.to_numpy()].mean()
            yield (
                f"many guides a cell ({each:.1f} on average, and a control guide in "
                f"{counted(self._control_cells(False), 'cell')}), so each target is estimated beside the others"
            )
        elif self.labelling.is_summary:
            yield "one row a condition"
        else:
            yield "bulk samples" if self.bulk else "one perturbation a cell, or a designed combination"
        if self.request.ratios:
            yield "log ratios to the controls, on your word"
        if name := groupings.replicate:
            each = (
                groupings.table[name][called]
                .groupby([self.cells["context"], self.cells["condition"]])
                .nunique()
            )
            number = (
                f"{each.median():g} in the typical condition"
                if not self.labelling.crowded
                else f"{groupings.table[name][called].nunique()} in all"
            )
            yield f"the replicates of {name!r} ({number}) are the unit of inference"
        elif self.bulk:
            yield "each row is a replicate"
        if self.request.context:
            yield f"{counted(len(self.enough), 'context')}, each with its own controls"
