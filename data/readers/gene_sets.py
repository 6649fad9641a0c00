"""Gene sets from a GMT file: on each line a name, a description and the genes, separated by tabs."""

from pathlib import Path

from crl_core.errors import InputError


def read_gene_sets(path: Path) -> dict[str, list[str]]:
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except OSError as error:
        raise InputError(f"Cannot open the gene sets {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save the GMT file as UTF-8, uncompressed.") from None
    sets: dict[str, list[str]] = {}
    for number, line in enumerate(lines, 1):
        fields = [field.strip().strip('"') for field in line.split("\t")]
        if not any(fields):
            continue
        if len(fields) < 3 or not fields[0]:
            raise InputError(
                f"Line {number} of {path} is not in GMT format: a name, a description and the genes, "
                "separated by tabs."
            )
        sets[fields[0]] = list(dict.fromkeys([*sets.get(fields[0], []), *filter(None, fields[2:])]))
    if not sets:
        raise InputError(f"{path} holds no gene sets.")
    return sets
