"""One or several inputs as one screen: their cells in one table, and their values in one stream."""

from collections.abc import Iterator, Set
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from crl_core.arrays import Mask
from crl_core.errors import InputError
from crl_core.wording import listed, suggestion
from crlflow.data.labels.barcodes import unique_names
from crlflow.data.labels.calls import Calls, call_guides, cell_ranger_calls, read_calls, with_calls
from crlflow.data.labels.column_names import (
    BARCODE,
    as_text,
    commonest,
    find_column,
    holds_labels,
    match_column,
)
from crlflow.data.readers.formats import holds_arrays, open_source
from crlflow.data.readers.images import open_arrays
from crlflow.data.readers.limits import check_size
from crlflow.data.readers.pixels import check_alike, choose_pixels
from crlflow.data.readers.rows import Block, Rows, kept_blocks, pick_columns
from crlflow.data.readers.source import Source
from crlflow.data.screen.genes import Genes, shared_genes, symbols
from crlflow.data.screen.record import PixelRange
from crlflow.data.screen.request import Request
from crlflow.data.screen.scale import Choice, choose_matrix

# The column that says which input a cell came from. Its values count the inputs, since results are cached
# by content and must not depend on the files' names.
LANE = "input_lane"


@dataclass(frozen=True)
class Lanes:
    """The inputs, with the cells that --where takes."""

    sources: list[Source]
    keep: list[Mask]
    obs: pd.DataFrame  # the kept cells, under unique names
    second_file: list[str]  # the columns that came from --labels
    notes: list[str]
    warnings: list[str]

    @property
    def n_cells(self) -> int:
        return sum(map(len, self.keep))


@dataclass(frozen=True)
class Joined:
    """The chosen matrix of each lane that has cells left, over the genes that they share."""

    choices: list[Choice]
    genes: Genes
    rows: list[Rows]
    keep: list[Mask]
    pixel_range: PixelRange | None  # None unless the values are images

    def blocks(self) -> Iterator[Block]:
        for rows, keep in zip(self.rows, self.keep, strict=True):
            yield from kept_blocks(rows, keep)


