"""Stage `network`: which perturbed genes move which others, and what that says of the programs."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import sparse

from crl_core.edges import Edges
from crl_core.effects.cells import gene_effects
from crl_core.layout import arm
from crl_core.network.building import Network
from crl_core.network.lifting import lift
from crl_core.network.screens import network_of_cells
from crl_core.network.totals import ASSUMED
from crl_core.targets import WAYS
from crlflow.data.cache.store import Draft, Ref
from crlflow.data.vocabulary import Screen
from crlflow.tasks.contexts import in_context, said_of_each, stacked
from crlflow.tasks.effects import Check, Effects
from crlflow.tasks.fit import Fitted
from crlflow.tasks.network import wording
from crlflow.tasks.network.rows import network_of_rows
from crlflow.tasks.preprocess import Prepared, assay_of
from crlflow.tasks.programs import Programs
from crlflow.tasks.summaries import open_summary


@dataclass(frozen=True)
class GeneNetwork:
    edges: pd.DataFrame  # as in network.csv
    withheld: pd.DataFrame  # significant pairs that are no edges: the same columns, and `reason`
    directions: dict[str, str]  # of each arm: down or up, unless it was only assumed
    lifted: dict[str, Edges]  # for each context, between the programs
    unlifted: dict[str, str]  # for each context, why the means would give no edge between programs
    pushes: dict[str, tuple[list[str], sparse.csr_array]]  # for each context: singles, and `Network.pushes`
    advice: dict[str, str]  # for each context, the experiment that would give edges
    calibration: dict[str, dict[str, float]]  # for each context: splits, failed, widening
    verdict: str  # why the network is empty, or how far to trust it
    checks: list[Check]
    warnings: list[str]
    method: str


def run(
    draft: Draft,
    *,
    inputs: tuple[Path, ...],
    ingest: Ref,
    preprocess: Ref | None,
    effects: Ref,
    programs: Ref,
    fit: Ref | None,
    direction: str | None,
    fdr: float,
    seed: int,
) -> GeneNetwork:
    """A condition summary and bulk samples have no `preprocess` and no `fit`."""
    screen, grouping, way = (
        ingest.load(Screen),
        programs.load(Programs).grouping,
        WAYS.get(direction or "", 0),
    )
    found: dict[str, Network] = {}
    tables = {}
    if preprocess and fit:
        bounds, assay = fit.load(Fitted).responder_interval, assay_of(screen)
        for part in preprocess.load(Prepared).parts:
            own = part.prepared, part.store(preprocess), assay.take(part.rows)
            arms = (arm(name, part.context) for name in part.prepared.layout.singles)
            fractions = np.array([bounds.get(name, (np.nan, np.nan))[1] for name in arms])
            found[part.context] = network_of_cells(*own, fdr, seed, way, fractions, screen.loci)
            tables[part.context] = gene_effects(*own)
    else:
        for context in screen.contexts:
            summary = open_summary(inputs, ingest, screen, context)
            found[context], tables[context] = network_of_rows(summary, fdr, seed, way)

    arms_in = {name: [arm(each, name) for each in own.totals.perturbations] for name, own in found.items()}
    changed = effects.load(Effects).genes
    advice = {name: wording.next_targets(changed, arms_in[name], own) for name, own in found.items()}
    words = {way: word for word, way in WAYS.items()}
    return GeneNetwork(
        edges=stacked({name: pd.DataFrame(own.table()) for name, own in found.items()}),
        withheld=stacked({name: pd.DataFrame(own.table(called=False)) for name, own in found.items()}),
        directions={
            each: words[way]
            for name, own in found.items()
            for each, way, basis in zip(arms_in[name], own.direction, own.basis, strict=True)
            if basis != ASSUMED
        },
        lifted={name: lift(own, grouping, arms_in[name], tables[name], fdr) for name, own in found.items()},
        unlifted={name: wording.why_unlifted(own, advice[name]) for name, own in found.items()},
        pushes={name: (own.totals.perturbations, own.pushes()) for name, own in found.items()},
        advice=advice,
        calibration={name: vars(own.calibration) for name, own in found.items()},
        verdict=said_of_each({name: wording.verdict(own, advice[name], fdr) for name, own in found.items()}),
        checks=[check for name, own in found.items() for check in wording.checks(own, arms_in[name], screen)],
        warnings=[line for name, own in found.items() for line in in_context(name, wording.warnings(own))],
        method=wording.method(fdr) * any(own.totals.tested.any() for own in found.values()),
    )
