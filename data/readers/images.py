"""Arrays and folders of pictures as a screen's inputs, with their labels; and images to apply a model to."""

from collections import Counter
from dataclasses import replace
from pathlib import Path, PurePosixPath
from unicodedata import normalize

import numpy as np
import pandas as pd

from crl_core.arrays import Matrix
from crl_core.errors import InputError
from crl_core.wording import listed
from crlflow.data.cache.digests import check_exists
from crlflow.data.labels.calls import Calls, read_label_table, with_calls
from crlflow.data.labels.column_names import CELL_NAMES, among, as_text, holdings, usual_names
from crlflow.data.readers.arrays import LABEL, read_arrays, read_list
from crlflow.data.readers.extensions import PARQUET, TEXT, extension
from crlflow.data.readers.formats import holds_arrays, open_source
from crlflow.data.readers.input_files import PICTURE_TYPES, find_pictures, is_zarr
from crlflow.data.readers.pictures import read_pictures
from crlflow.data.readers.pixels import BYTE, UNIT, Scaled, describe, main_matrix, own_range
from crlflow.data.readers.rows import dense
from crlflow.data.readers.source import Source
from crlflow.data.screen.record import ImageShape, PixelRange
from crlflow.data.screen.request import Request

FILE_NAMES = usual_names("file filename filepath path image imagename imagepath picture name")
# A table that names fewer of its own rows' pictures than this belongs to another folder.
LEAST_FOUND = 0.5


def open_arrays(request: Request) -> list[Source]:
    """Each lane of a request whose first input `holds_arrays`, with its labels among its columns."""
    if request.labels and len(request.labels) != len(request.inputs):
        raise InputError(
            "Arrays and folders of pictures need a --labels file each, in the order of the inputs."
        )
    for path in (*request.inputs, *request.labels):
        check_exists(path)
    if others := [path for path in request.inputs if not holds_arrays(path)]:
        raise InputError(
            f"{others[0]} cannot be a lane beside arrays or pictures. Save all lanes in one way."
        )
    tables = request.labels or [None] * len(request.inputs)
    return [
        _folder(path, table) if _is_folder(path) else _labelled(read_arrays(path, request.layer), table)
        for path, table in zip(request.inputs, tables, strict=True)
    ]


def read_images(path: Path, image: ImageShape, pixel_range: PixelRange) -> tuple[list[str], Matrix]:
    """The names and pixels (images, values) of an array, a folder, one picture or an h5ad file.

    image, pixel_range: those of the screen that a model was fitted on, which the new images must suit.
    """
    check_exists(path)
    if extension(path) in PICTURE_TYPES:
        source = read_pictures(path.parent, pd.DataFrame(index=[path.name]))
    elif _is_folder(path) and any(find_pictures(path)):
        source = read_pictures(path, pd.DataFrame(index=sorted(find_pictures(path))))
    else:
        source = read_arrays(path, None) if holds_arrays(path) else open_source(path)
    is_grey = source.image == (*image[:2], 1) and image[2] == 3
    if source.image != image and not is_grey:
        found = f"images of {describe(source.image)}" if source.image else "no images"
        raise InputError(
            f"{path} holds {found}, and the model was fitted on {describe(image)}. Give such images."
        )
    name = main_matrix(source)
    own = own_range(source, name)
    low, high = own if source.eight_bit or pixel_range in (UNIT, BYTE) else pixel_range
    values = np.vstack([dense(block) for block in Scaled(source.matrices[name].rows, low, high).blocks()])
    return list(source.obs.index), np.repeat(values.clip(0, 1), 3 if is_grey else 1, axis=1)


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not is_zarr(path)


def _table(path: Path) -> pd.DataFrame:
    if extension(path) not in (*TEXT, *PARQUET, ".npy"):
        raise InputError(
            f"Cannot read labels for images from {path}. Give a CSV, TSV or Parquet table, or .npy."
        )
    return read_list(path) if extension(path) == ".npy" else read_label_table(path)


def _labelled(source: Source, path: Path | None) -> Source:
    """An array names no rows, so a table is matched by a column of row numbers, or else row for row."""
    if path is None:
        return source
    table = _table(path)
    is_list = len(table.columns) == 1 and extension(path) in TEXT
    if is_list and len(table) != len(source.obs):
        raise InputError(
            f"{path} has {len(table):,} rows under its header, {listed(table.columns, 3)}, and the array has "
            f"{len(source.obs):,}. Give a header in the first row, then a label for each, with NA for none."
        )
    obs, warnings = with_calls(source.obs, Calls(str(path), table, named=False))
    for column in among(obs.columns, CELL_NAMES + FILE_NAMES):
        if (names := as_text(obs[column]).fillna("")).is_unique and names.ne("").all():
            obs = obs.drop(columns=column).set_axis(pd.Index(names.to_numpy()))
            break
    note = "The labels are matched to the array by a column of row numbers, or else row for row."
    return replace(source, obs=obs, notes=[*source.notes, note], warnings=source.warnings + warnings)


