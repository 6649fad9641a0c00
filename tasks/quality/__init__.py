"""Stage `quality`: whether the screen worked. It reads the components and the effects, not the input."""

from collections.abc import Callable

from crlflow.data.cache.store import Draft, Ref
from crlflow.data.results.effects import FILE_NAME, StoredEffects
from crlflow.data.vocabulary import Screen
from crlflow.tasks.effects import Effects
from crlflow.tasks.preprocess import Prepared
from crlflow.tasks.quality import response, supply
from crlflow.tasks.quality.evidence import Evidence
from crlflow.tasks.quality.measures import EFFECTS, GUIDES, KNOCKDOWN, REPLICATES, Measure, Quality, worst

__all__ = ["Quality", "run"]

# Under each one's name, how it is measured and the unit of its value.
CHECKS: dict[str, tuple[Callable[[Evidence], Measure], str]] = {
    "depth a cell": (supply.depth, "molecules, median"),
    "genes a cell": (supply.genes, "genes, median"),
    "guide calling": (supply.calling, "share of cells"),
    "cells a guide": (supply.cells_a_guide, "cells, median"),
    "cells a target": (supply.cells_a_target, "cells, median"),
    "targets tested": (supply.targets_tested, "share of targets"),
    "control cells": (supply.controls, "cells"),
    EFFECTS: (response.effects, "targets"),
    KNOCKDOWN: (response.knockdown, "share of measured targets"),
    GUIDES: (response.guide_agreement, "concordance"),
    REPLICATES: (response.replicate_agreement, "concordance, lowest"),
}


def run(
    draft: Draft, *, ingest: Ref, preprocess: Ref | None, effects: Ref, direction: str | None, seed: int
) -> Quality:
    screen, found, stored = (
        ingest.load(Screen),
        effects.load(Effects),
        StoredEffects(effects.files / FILE_NAME),
    )
    parts = {part.context: part for part in preprocess.load(Prepared).parts} if preprocess else {}
    contexts = [
        Evidence(screen, found, stored, name, parts.get(name), preprocess, direction, seed)
        for name in screen.contexts
    ]
    return Quality(
        {
            name: worst({seen.context: check(seen) for seen in contexts})
            for name, (check, _) in CHECKS.items()
        },
        {name: unit for name, (_, unit) in CHECKS.items()},
    )
