"""Bulk samples: which rows are one replicate, and which columns are blocks of the linear model."""

from dataclasses import replace

import numpy as np
import pandas as pd

from crl_core.arrays import Index
from crl_core.effects.samples import SampleDesign
from crl_core.layout import CONTROL, crossed, refines
from crl_core.preprocessing.normalisation import group_means
from crlflow.data.vocabulary import Groupings


def with_blocks(groupings: Groupings, cells: pd.DataFrame) -> Groupings:
    """The groupings whose `samples` are blocks, and whose `replicate` joins repeated measurements.

    A column whose every value has one condition, such as a clone, is no block, and nor are replicates that
    the perturbations do not share with the controls.
    """
    called = (cells["condition"] != "").to_numpy()
    table, rows = groupings.table[called], cells[called]
    arm = pd.factorize(rows["condition"] + "\n" + rows["context"])[0]
    codes = {name: pd.factorize(table[name])[0] for name in groupings.samples}
    nested = [name for name, code in codes.items() if refines(code, arm) and not refines(arm, code)]
    replicate = groupings.replicate or min(nested, key=lambda name: codes[name].max(), default="")
    blocks = [name for name in groupings.samples if name not in nested]
    if replicate in blocks:
        has_controls = (
            (rows["condition"] == CONTROL).groupby([rows["context"], codes[replicate]]).transform("any")
        )
        blocks = [name for name in blocks if name != replicate or has_controls.groupby(arm).any().all()]
    return replace(groupings, samples=blocks, replicate=replicate, clusters=[])


def sample_design(
    groupings: Groupings, covariates: pd.DataFrame, rows: Index, condition: Index
) -> tuple[Index, SampleDesign]:
    """The sample that each of the `rows` measures, and the samples' design. condition: of each row."""
    table = groupings.table.iloc[rows]
    blocks = [pd.factorize(table[name])[0] for name in groupings.populations + groupings.samples]
    unit = pd.factorize(table[groupings.replicate])[0] if groupings.replicate else np.arange(len(rows))
    sample = crossed(condition, unit, *blocks)
    measured = covariates.iloc[rows].to_numpy(float)
    measured = (measured - measured.mean(axis=0)) / np.where(
        measured.std(axis=0) > 0, measured.std(axis=0), 1
    )
    regressors = np.hstack([measured, *(np.eye(code.max() + 1)[code] for code in blocks)])
    first = np.unique(sample, return_index=True)[1]
    return sample, SampleDesign.of(condition[first], group_means(regressors, sample))
