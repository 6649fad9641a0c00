"""From the names of guides to the names of their targets.

No name is judged alone. `KLF1_2` is a guide and `dose_2` is not, and only the genes of the file and the
other labels can tell the two apart.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Set
from itertools import takewhile

from crlflow.data.label_words import control_word

STRAND = re.compile(r"_[+-]_\d[^_]*")
_MARK = r"(?:(?i:sgrna|grna|guide)[-_ ]?|sg|g)\d+"
# Endings that nothing but a guide has: a numbered guide, a plasmid, a protospacer, a strand and position.
_SURE = rf"[-_. ]{_MARK}|_p[A-Z]{{2}}\d+|[-_][ACGT]{{15,}}|{STRAND.pattern}"
SURE_ENDING = re.compile(rf"(.+?)(?:{_SURE})+(?:_\d+)?")
GLUED_ENDING = re.compile(r"(.+?)s?g\d+")
GUIDE_PREFIX = re.compile(r"sg(?:RNA[-_]?|[-_]|(?!RNA))([A-Z].*)")
NUMBER_ENDING = re.compile(r"(.+?)_(\d+)")
HYPHEN_ENDING = re.compile(r"(.+)(?:-|\.(?=\d$))(\d+|[A-Za-z])")
# An underscore that starts one of these endings joins no pair.
PAIR_UNDERSCORE = re.compile(
    rf"_(?!(?:\d+|{_MARK}|p[A-Z]{{2}}\d+|[ACGT]{{15,}}|[+-]|\d[\d.]+-[^_]*|\d+\.\d+)(?:_|$))"
)
SYMBOL = re.compile(r"[A-Z][A-Z0-9.-]*(?:orf\d+)?")
MOUSE_SYMBOL = re.compile(r"[A-Z][a-z][a-z0-9.-]+")
# Gene families whose symbols end in a hyphen and a number or a letter.
HYPHENATED_FAMILY = re.compile(
    r"HLA|MT|NKX\d|H[1-4]|KRTAP\d+|MIR.*|RNU.*|SNOR.*|ERV.*|IG[HKL][VDJ].*|TR[ABGD][VDJ].*", re.IGNORECASE
)
# Libraries have up to ten or twenty guides a gene. A longer series is a list of different things.
MOST_GUIDES = 30
# A library numbers nearly all of its guides; a list of genes has a few hyphens among many plain names.
NUMBERED_SHARE = 0.8


def shared_prefix(names: Collection[str], genes: Set[str], are_guides: bool) -> str:
    """The name of the vector or library that starts every guide, such as "CROPseq_dCas9_DS_"."""
    rows = [name.split("_")[:-1] for name in names if not control_word(name)]
    columns = takewhile(lambda column: len(set(column)) == 1, zip(*rows, strict=False))
    tokens = [column[0] for column in columns] if len(rows) > 1 else []
    has_bare_control = len(rows) < len(names)
    for length in range(len(tokens), 0, -1):
        prefix = "_".join(tokens[:length]) + "_"
        rests = [name.removeprefix(prefix) for name in names if name.startswith(prefix)]
        named = all(rest[:1].isalpha() and PAIR_UNDERSCORE.match(f"_{rest}") for rest in rests)
        if any(map(control_word, rests)):
            # Beside a control without the prefix, KLF1_ctrl is a target with a filler.
            evident = not has_bare_control
        else:
            evident = are_guides and all(len(rest) > 1 for rest in rests)
        if named and evident and not genes & set(tokens[:length]):
            return prefix
    return ""


def guide_targets(names: Collection[str], genes: Set[str], are_guides: bool) -> dict[str, str]:
    """The target of each name that is a guide's. The names hold no pairs and no controls."""
    candidates = [name for name in names if name not in genes]
    known = genes | set(names)
    targets = {name: target for name in candidates if (target := _surely(name, known)) != name}
    rest = {name: targets.get(name, name) for name in candidates if targets.get(name, name) not in genes}
    numbered = _endings(rest, NUMBER_ENDING, lambda stem: True)
    hyphened = _endings(rest, HYPHEN_ENDING, lambda stem: not HYPHENATED_FAMILY.fullmatch(stem))
    if not are_guides:
        numbered, hyphened = (found if _count_guides(found, known) else {} for found in (numbered, hyphened))
    targets |= _numbered(numbered, known, are_guides)
    nearly_all = len({*targets, *numbered, *hyphened}) >= NUMBERED_SHARE * len(names)
    if nearly_all and (are_guides or any(stem in genes for stem, _ in hyphened.values())):
        targets = {name: stem for name, (stem, _) in hyphened.items()} | targets
    return targets


def _surely(name: str, known: Set[str]) -> str:
    """The name without the parts that can only belong to a guide."""
    if match := GUIDE_PREFIX.fullmatch(name):
        name = match[1]
    if match := SURE_ENDING.fullmatch(name):
        return match[1]
    # The stem must be checked, because many mouse genes end like this: Atg5, Eif4g1.
    if (match := GLUED_ENDING.fullmatch(name)) and (match[1] in known or SYMBOL.fullmatch(match[1])):
        return match[1]
    return name


def _endings(
    names: dict[str, str], ending: re.Pattern[str], allowed: Callable[[str], bool]
) -> dict[str, tuple[str, str]]:
    matches = ((name, ending.fullmatch(short)) for name, short in names.items())
    return {name: (match[1], match[2]) for name, match in matches if match and allowed(match[1])}


def _count_guides(names: dict[str, tuple[str, str]], known: Set[str]) -> bool:
    """Whether the endings count up as guides do. Doses, hours and residues leave wide gaps."""
    endings = [ending for stem, ending in names.values() if stem in known] or [e for _, e in names.values()]
    numbers = {int(ending) for ending in endings if ending.isdecimal()}
    return max(numbers, default=0) < max(10, 2 * len(numbers))


def _numbered(names: dict[str, tuple[str, str]], known: Set[str], are_guides: bool) -> dict[str, str]:
    """The targets of the names like ZAP70_1 whose stem is a target, and not a word like dose."""
    series = defaultdict(set)
    for stem, number in names.values():
        series[stem].add(int(number))
    evident = any(stem in known for stem in series) or (are_guides and len(series) > 1)

    def is_target(stem: str) -> bool:
        if len(series[stem]) > MOST_GUIDES or not stem[0].isupper() or "_" in stem:
            return False
        return evident or bool(SYMBOL.fullmatch(stem) and (len(series) > 1 or not stem.isalpha()))

    return {name: stem for name, (stem, _) in names.items() if stem in known or is_target(stem)}
