"""The optional columns: batch, guide, depth and covariates. An unclear one is a warning, never a refusal."""

import re
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from crl_core.arrays import Mask, Vector
from crl_core.errors import InputError
from crlflow.data.columns import (
    BATCH_NAMES,
    DEPTH_NAMES,
    GUIDE_NAMES,
    MISSING,
    POPULATION_NAMES,
    SAMPLE_NAMES,
    among,
    as_text,
    commonest,
    find_column,
    plain,
)
from crlflow.data.label_columns import Labelling
from crlflow.data.label_words import is_no_call
from crlflow.data.lanes import LANE
from crlflow.data.screen import CONTROL, MIN_CELLS, Scale
from crlflow.data.wording import flag, listed

UNKNOWN_BATCH = "unknown"
AROUND_BARCODE = re.compile(r"(.*?)[ACGT]{12,}(.*)")
CELL_TYPE = re.compile(r"cell[-_. ]?(?:type|line)", re.IGNORECASE)
# A comma that cannot be grouping thousands.
DECIMAL_COMMA = r"-?(?:0,\d+|\d+,(?:\d\d?|\d{4,}))"
# A second population smaller than this share is a few stray cells, not a mixture.
SMALLEST_POPULATION = 0.02
# A covariate of text becomes a column for each level. More levels than this is an identifier.
MOST_LEVELS = 50
# Correction and rounding may push a few cells' sums past their recorded depth, but not many.
MOST_OVER_DEPTH = 0.01


