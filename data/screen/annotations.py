"""Tables of cells or genes, in a form that an h5ad file can hold."""

import pandas as pd
from pandas.api.types import infer_dtype, is_numeric_dtype

# HDF5 would take a slash in a column's name for a path.
SLASH = "\N{DIVISION SLASH}"


def storable(table: pd.DataFrame) -> pd.DataFrame:
    """A copy in which whatever is neither numbers nor text is text. Missing values stay missing."""
    columns = {str(name).replace("/", SLASH): _column(values).array for name, values in table.items()}
    name = table.index.name
    index = table.index.astype(str).rename(name if isinstance(name, str) and name not in columns else None)
    return pd.DataFrame(columns, index=index)


def _column(values: pd.Series) -> pd.Series:
    if values.dtype == object:
        values = values.infer_objects()
    kinds = values.cat.categories if isinstance(values.dtype, pd.CategoricalDtype) else values
    if is_numeric_dtype(kinds) or (infer_dtype(kinds, skipna=False) == "string" and not kinds.hasnans):
        return values
    return values.astype(object).map(str, na_action="ignore").astype("category")
