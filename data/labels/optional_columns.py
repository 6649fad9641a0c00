"""The optional columns: guide, depth and covariates. An unclear one is a warning, never a refusal."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from crl_core.arrays import Vector
from crl_core.errors import InputError
from crl_core.preprocessing.normalisation import Scale
from crl_core.wording import listed
from crlflow.data.labels.control_words import is_no_call
from crlflow.data.labels.label_columns import Labelling
from crlflow.data.readers.column_names import (
    DEPTH_NAMES,
    GUIDE_NAMES,
    among,
    as_text,
    commonest,
    find_column,
    plain,
)

# A comma that cannot be grouping thousands.
DECIMAL_COMMA = r"-?(?:0,\d+|\d+,(?:\d\d?|\d{4,}))"
# A covariate of text becomes a column for each level. More levels than this is an identifier.
MOST_LEVELS = 50
# Correction and rounding may push a few cells' sums past their recorded depth, but not many.
MOST_OVER_DEPTH = 0.01


@dataclass
class ColumnFinder:
    """Reads columns of the cells in `obs`, and keeps account of what it chose in `columns` and `warnings`."""

    obs: pd.DataFrame
    labelling: Labelling
    columns: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.condition, self.called = self.labelling.condition, self.labelling.called


class OptionalColumns(ColumnFinder):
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
            is_measured = is_numeric and len(levels) > self.called.sum() / 2
            are_few = len(levels) <= MOST_LEVELS and not is_measured
            if self.labelling.marks_controls(text) if are_few else not is_numeric:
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

    def _numbers(self, name: str) -> Vector:
        column = self.obs[name]
        if column.dtype.kind not in "biuf":
            text = as_text(column).fillna("")
            has_decimal_commas = text.str.fullmatch(DECIMAL_COMMA).any()
            column = pd.to_numeric(
                text.str.replace(",", ".") if has_decimal_commas else text, errors="coerce"
            )
        return column.to_numpy(float, na_value=np.nan)
