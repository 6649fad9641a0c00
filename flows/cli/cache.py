"""`crlflow cache`: list, verify and prune."""

import re
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer
from pydantic import ByteSize, TypeAdapter

from crl_core.errors import InputError
from crlflow.data.cache import upkeep
from crlflow.data.cache.store import find_damage
from crlflow.data.cache.upkeep import Entry
from crlflow.settings.loading import load
from crlflow.settings.running import Running

# "m" is left out, since it could be minutes or months.
SECONDS = {"s": 1, "min": 60, "h": 3600, "d": 86_400, "w": 7 * 86_400}

Cache = Annotated[str | None, typer.Option(metavar="PATH", help=Running.model_fields["cache"].description)]

cache = typer.Typer(help="List, verify or prune the cache. With no command, list it.")


@cache.callback(invoke_without_command=True)
def _cache(context: typer.Context, cache: Cache = None) -> None:
    context.obj = cache
    if context.invoked_subcommand is None:
        _list(context)


@cache.command("list")
def _list(context: typer.Context, cache: Cache = None) -> None:
    """Show what the cache holds, least recently used first."""
    folder = _folder(context, cache)
    found, in_use = upkeep.entries(folder), upkeep.usage(folder)
    runs = [entry for entry in found if entry.kind == "lease" and in_use(entry)]
    rows = defaultdict(list)
    for entry in found:
        if entry not in runs:
            rows[_name(entry)].append(entry)
    for name, group in sorted(rows.items(), key=lambda row: row[1][-1].used):
        used = time.strftime("%Y-%m-%d %H:%M", time.localtime(group[-1].used))
        count = f" ({len(group):,})" if len(group) > 1 else ""
        state = "  in use" if any(map(in_use, group)) else ""
        print(f"{used}  {_size(_total(group)):>9}  {name}{count}{state}")
    print(f"{folder} holds {_size(_total(found))}." + (" A run is using it." if runs else ""))


@cache.command("verify")
def _verify(
    context: typer.Context,
    cache: Cache = None,
    remove: Annotated[bool, typer.Option("--remove", help="Remove the damaged stores.")] = False,
) -> None:
    """Read every store and compare it with its checksums. Exit 1 if a damaged one remains."""
    folder = _folder(context, cache)
    stores = [entry for entry in upkeep.entries(folder) if entry.kind == "store"]
    damaged = remaining = 0
    for store in stores:
        if (damage := find_damage(store.path, thorough=True)) and store.path.exists():
            gone = remove and upkeep.remove(folder, store)
            damaged, remaining = damaged + 1, remaining + (not gone)
            fate = " Removed." if gone else " In use, so kept." if remove else ""
            print(f"{store.path.name}: {damage}.{fate}")
    print(f"Stores checked: {len(stores):,}. Damaged: {damaged:,}.")
    if remaining:
        print(
            "`crlflow cache verify --remove` removes them once no run uses them. A run computes them again."
        )
        raise typer.Exit(1)


@cache.command("prune")
def _prune(
    context: typer.Context,
    cache: Cache = None,
    older_than: Annotated[
        str | None,
        typer.Option(metavar="AGE", help="Remove what was not used for this long: 12h, 30d or 8w."),
    ] = None,
    max_size: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Remove the least recently used down to this, as 50GB.")
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Say what would go, and remove nothing.")
    ] = False,
) -> None:
    """Remove what killed runs left, and what is old or too much. What a live run uses stays."""
    age = None if older_than is None else _seconds(older_than)
    size = None if max_size is None else _bytes(max_size)
    pruned = upkeep.prune(_folder(context, cache), age, size, dry_run)
    if dry_run:
        for name in dict.fromkeys(map(_name, pruned.removed)):
            print(name)
    print(
        f"{'Would remove' if dry_run else 'Removed'} {_amount(pruned.removed)}, leaving {_size(pruned.left)}."
    )
    if pruned.spared:
        print(f"Kept {_amount(pruned.spared)} that a live run may use.")
    if age is None and size is None:
        print("That is only what killed runs left. --older-than and --max-size remove more.")
    if pruned.refused:
        raise PermissionError(
            f"You may not remove {_amount(pruned.refused)}, such as {pruned.refused[0].path}."
        )


def _folder(context: typer.Context, cache: str | None) -> Path:
    """--cache may stand before or after the command."""
    named = context.obj if cache is None else cache
    folder = load(Running, {"cache": named}).cache
    if named is not None and not folder.is_dir():
        raise InputError(f"There is no folder {folder}. Give the --cache of your runs.")
    return folder


def _name(entry: Entry) -> str:
    """The things that come in thousands share a name."""
    if entry.kind == "digest":
        return "digests of inputs"
    if entry.kind == "store" and entry.path.name.startswith("trial-"):
        return "benchmark trials"
    return f"{entry.path.parent.name}/{entry.path.name}"


def _seconds(text: str) -> float:
    """A bare number counts days."""
    if not (match := re.fullmatch(rf"(\d+(?:\.\d+)?) ?({'|'.join(SECONDS)})?", text.strip().lower())):
        raise InputError(
            f"--older-than cannot be {text!r}. Give a number and one of {', '.join(SECONDS)}, as 30d."
        )
    return float(match[1]) * SECONDS[match[2] or "d"]


def _bytes(text: str) -> int:
    """A bare number is refused: taken for bytes, 50 would empty the cache."""
    if not (match := re.fullmatch(r"0|\d+(\.\d+)? ?(B|[KMGT](I?B)?)", text.strip().upper())):
        raise InputError(f"--max-size cannot be {text!r}. Give a number and a unit, as 500MB or 50GB.")
    return TypeAdapter(ByteSize).validate_python(match[0].removesuffix("B") + "B")


def _total(found: Sequence[Entry]) -> int:
    return sum(entry.size for entry in found)


def _size(size: int) -> str:
    return ByteSize(size).human_readable(decimal=True, separator=" ")


def _amount(found: Sequence[Entry]) -> str:
    return f"{len(found):,} {'entry' if len(found) == 1 else 'entries'} ({_size(_total(found))})"
