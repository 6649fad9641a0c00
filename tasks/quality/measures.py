"""What a check of the screen measured, and the verdict that all of them give together."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from crl_core.wording import counted, joined
from crlflow.tasks.contexts import in_context, said_of_each

PASS, FAIL, NOT_RUN = "pass", "fail", "not run"
EFFECTS, KNOCKDOWN, GUIDES, REPLICATES = (
    "detectable effects",
    "knockdown",
    "guide agreement",
    "replicate agreement",
)
COLUMNS = ["check", "value", "verdict", "threshold", "unit", "detail"]
# The table names this many, and counts the rest. The finding names fewer.
NAMED, NAMED_BRIEFLY = 20, 3

# What a user should know, and the guides, targets or batches that it is true of.
Weakness = tuple[str, list[str]]


@dataclass(frozen=True)
class Measure:
    """It passes if `value` is at least `threshold`, and has not run if that is NaN."""

    detail: str  # what was found, or why nothing could be
    value: float = math.nan
    threshold: float = math.nan
    weaknesses: list[Weakness] = field(default_factory=list)  # also if it passes
    remedy: str = ""  # if it fails
    passes_somewhere: bool = False  # in one context or more

    @property
    def verdict(self) -> str:
        return NOT_RUN if math.isnan(self.value) else PASS if self.value >= self.threshold else FAIL

    def weak(self, shown: int = NAMED) -> list[str]:
        return [f"{text}: {named(names, shown)}." for text, names in self.weaknesses if names]


def worst(by_context: Mapping[str, Measure]) -> Measure:
    """A good context must not hide a bad one. The words are those of all."""
    ran = [each for each in by_context.values() if each.verdict != NOT_RUN]
    least = min(ran, key=lambda each: each.value / each.threshold, default=Measure(""))
    detail = said_of_each({name: each.detail for name, each in by_context.items()})
    weaknesses = [
        (in_context(context, [text])[0], names)
        for context, each in by_context.items()
        for text, names in each.weaknesses
    ]
    somewhere = any(each.verdict == PASS for each in ran)
    return Measure(detail, least.value, least.threshold, weaknesses, least.remedy, somewhere)


def named(names: Iterable[object], shown: int = NAMED) -> str:
    """The first few, as in a sentence.

    >>> named("ab"), named(range(10), 2)
    ('a and b', '0, 1 and 8 more')
    """
    texts = list(map(str, names))
    return joined(texts[:shown] + [f"{len(texts) - shown:,} more"] * (len(texts) > shown), "and")


def share_of(part: int, whole: int, noun: str, verbs: tuple[str, str] = ("has", "have")) -> str:
    """As in "1 of 25 targets has"."""
    return f"{part:,} of {counted(whole, noun)} {verbs[int(part != 1)]}"


@dataclass(frozen=True)
class Quality:
    """measures, units: under the name of each check."""

    measures: dict[str, Measure]
    units: dict[str, str]

    def having(self, verdict: str) -> list[str]:
        return [name for name, each in self.measures.items() if each.verdict == verdict]

    @property
    def table(self) -> pd.DataFrame:
        """That of quality.csv."""
        rows = []
        for name, each in self.measures.items():
            said = filter(None, [each.detail, *each.weak(), each.remedy * (each.verdict == FAIL)])
            rows.append((name, each.value, each.verdict, each.threshold, self.units[name], " ".join(said)))
        return pd.DataFrame(rows, columns=COLUMNS)

    @property
    def verdict(self) -> str:
        """Too few cells or a knockout that leaves its RNA is `mixed`, as long as effects were found.

        So is a context without any, since a pathway may rest until it is stimulated.
        """
        passed, failed = set(self.having(PASS)), set(self.having(FAIL))
        if failed:
            has_effects = self.measures[EFFECTS].passes_somewhere
            return "mixed" if has_effects and not failed & {GUIDES, REPLICATES} else FAIL
        # Guides and replicates also agree on a shift that only the controls have.
        vouchers = {KNOCKDOWN} if self.measures[EFFECTS].weak() else {KNOCKDOWN, GUIDES, REPLICATES}
        is_vouched = passed & vouchers and 2 * len(passed) >= len(self.measures)
        return PASS if is_vouched else "undecided"

    @property
    def statement(self) -> str:
        failed, skipped, total = self.having(FAIL), self.having(NOT_RUN), len(self.measures)
        ran = total - len(skipped)
        faults = f"{len(failed)} of {counted(ran, 'check')} of quality: {', '.join(failed)}."
        where = " in some contexts" * (EFFECTS in failed)
        text = {
            PASS: f"The screen passed all {ran} checks of quality that ran.",
            "mixed": f"The screen shows effects{where}, but failed {faults}",
            FAIL: f"The screen failed {faults}",
            "undecided": (
                f"Whether the screen worked is undecided: {ran} of {total} checks of quality could run"
                + ", and none failed" * bool(ran)
                + "."
            ),
        }[self.verdict]
        if skipped and self.verdict != "undecided":
            text += f" {len(skipped)} could not run: {', '.join(skipped)}."
        return text

    @property
    def weaknesses(self) -> list[str]:
        """What the checks that failed found, then what is weak in any."""
        details = [self.measures[name].detail for name in self.having(FAIL)]
        return details + [line for each in self.measures.values() for line in each.weak(NAMED_BRIEFLY)]

    @property
    def summary(self) -> dict[str, Any]:
        lists = {"passed": PASS, "failed": FAIL, "not_run": NOT_RUN}
        return {"verdict": self.verdict, **{key: self.having(verdict) for key, verdict in lists.items()}}