def open_lanes(request: Request) -> Lanes:
    """Read what the inputs say about their cells, and nothing of their values."""
    _check_request(request)
    bare = holds_arrays(request.inputs[0])
    files = [] if bare else [read_calls(path, request) for path in request.labels]
    given: list[Calls | None] = (
        [*files] * (len(request.inputs) // len(files)) if files else [None] * len(request.inputs)
    )
    is_shared = len(files) == 1 < len(request.inputs)
    sources = (
        open_arrays(request)
        if bare
        else [
            _open_lane(path, calls, is_shared, request)
            for path, calls in zip(request.inputs, given, strict=True)
        ]
    )
    check_alike(sources)
    check_size("The screen", cells=sum(len(source.obs) for source in sources))
    notes = [note for source in sources for note in source.notes]
    obs, warnings = _one_table(sources)
    warnings += [warning for source in sources for warning in source.warnings]
    if is_shared:
        obs, unmatched = with_calls(obs, files[0])
        sources[0] = replace(sources[0], targets=sources[0].targets | files[0].targets)
        notes, warnings = notes + files[0].notes, warnings + unmatched
    if obs.index.has_duplicates:
        names = obs.index + "-" + obs[LANE].astype(str) if len(sources) > 1 else obs.index
        obs.index = pd.Index(unique_names(list(names)))
        notes.append("Cell names repeat, so they are made unique with a suffix.")
    for name in request.ignore:
        find_column(obs, name, "ignore")
    keep = select(obs, request.where)
    masks = np.split(keep, np.cumsum([len(source.obs) for source in sources])[:-1])
    second_file = list(dict.fromkeys(name for calls in files for name in calls.table))
    return Lanes(sources, masks, obs[keep], second_file, list(dict.fromkeys(notes)), warnings)


def join_values(lanes: Lanes, request: Request, summary: bool, guides: Set[str]) -> Joined:
    """Choose each lane's matrix, and line up their genes. Features named as `guides` are not genes."""
    used = [(source, keep) for source, keep in zip(lanes.sources, lanes.keep, strict=True) if keep.any()]
    if lanes.sources[0].image:
        choices, pixel_range = choose_pixels([source for source, _ in used], request.layer, request.scale)
    else:
        choose = partial(choose_matrix, layer=request.layer, scale=request.scale, summary=summary)
        choices, pixel_range = [choose(source.matrices, keep) for source, keep in used], None
    if len({choice.scale for choice in choices}) > 1:
        scales = ", ".join(f"lane {at} holds {choice.scale}" for at, choice in enumerate(choices, 1))
        raise InputError(f"The lanes mix scales: {scales}. Supply the raw counts of every lane.")
    values = [choice.values.only(~symbols(choice.values.var).isin(guides)) for choice in choices]
    genes = shared_genes([lane.var for lane in values])
    rows = [pick_columns(lane.rows, at) for lane, at in zip(values, genes.columns, strict=True)]
    return Joined(choices, genes, rows, [keep for _, keep in used], pixel_range)


def select(obs: pd.DataFrame, clauses: tuple[str, ...]) -> Mask:
    """The cells that match every column named, by any of the values given for that column."""
    matches: dict[str, Mask] = {}
    for clause in clauses:
        name, equals, value = (part.strip() for part in clause.partition("="))
        if not equals:
            raise InputError(f"--where takes COLUMN=VALUE, not {clause!r}.")
        column = find_column(obs, name, "where")
        text = as_text(obs[column])
        match = (text == value).to_numpy()
        if not match.any() and value.casefold() in ("true", "false"):
            match = text.isin([value.lower(), value.title(), value.upper()]).to_numpy()
        if not match.any():
            match = (pd.to_numeric(text, "coerce") == pd.to_numeric(value, "coerce")).to_numpy()
        if not match.any():
            values = commonest(obs[column])
            raise InputError(
                f"--where: no cell has {column} = {value!r}.{suggestion(value, values)} Its values are "
                f"{listed(values)}. To take several, repeat --where."
            )
        matches[column] = matches.get(column, np.False_) | match
    keep = np.logical_and.reduce([np.ones(len(obs), bool), *matches.values()])
    if not keep.any():
        raise InputError(f"--where: no cell matches all of {listed(clauses)}. Drop one of them.")
    return keep


def _check_request(request: Request) -> None:
    paths = [path.resolve() for path in request.inputs]
    if len(set(paths)) < len(paths):
        raise InputError(f"An input is given twice among {listed(request.inputs)}. Give each lane once.")
    if len(request.labels) not in (0, 1, len(paths)):
        raise InputError(
            f"There are {len(paths)} inputs and {len(request.labels)} --labels files. Give one file for "
            "all, or one for each input in the same order."
        )


def _open_lane(path: Path, calls: Calls | None, is_shared: bool, request: Request) -> Source:
    source = open_source(path, request.named_columns, calls.cells if calls else ())
    if not len(source.obs):
        raise InputError(f"{path} has no cells. Check the step that wrote it.")
    if not (calls and holds_labels(calls.table.columns, request.perturbation)):
        source = _with_own_calls(source, path, request)
    return _joined_to(source, calls) if calls and not is_shared else source


def _with_own_calls(source: Source, path: Path, request: Request) -> Source:
    """A source with Cell Ranger's calls among its columns, or else, if it needs them, calls from counts."""
    if source.calls:
        return _joined_to(source, cell_ranger_calls(source, path, request))
    if source.guides and not holds_labels(source.obs.columns, request.perturbation):
        return _joined_to(source, call_guides(source.guides, f"the guide counts of {path}"))
    return source


def _joined_to(source: Source, calls: Calls) -> Source:
    obs, warnings = with_calls(source.obs, calls)
    notes, targets = source.notes + calls.notes, source.targets | calls.targets
    return replace(source, obs=obs, targets=targets, notes=notes, warnings=source.warnings + warnings)


def _one_table(sources: list[Source]) -> tuple[pd.DataFrame, list[str]]:
    """The cells of all lanes, with columns joined whatever the case of their names, and any warnings."""
    if len(sources) == 1:
        return sources[0].obs.rename_axis(None), []
    tables: list[pd.DataFrame] = []
    for number, source in enumerate(sources, 1):
        seen = list(dict.fromkeys(name for table in tables for name in table))
        known = {name: match_column(seen, name) or name for name in source.obs}
        table = source.obs.rename(columns={old: new for old, new in known.items() if new not in source.obs})
        tables.append(table.assign(**{LANE: f"lane{number}"}))
    obs = pd.concat(tables).rename_axis(None)
    warnings = []
    repeated = obs.index.duplicated()
    if repeated.sum() > min(map(len, tables)) / 2 * (len(tables) - 1) and BARCODE.search(obs.index[0]):
        warnings.append(
            "The lanes share most of their barcodes, which separate lanes do not. Check that no cell is "
            "given twice."
        )
    return obs, warnings