def _folder(folder: Path, path: Path | None) -> Source:
    """The pictures that a table lists; without one, all of them, labelled by the folders that they lie in."""
    pictures = sorted(find_pictures(folder))
    spellings, notes = _spellings(pictures), []
    if path is None and (path := _own_table(folder, spellings)):
        notes.append(f"The labels are read from the folder's {path.name}.")
    if path is None:
        homes = [PurePosixPath(name).parent.name or None for name in pictures]
        sorted_into = len(set(homes) - {None}) > 1
        obs = pd.DataFrame({LABEL: homes} if sorted_into else {}, index=pictures)
        return replace(
            read_pictures(folder, obs), notes=["Each picture's folder is its label."] * sorted_into
        )
    obs, warnings = _listed_pictures(folder, path, pictures, spellings)
    return replace(read_pictures(folder, obs), notes=notes, warnings=warnings)


def _listed_pictures(
    folder: Path, path: Path, pictures: list[str], spellings: dict[str, str]
) -> tuple[pd.DataFrame, list[str]]:
    """The table's rows under their pictures' paths, in the order of those, and what does not match."""
    table = _table(path)
    column, found = _file_column(table, spellings)
    if not _names_pictures(found):
        raise InputError(
            f"No column of {path} names the pictures in {folder}, such as {listed(pictures, 3)}. Add a "
            f"column 'file' with their names. {holdings(table)}"
        )
    if str(column).lower().endswith(PICTURE_TYPES):
        raise InputError(f"{path} has no header. Add a first row that names its columns, such as file,label.")
    obs = table.drop(columns=column).set_axis(pd.Index(found.to_numpy()))[found.notna().to_numpy()]
    obs = obs[~obs.reset_index().duplicated().to_numpy()]
    if obs.index.has_duplicates:
        raise InputError(
            f"{path} gives {listed(obs.index[obs.index.duplicated()], 3)} more than one row, and the rows "
            "differ. Keep one for each picture."
        )
    left_out = {
        "The table lists pictures that are not in the folder": list(table[column][found.isna()]),
        "The folder has pictures that the table does not list": sorted(set(pictures) - set(obs.index)),
    }
    warnings = [f"{what}, and they are left out: {listed(who, 5)}." for what, who in left_out.items() if who]
    return obs.sort_index(), warnings


def _own_table(folder: Path, spellings: dict[str, str]) -> Path | None:
    """The table in the folder that names its pictures. Notes and other tables may lie there too."""

    def names_pictures(path: Path) -> bool:
        try:
            return _names_pictures(_file_column(read_label_table(path), spellings)[1])
        except InputError:
            if extension(path) == ".txt":
                return False
            raise

    files = [path for path in sorted(folder.iterdir()) if path.is_file() and not path.name.startswith(".")]
    tables = [path for path in files if extension(path) in TEXT + PARQUET and names_pictures(path)]
    if len(tables) > 1:
        raise InputError(
            f"{listed(path.name for path in tables)} in {folder} each name its pictures. Give one with "
            "--labels."
        )
    return tables[0] if tables else None


def _names_pictures(found: pd.Series) -> bool:
    return found.nunique() >= LEAST_FOUND * len(found)


def _spellings(pictures: list[str]) -> dict[str, str]:
    """Every tail of a picture's path, with its extension or without, that can mean no other picture."""
    pairs = [(tail, name) for name in pictures for tail in {*_tails(name), *_tails(name.rpartition(".")[0])}]
    uses = Counter(tail for tail, _ in pairs)
    return {tail: name for tail, name in pairs if uses[tail] == 1} | {name: name for name in pictures}


def _tails(path: str) -> list[str]:
    """A path without letter case, and with ever fewer of its folders: a/b/c, b/c, c."""
    parts = normalize("NFC", path).casefold().replace("\\", "/").split("/")
    return ["/".join(parts[at:]) for at in range(len(parts))]


def _file_column(table: pd.DataFrame, spellings: dict[str, str]) -> tuple[str, pd.Series]:
    """The column that names the most pictures, and the picture of each row or None."""

    def picture(text: str) -> str | None:
        for tail in (text, *_tails(text)):
            # Only folders above the input may be dropped: b/1.png is not a/1.png.
            if (name := spellings.get(tail)) and (tail == text or len(_tails(tail)) == len(_tails(name))):
                return name
        return None

    columns = dict.fromkeys([*among(table.columns, FILE_NAMES), *table.columns])
    found = {column: as_text(table[column]).fillna("").map(picture) for column in columns}
    best = max(found, key=lambda column: found[column].nunique())
    return best, found[best]
