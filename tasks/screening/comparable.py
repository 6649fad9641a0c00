"""Which controls each cell is compared with, and which cells have none that are like them."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from crl_core.arrays import Index, Mask
from crlflow.data.labels.groupings import REPLICATE, lacks_controls, refines
from crlflow.data.vocabulary import CONTROL, MIN_CELLS, Screen

GUIDES, BATCHES, CULTURES = "guides", "batches", "each condition's replicates"


def incomparable(screen: Screen, batch: Index, condition: pd.Series) -> Iterator[tuple[str, Mask]]:
    """Reasons to leave cells out, each judged on what the caller has left of `condition` so far."""
    table, control = screen.groupings.table, (condition == CONTROL).to_numpy()
    for name in screen.groupings.populations:
        yield f"no controls with the same {name}", lacks_controls(pd.factorize(table[name])[0], control)
    for name in screen.covariates:
        values = screen.covariates[name].reset_index(drop=True)
        seen = values[control].groupby(batch[control]).agg(["min", "max"])
        if (seen["min"] == seen["max"]).all():
            yield (
                f"no controls with the same {name}",
                ~values.eq(seen["min"].reindex(batch).to_numpy()).to_numpy(),
            )

    lacking = lacks_controls(batch, (condition == CONTROL).to_numpy())
    elsewhere = pd.Series(~lacking).groupby(condition).transform("sum").to_numpy() >= MIN_CELLS
    yield "in a batch without controls", lacking & elsewhere
    for name, unit in find_units(screen, batch, condition).items():
        if name not in (GUIDES, CULTURES) and not _is_replicated(unit, batch * (name != BATCHES), condition):
            alone = ~np.isin(unit, unit[condition == CONTROL])
            yield f"in {name} without controls or replicates", alone


def find_units(screen: Screen, batch: Index, condition: pd.Series) -> dict[str, Index]:
    """Each cell's unit of every kind that the batches' baselines do not account for; -1 for none."""
    kept, table = (condition != "").to_numpy(), screen.groupings.table
    if not screen.singles:
        return {}
    units = {
        f"values of {name!r}": pd.factorize(table[name])[0]
        for name in screen.groupings.samples
        if not refines(batch[kept], table[name][kept])
    }
    if not np.isin(batch[kept], batch[condition == CONTROL]).all():
        units[BATCHES] = batch
    units[GUIDES] = pd.factorize(screen.cells["guide"].mask(screen.cells["guide"] == ""))[0]
    replicates = [name for name in screen.groupings.samples if REPLICATE.search(name)]
    if replicates := [table[name] for name in replicates if refines(batch[kept], table[name][kept])]:
        units[CULTURES] = (
            table.groupby([condition.to_numpy(), *replicates], observed=True).ngroup().to_numpy()
        )
    distinct: dict[str, Index] = {}
    for name, unit in units.items():
        repeats = any(
            refines(unit[kept], u[kept]) and refines(u[kept], unit[kept]) for u in distinct.values()
        )
        if not repeats and len(np.unique(unit[kept & (unit >= 0)])) > 1:
            distinct[name] = np.where(kept, unit, -1)
    return distinct


def _is_replicated(unit: Index, batch: Index, condition: pd.Series) -> bool:
    """Whether a perturbation, or the controls of one batch, are in several units."""
    studied = (unit >= 0) & ~condition.str.contains("+", regex=False).to_numpy()
    keys = [condition[studied].to_numpy(), (batch * (condition == CONTROL).to_numpy())[studied]]
    return bool(pd.Series(unit[studied]).groupby(keys).nunique().max() > 1)
