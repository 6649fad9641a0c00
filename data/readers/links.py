"""The files that a reader reaches from one path, through the links of the file system and of HDF5."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from crl_core.errors import InputError
from crlflow.data.readers.input_files import (
    HDF5,
    find_pictures,
    find_tables,
    is_folder,
    is_zarr,
    read_object,
)

Named = Iterator[tuple[str, Path]]

ZARR_METADATA = ("zarr.json", ".zgroup", ".zarray", ".zattrs", ".zmetadata")
# The parts of an AnnData that nothing reads. `Z` and `truth` are a simulation's, for exact scores.
UNREAD = re.compile(
    r"(/mod/[^/]+)?(/raw)?/(obsp|varp|varm|obsm/(?!Z$|X_umap($|/)).*|uns/(?!image|truth|.*_categories).*)"
)


def reached(path: Path) -> dict[str, Path]:
    """Each file that is read for `path`, under its place in the input, which is "" for the path itself."""
    if is_folder(path):
        names = [*find_pictures(path), *(table.name for table in find_tables(path))]
        return {name: path / name for name in sorted(names)}
    if path.is_dir():
        return dict(sorted(_in_zarr(path)))
    return {"": path} | dict(_behind_hdf5(path) if path.suffix.lower() in HDF5 else ())


def _in_zarr(folder: Path, place: str = "", above: tuple[Path, ...] = (), in_array: bool = False) -> Named:
    """Groups, arrays and chunks, and nothing else that has been put among them."""
    if (home := folder.resolve()) in above:
        return
    in_array |= (folder / ".zarray").exists() or read_object(folder / "zarr.json").get("node_type") == "array"
    for child in folder.iterdir():
        name = f"{place}/{child.name}"
        if child.name in ZARR_METADATA:
            yield name, child
        elif child.name.startswith(".") or UNREAD.fullmatch(name):
            continue
        elif child.is_symlink() and not child.exists():
            raise _lost(folder, child.name, child.readlink())
        elif child.is_dir() and (in_array or is_zarr(child)):
            yield from _in_zarr(child, name, (*above, home), in_array)
        elif in_array:
            yield name, child


def _behind_hdf5(path: Path) -> list[tuple[str, Path]]:
    import h5py

    # The reader explains a file that is damaged itself.
    with suppress(OSError, KeyError, RuntimeError), h5py.File(path, "r") as root:
        return list(_in_hdf5(root, "", set()))
    return []


def _in_hdf5(node: Any, place: str, seen: set[Any]) -> Named:
    """The files of external links, of virtual datasets and of external storage at or under `node`."""
    import h5py

    if node.id in seen:
        return
    seen = seen | {node.id}
    if isinstance(node, h5py.Dataset):
        yield from _virtual_sources(node, place, seen) if node.is_virtual else _external_storage(node, place)
    elif isinstance(node, h5py.Group):
        for name in node:
            if UNREAD.fullmatch(inner := f"{place}/{name}"):
                continue
            if (child := node.get(name)) is not None:
                if child.id.fileno != node.id.fileno:
                    yield f"{inner}:{child.name}", Path(child.file.filename)
                yield from _in_hdf5(child, inner, seen)
            elif not isinstance(link := node.get(name, getlink=True), h5py.HardLink):
                raise _lost(node.file.filename, inner, getattr(link, "filename", link.path))


def _virtual_sources(array: Any, place: str, seen: set[Any]) -> Named:
    """HDF5 would read a source that it cannot open as zeros."""
    import h5py

    layout, home = array.id.get_create_plist(), Path(array.file.filename)
    sources = (
        (layout.get_virtual_filename(at), layout.get_virtual_dsetname(at))
        for at in range(layout.get_virtual_count())
    )
    for name, key in dict.fromkeys(sources):
        file = home if name == "." else _find_source(Path(name.replace("%%", "%")), array)
        try:
            with h5py.File(file, "r") as root:
                source, inner = root[key], f"{place}:{name}:{key}"
                yield from {inner: file, f"{inner}:{source.name}": Path(source.file.filename)}.items()
                yield from _in_hdf5(source, inner, seen)
        except (OSError, KeyError):
            raise _lost(home, place, name) from None


def _find_source(named: Path, array: Any) -> Path:
    """The first of the places where HDF5 looks, which it does not tell."""
    home, prefix = Path(array.file.filename), os.fsdecode(array.id.get_access_plist().get_virtual_prefix())
    folders = [
        *map(Path, filter(None, prefix.split(os.pathsep))),
        home.parent,
        Path.cwd(),
        home.resolve().parent,
    ]
    tail = named.name if named.is_absolute() else named
    places = [named] * named.is_absolute() + [Path(folder, tail) for folder in folders]
    return next((place for place in places if place.exists()), named)


def _external_storage(array: Any, place: str) -> Named:
    """HDF5 would read what lies past the end of such a file as zeros."""
    left = array.nbytes
    for name, offset, size in array.external or ():
        file = Path(os.fsdecode(array.id.get_access_plist().get_efile_prefix()), name)
        if used := min(size, left):
            if not file.is_file() or file.stat().st_size < offset + used:
                raise _lost(array.file.filename, place, file)
            yield f"{place}:{name}", file
        left -= used


def _lost(holder: Path | str, part: str, target: Path | str) -> InputError:
    return InputError(
        f"{holder} keeps {part.lstrip('/')!r} in {target}, which is missing, incomplete or being written. "
        "Copy it too, or write the screen again without links."
    )
