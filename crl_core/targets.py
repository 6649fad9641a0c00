"""What a label says of the gene that it aims at, and of the way that it pushes that gene."""

import re

DOWN, UP = -1, 1
WAYS = {"down": DOWN, "up": UP}
_WORDS = "(?P<down>kd|ko|knock-?down|knock-?out|crispri|crisprko)|(?P<up>oe|over-?expression|crispra)"
_AFTER = re.compile(rf"(?P<gene>.+?)[-_. ](?:{_WORDS})", re.IGNORECASE)
_BEFORE = re.compile(rf"(?:{_WORDS})[-_. ](?P<gene>.+)", re.IGNORECASE)


def aimed(label: str) -> tuple[str, int]:
    """The gene and the direction, which is 0 if the label states none.

    >>> aimed("GATA1_KD"), aimed("CRISPRa-GATA1"), aimed("NKX2-5")
    (('GATA1', -1), ('GATA1', 1), ('NKX2-5', 0))
    """
    found = _AFTER.fullmatch(label) or _BEFORE.fullmatch(label)
    return (found["gene"], UP if found["up"] else DOWN) if found else (label, 0)