@dataclass
class Design:
    """Reads the optional columns of the cells in `obs`, and keeps account of what it chose."""

    obs: pd.DataFrame
    labelling: Labelling
    columns: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    @property
    def called(self) -> Mask:
        return (self.labelling.condition != "").to_numpy()

    def batch(self, asked: str | None) -> pd.Series:
        """Each cell's batch: the named or recognised column, within the lanes; "" if there is one batch."""
        none = pd.Series("", index=self.obs.index)
        if asked is None:
            name, batch = self._usual_batch() or ("", none)
            if LANE in self.obs and not _refines(batch, self.obs[LANE]):
                lane = self.obs[LANE].astype(str)
                is_finer = not _refines(lane, batch)
                name, batch = (f"{LANE} and {name}", lane + "/" + batch) if is_finer else (LANE, lane)
        else:
            name = asked and find_column(self.obs, asked, "batch")
            batch = self._levels(name) if name else none
        sizes = batch[self.called].value_counts()
        if len(sizes) < 2:
            return none
        if sizes.median() < 2:
            raise InputError(
                f"--batch: {name!r} has {len(sizes):,} values for {sizes.sum():,} cells, so it names no "
                "batches. Give a measurement with --covariates."
            )
        self.columns["batch"] = name
        if UNKNOWN_BATCH in sizes:
            self.warnings.append(
                f"{sizes[UNKNOWN_BATCH]:,} cells have no {name}, and form a batch of their own."
            )
        if bare := sorted(set(sizes.index) - set(batch[self.labelling.condition == CONTROL])):
            self.warnings.append(
                f"The batches {listed(bare, 5)} have no controls, so what their perturbations do is hard to "
                "tell from what the batch does."
            )
        return batch

    def guide(self, asked: str | None) -> pd.Series:
        """Each cell's guide: the named or recognised column, or its label when the labels are guides."""
        names = among(self.obs.columns, GUIDE_NAMES) if asked is None else [asked] if asked else []
        names = [find_column(self.obs, name, "guide") for name in names]
        if asked is None and self.labelling.parsed.guides and self.labelling.column in self.obs:
            names.append(self.labelling.column)
        if not names:
            return pd.Series("", index=self.obs.index)
        self.columns["guide"] = max(names, key=lambda name: self.obs[name].nunique())
        guide = as_text(self.obs[self.columns["guide"]]).fillna("")
        return guide.where(~guide.isin([name for name in guide.unique() if is_no_call(name)]), "")

    def depth(self, asked: str | None, scale: Scale, total: Vector | None) -> Vector | None:
        """The named or recognised depth column. `total` is each cell's sum over the genes, if known yet."""
        if asked is not None:
            return self._asked_depth(find_column(self.obs, asked, "depth"), scale, total) if asked else None
        for name in among(self.obs.columns, DEPTH_NAMES) if scale != "continuous" else []:
            depth = self._numbers(name)
            # Some labs count a guide's UMIs under this name, and only counts can show which is meant.
            if scale != "counts" and plain(name) == "umicount":
                continue
            # The sum of the matrix under another name says nothing of the genes that a panel lacks.
            if total is not None and np.allclose(depth[self.called], total[self.called], rtol=1e-5):
                continue
            if fault := self._not_positive(depth, total) or self._too_small(depth, scale, total):
                self.warnings.append(f"The column {name!r} is not used as the depth: {fault}.")
                continue
            self.columns["depth"] = name
            return depth
        return None

    def covariates(self, asked: tuple[str, ...]) -> pd.DataFrame:
        """The covariates as numbers. A column of text gives an indicator for each level but the commonest."""
        columns: dict[str, Vector] = {}
        names = list(dict.fromkeys(find_column(self.obs, name, "covariates") for name in asked))
        for name in names:
            values, text = self._numbers(name), as_text(self.obs[name]).fillna("")
            is_numeric = np.isfinite(values[self.called]).mean() > 0.5
            if missing := int(
                (~np.isfinite(values) if is_numeric else (text == "").to_numpy())[self.called].sum()
            ):
                raise InputError(
                    f"--covariates: {name!r} has no value in {missing:,} cells. Fill them in, or drop it."
                )
            levels = commonest(text[self.called])
            if self._marks_controls(text) if len(levels) <= MOST_LEVELS else not is_numeric:
                raise InputError(
                    f"--covariates: {name!r} holds labels ({listed(levels, 3)}), and adjusting for them "
                    "would remove the effects. Drop it, or give it with --batch if it names batches."
                )
            if len(levels) < 2:
                self.warnings.append(f"The covariate {name!r} is the same in every cell, and is not used.")
            elif is_numeric:
                columns[name] = np.where(np.isfinite(values), values, values[self.called].mean())
            else:
                columns |= {f"{name}={level}": (text == level).to_numpy(float) for level in levels[1:]}
        if columns:
            self.columns["covariates"] = ", ".join(names)
        return pd.DataFrame(columns, index=self.obs.index)

    def check_populations(self) -> None:
        """Warn when a column says that the cells come from several studies, cell types or treatments."""
        mixed = {}
        cell_types = [
            name for name in self.obs if CELL_TYPE.search(name) and self.obs[name].dtype.kind != "f"
        ]
        for name in among(self.obs.columns, [*POPULATION_NAMES, "condition"]) + cell_types:
            values = as_text(self.obs[name])
            shares = values[self.called].value_counts(normalize=True)
            # Such a column may only restate the labels, with a value of its own for the controls.
            restates = plain(name) in ("condition", "treatment", "perturbationtype") and self._marks_controls(
                values
            )
            if shares.iloc[1:].sum() < SMALLEST_POPULATION or restates or name == self.labelling.column:
                continue
            if not self._spells_labels(values):
                mixed[name] = shares.index
        if mixed:
            name = next(iter(mixed))
            found = "; ".join(f"{column!r} has {listed(values, 4)}" for column, values in mixed.items())
            self.warnings.append(
                f"The cells seem to mix studies, cell types or treatments: {found}. Analyse one population "
                f"at a time, as in {flag('where', f'{name}={mixed[name][0]}')}."
            )

    def _spells_labels(self, values: pd.Series) -> bool:
        """Whether each value belongs to one condition, and so does each condition to one value."""
        pairs = set(zip(values[self.called], self.labelling.condition[self.called], strict=True))
        return len(pairs) > 2 and all(len(set(side)) == len(pairs) for side in zip(*pairs, strict=True))

    def _marks_controls(self, values: pd.Series) -> bool:
        """Whether the controls share no value with the perturbed cells."""
        is_control = (self.labelling.condition == CONTROL).to_numpy()
        perturbed = values[self.called & ~is_control]
        return len(perturbed) > 0 and set(values[is_control].dropna()).isdisjoint(perturbed)

    def _asked_depth(self, name: str, scale: Scale, total: Vector | None) -> Vector:
        depth = self._numbers(name)
        if fault := self._not_positive(depth, total):
            raise InputError(f"--depth: {name!r} cannot be the depth: {fault}. Correct it, or drop the flag.")
        if fault := self._too_small(depth, scale, total):
            self.warnings.append(f"The column {name!r} is used as the depth, although {fault}.")
        self.columns["depth"] = name
        return depth

    def _not_positive(self, depth: Vector, total: Vector | None) -> str:
        """A depth may be zero only in a cell that is empty, or not yet known to be otherwise."""
        may_be_empty = depth == 0 if total is None else total == 0
        bad = int((self.called & ~may_be_empty & ~(np.isfinite(depth) & (depth > 0))).sum())
        return f"it is not a positive number in {bad:,} cells" if bad else ""

    def _too_small(self, depth: Vector, scale: Scale, total: Vector | None) -> str:
        if scale != "counts" or total is None or np.mean((total > depth + 1)[self.called]) <= MOST_OVER_DEPTH:
            return ""
        return "it is less than the sum of the genes in many cells"

    def _usual_batch(self) -> tuple[str, pd.Series] | None:
        found = {name: self._levels(name) for name in among(self.obs.columns, BATCH_NAMES)}
        for name in [name for name, batch in found.items() if batch[self.called].value_counts().median() < 2]:
            self.warnings.append(
                f"The column {name!r} is not used as the batch: it has a value for each cell."
            )
            del found[name]
        found = {name: batch for name, batch in found.items() if batch[self.called].nunique() > 1}
        if not found:
            guesses = {name: self._levels(name) for name in among(self.obs.columns, SAMPLE_NAMES)}
            guesses |= {} if LANE in self.obs else self._batch_in_names()
            return next(
                ((name, batch) for name, batch in guesses.items() if self._all_have_controls(batch)), None
            )
        finest = [name for name in found if all(_refines(found[name], other) for other in found.values())]
        name = (finest or list(found))[0]
        if not finest:
            self.warnings.append(
                f"The columns {listed(found)} could each be the batch. {name!r} is used; --batch names "
                "another."
            )
        return name, found[name]

    def _batch_in_names(self) -> dict[str, pd.Series]:
        """What stands around the barcode in a cell's name, which is how merged lanes are told apart."""
        if not AROUND_BARCODE.fullmatch(self.obs.index[0]):
            return {}
        parts = self.obs.index.str.extract(AROUND_BARCODE).fillna("")
        return {"the cells' names": (parts[0] + parts[1]).str.strip("-_.:").set_axis(self.obs.index)}

    def _all_have_controls(self, batch: pd.Series) -> bool:
        controls = (self.labelling.condition == CONTROL)[self.called].groupby(batch[self.called]).sum()
        return len(controls) > 1 and controls.min() >= MIN_CELLS

    def _levels(self, name: str) -> pd.Series:
        return as_text(self.obs[name]).fillna(UNKNOWN_BATCH).replace(list(MISSING), UNKNOWN_BATCH)

    def _numbers(self, name: str) -> Vector:
        column = self.obs[name]
        if column.dtype.kind not in "biuf":
            text = as_text(column).fillna("")
            has_decimal_commas = text.str.fullmatch(DECIMAL_COMMA).any()
            column = pd.to_numeric(
                text.str.replace(",", ".") if has_decimal_commas else text, errors="coerce"
            )
        return column.to_numpy(float, na_value=np.nan)


def _refines(fine: pd.Series, coarse: pd.Series) -> bool:
    """Whether each value of `fine` lies within one value of `coarse`."""
    return bool((coarse.groupby(fine, observed=True).nunique() <= 1).all())
