"""The words that labels use for controls and for cells without a call."""

import re
from collections.abc import Container

# Matched without spaces, underscores, dots and hyphens. "Ignore" is Cell Ranger's target for a spare guide.
NO_CALL = re.compile(
    r"|\*|\[\]|nan|none|null|#?n/?a|<na>|multiplet|doublet|negative|ambiguous|unknown|undetermined|ignore"
    r"|(?:un|not)(?:assigned|called|detected)|multiple(?:guides)?|no(?:call|guides?|s?grna|readsfound)",
    re.IGNORECASE,
)
# Spellings of one kind are pooled. Two kinds in one screen need not be the same baseline.
UNTREATED = "untreated"
CONTROL_KINDS = {
    "non-targeting": r"non?[-_ .]?target(?:ing|ed)?(?:[-_ .]?(?:control|ctrl)(?:guidefor[a-z]+)?)?|ntc?"
    r"|neg(?:ative)?[-_ .]?(?:control|ctrl)|scrambled?|no[-_]site",
    "safe-targeting": r"safe[-_ .]?(?:harbou?r|target(?:ing)?)|intergenic",
    "control": r"controls?|ctrl|observational",
    UNTREATED: r"untreated|unperturbed|vehicle|dmso|mock|wt(?!\d)|wild[-_ ]?type",
}
_PUNCTUATION = re.compile(r"[-_ .]")
_NUMBERING = r"(?:[-_ .#]?(?:sgrna|grna|guide|sg|g)?[-_ ]?\d+|-[a-z])*"
_WORDS = {
    kind: re.compile(rf"(?-i:sg(?:RNA)?[-_]?|g)?({words}){_NUMBERING}", re.IGNORECASE)
    for kind, words in CONTROL_KINDS.items()
}
_PHRASE = re.compile("|".join(f"(?<![^\\W_])(?:{words})" for words in CONTROL_KINDS.values()), re.IGNORECASE)


def is_no_call(label: str) -> bool:
    return bool(NO_CALL.fullmatch(_PUNCTUATION.sub("", label)))


def control_word(name: str, genes: Container[str] = ()) -> tuple[str, str] | None:
    """The kind of control that a whole name spells, and the word without its numbering.

    >>> control_word("NTg7"), control_word("NTRK1")
    (('non-targeting', 'NT'), None)
    """
    for kind, pattern in _WORDS.items():
        if (match := pattern.fullmatch(name)) and (match[1] == name or name not in genes):
            # CTRL is also a human gene, and a target in every genome-wide screen.
            return ("CTRL" if name == "CTRL" else kind), match[1]
    return None


def join_phrases(label: str) -> str:
    """Respell "non_targeting" and its like with hyphens, so that an underscore never cuts a control word."""
    return _PHRASE.sub(lambda match: match[0].replace("_", "-"), label) if "_" in label else label


def mentions_control(name: str) -> bool:
    """Whether any token of the name is a control word, as in "positive_control"."""
    return any(map(control_word, _PUNCTUATION.split(name) + name.split("_")))
