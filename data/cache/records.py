"""Records in a Zarr group: their structure as JSON attributes, their arrays and tables beside it.

Arrays are numbered, never named, because labels from a user's file cannot be Zarr keys. No class name is
stored: the reader's type hints say what to build.
"""

import dataclasses
import io
import tempfile
import types
import typing
from collections import ChainMap
from math import prod
from pathlib import Path
from typing import Any, TypeVar
from zipfile import BadZipFile, ZipFile

import numpy as np
import pandas as pd
import zarr
from scipy import sparse

from crl_core import tables
from crl_core.errors import InputError
from crl_core.tables import row_blocks, table

Record = TypeVar("Record")


def write_record(group: zarr.Group, record: Any, format_version: int, packed: int = 0) -> None:
    """Store a dataclass of scalars, containers, arrays, tables and other dataclasses.

    packed: arrays of fewer bytes share one Zarr array as an .npz, since each costs milliseconds to open.
    """
    arrays: list[np.ndarray] = []
    tree = _encode(record, arrays)
    named: dict[str, Any] = {f"a{number}": array for number, array in enumerate(arrays)}
    if small := {name: named.pop(name) for name in list(named) if named[name].nbytes < packed}:
        np.savez(buffer := io.BytesIO(), **small)
        named["packed"] = np.frombuffer(buffer.getvalue(), np.uint8)
    for name, array in named.items():
        blocks = _blocks(array.shape)
        chunks = (blocks[0].stop, *array.shape[1:]) if len(blocks) > 1 else array.shape
        stored = group.create_array(
            name, shape=array.shape, dtype=array.dtype, chunks=tuple(max(1, n) for n in chunks)
        )
        for rows in blocks:
            stored[rows] = array[rows]
    group.update_attributes({"format_version": format_version, "record": tree})


def read_record(group: zarr.Group, kind: type[Record]) -> Record:
    """Rebuild the dataclass `kind` from a group that `write_record` filled."""
    small = {} if (packed := group.get("packed")) is None else np.load(io.BytesIO(packed[...]))
    return _decode(group.attrs["record"], kind, ChainMap(small, group))


def save_file(path: Path, record: Any, format_version: int) -> None:
    """Write a record as one zipped Zarr store."""
    # Zarr rewrites a group's metadata, which a zip file cannot do in place.
    with tempfile.TemporaryDirectory(dir=path.parent) as folder, ZipFile(path, "w") as archive:
        write_record(zarr.create_group(folder), record, format_version)
        for member in sorted(Path(folder).rglob("*")):
            if member.is_file():
                archive.write(member, member.relative_to(folder))


def load_stored(path: Path, kind: type[Record], format_version: int) -> Record:
    """Read what `save_file` wrote, refusing a format newer than `format_version`."""
    try:
        ZipFile(path).close()  # Zarr hides this error behind one of its own
        with zarr.storage.ZipStore(path, mode="r") as store:
            group = zarr.open_group(store, mode="r")
            if (found := group.attrs["format_version"]) <= format_version:
                return read_record(group, kind)
    except (BadZipFile, KeyError, FileNotFoundError) as error:
        raise InputError(f"{path} is damaged. Copy it again, or repeat the run.") from error
    raise InputError(f"{path} has format version {found}, from a newer crlflow. Upgrade to read it.")


def _blocks(shape: tuple[int, ...]) -> list[Any]:
    """The parts in which an array is written and read: a large table's blocks of rows, or else the whole."""
    return row_blocks(shape) if len(shape) > 1 and prod(shape) >= tables.HELD_ENTRIES else [...]


def _encode(value: Any, arrays: list[np.ndarray]) -> Any:
    def number(array: np.ndarray) -> int:
        arrays.append(array)
        return len(arrays) - 1

    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list):
        return [_encode(item, arrays) for item in value]
    if isinstance(value, tuple):
        return {"tuple": [_encode(item, arrays) for item in value]}
    if isinstance(value, dict):
        return {"dict": {key: _encode(item, arrays) for key, item in value.items()}}
    if isinstance(value, pd.DataFrame):
        return {"parquet": number(np.frombuffer(value.to_parquet(index=True), np.uint8))}
    if isinstance(value, np.ndarray) and value.dtype.kind in "OUT":
        codes, labels = pd.factorize(value.ravel())
        return {"codes": number(codes.reshape(value.shape)), "labels": [str(label) for label in labels]}
    if isinstance(value, np.ndarray):
        return {"array": number(value)}
    if isinstance(value, sparse.csr_array):
        return {"csr": [*map(number, (value.data, value.indices, value.indptr))], "shape": value.shape}
    names = [field.name for field in dataclasses.fields(value)]
    return {"fields": {name: _encode(getattr(value, name), arrays) for name in names}}


def _decode(tree: Any, hint: Any, group: ChainMap) -> Any:
    if not isinstance(tree, list | dict):
        return tree
    if typing.get_origin(hint) in (types.UnionType, typing.Union):
        hint = next(option for option in typing.get_args(hint) if _can_hold(option, tree))
    inner = [argument for argument in typing.get_args(hint) if argument is not ...] or [Any]
    match tree:
        case list():
            return [_decode(item, inner[0], group) for item in tree]
        case {"tuple": items}:
            return tuple(_decode(item, inner[i % len(inner)], group) for i, item in enumerate(items))
        case {"dict": items}:
            return {key: _decode(item, inner[-1], group) for key, item in items.items()}
        case {"parquet": number}:
            return pd.read_parquet(io.BytesIO(group[f"a{number}"][...].tobytes()))
        case {"codes": number, "labels": labels}:
            return np.array(labels, dtype=str)[group[f"a{number}"][...]]
        case {"array": number}:
            stored = group[f"a{number}"]
            # An array of one chunk would be decoded again for each block.
            if len(blocks := _blocks(stored.shape)) == 1 or getattr(stored, "nchunks", 1) == 1:
                return np.asarray(stored[...])
            array = table(stored.shape, stored.dtype)
            for rows in blocks:
                array[rows] = stored[rows]
            return array
        case {"csr": numbers, "shape": shape}:
            return sparse.csr_array(tuple(group[f"a{number}"][...] for number in numbers), tuple(shape))
    hints = typing.get_type_hints(hint)
    return hint(**{name: _decode(item, hints[name], group) for name, item in tree["fields"].items()})


def _can_hold(option: Any, tree: Any) -> bool:
    """Of several dataclasses, the one meant is the first that has all the stored fields."""
    if dataclasses.is_dataclass(option):
        return tree["fields"].keys() <= {field.name for field in dataclasses.fields(option)}
    return option is not type(None)
