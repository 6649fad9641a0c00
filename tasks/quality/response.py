"""The checks of whether the perturbations did anything, and did it again."""

from itertools import compress

import numpy as np
import pandas as pd

from crl_core.effects.guides import own_gene_moved, sure_among
from crl_core.targets import WAYS, aimed
from crl_core.wording import counted
from crlflow.tasks.quality.evidence import Evidence
from crlflow.tasks.quality.measures import Measure, named, share_of
from crlflow.tasks.quality.supply import NO_GUIDES, NO_NOISE, UNLABELLED, no_cells

# Both are conventions. The second lies halfway between doing the same, and doing nothing or something else.
LEAST_MOVED, LEAST_AGREEMENT = 0.5, 0.5
# A looser --fdr would let shuffled labels pass more often.
EFFECT_FDR = 0.01


def effects(seen: Evidence) -> Measure:
    """Most targets of a good screen may be inert, so one is enough."""
    tested = seen.targets[seen.targets["tested"]]
    if tested.empty:
        return NO_NOISE if seen.screen.singles else UNLABELLED
    found = int((tested["q_value"] <= EFFECT_FDR).sum())
    detail = f"{share_of(found, len(tested), 'target')} an effect at a false-discovery rate of {EFFECT_FDR}."
    remedy = (
        "Check that the labels belong to these cells, that the effector works, and the positive controls."
    )
    remedy += " A context that lacks its stimulus may rightly show none." * bool(seen.context)
    text = "Check the controls, since nearly every target differs from them in the same genes"
    return Measure(detail, found, 1, [(text, seen.common_genes)], remedy)


def knockdown(seen: Evidence) -> Measure:
    """The share of targets that move their own gene, the way that their label or --direction says."""
    if not seen.screen.singles:
        return UNLABELLED
    if seen.screen.scale == "continuous":
        return Measure("The values are measurements, which give no fold change of a target's RNA.")
    if not seen.targets["tested"].any():
        return NO_NOISE
    if seen.screen.summary and seen.screen.scale == "log":
        return Measure("The summary holds means of logarithms, which understate a fold change.")
    absent, own = seen.targets.index.difference(seen.own_changes.index), seen.own_changes.dropna()
    unmeasured = share_of(len(absent), len(seen.targets), "target", ("is", "are"))
    weaknesses = [(f"{unmeasured} not measured, so no knockdown can be seen", list(absent))]
    way = np.array([aimed(name)[1] or WAYS.get(seen.direction or "", 0) for name in own.index])
    changes = own["change"].to_numpy(), own["error"].to_numpy()
    moved, judged = own_gene_moved(*changes, way)
    if not judged.any():
        cause = "is seen well enough to show a halving" if len(seen.own_changes) else "is among the genes"
        return Measure(f"No target's own gene {cause}.", weaknesses=weaknesses)
    detail = (
        f"The own gene moved for {moved.sum():,} of {counted(judged.sum(), 'target')} that could show it."
    )
    fell, rose = (2 ** own["change"][moved & (sign * own["change"] > 0)] for sign in (-1, 1))
    if len(fell):
        detail += f" It fell for {len(fell):,}, by a median of {1 - fell.median():.0%}."
    if len(rose):
        detail += (
            f" It rose for {len(rose):,}, to a median of {rose.median():,.1f} times the controls' level."
        )
    if modest := np.sum(own_gene_moved(*changes, np.ones_like(way))[0] & (way == 0) & ~moved):
        detail += f" It rose less than twofold for {modest:,}, which counts only with --direction up."
    if faint := len(seen.own_changes) - judged.sum():
        detail += f" It is too faint to tell for {faint:,} more."
    weaknesses.append(
        ("Some targets did not clearly move their own gene as intended", list(own.index[judged & ~moved]))
    )
    remedy = (
        "Check the effector, and that each guide has its own target. A knockout may leave the RNA: then go "
        "by the effects and their agreement."
    )
    return Measure(detail, moved.sum() / judged.sum(), LEAST_MOVED, weaknesses, remedy)


def guide_agreement(seen: Evidence) -> Measure:
    if not seen.part or not seen.screen.singles:
        return UNLABELLED if seen.part else no_cells(seen.screen)
    if seen.constructs.isna().all():
        return NO_GUIDES
    if not len(seen.likeness[0].unit):
        return Measure("No target has two guides.")
    heard = seen.likeness[0].heard(seen.active)
    (value,) = heard.pooled(np.zeros_like(heard.unit), 1)
    if np.isnan(value):
        return Measure("No guide with a sibling shifts its cells clearly enough to be compared.")
    labels = seen.guide_labels[seen.guide_labels["guide"] == seen.constructs]
    odd = labels[labels["agreement"] < LEAST_AGREEMENT].sort_values("agreement", kind="stable")
    at_odds = (heard.pooled(heard.single, len(seen.active)) < LEAST_AGREEMENT) & ~seen.active
    weaknesses = [
        ("Some guides disagree with their siblings", list(odd["guide"])),
        (
            "Some targets are not called, but have guides that shift their cells in different ways",
            list(compress(seen.part.prepared.layout.singles, at_odds)),
        ),
    ]
    detail = f"Guides agree with their siblings at {value:.2f}, over {_shifted(heard.single)}."
    remedy = "Check that each guide has its own target. Many guides may have failed, or hit something else."
    return Measure(detail, value, LEAST_AGREEMENT, weaknesses, remedy)


def replicate_agreement(seen: Evidence) -> Measure:
    """The worst replicate's, since the others would hide it."""
    if seen.screen.bulk:
        return Measure(
            "The scatter of bulk samples is the noise of the tests, and has nothing to be judged by."
        )
    if not seen.part or not seen.screen.singles:
        return UNLABELLED if seen.part else no_cells(seen.screen)
    if not (column := seen.replicate):
        return Measure("The input names no replicates or batches. Give their column with --replicate.")
    if not len(seen.likeness[1].unit):
        return Measure(f"No target has cells in two values of {column}.")
    heard, names = seen.likeness[1].heard(seen.active), seen.replicates[1]
    each = pd.Series(heard.pooled(heard.unit, len(names), sure_among(len(names))), names.astype(str))
    each = each.iloc[np.unique(seen.likeness[1].unit)]
    known = each.dropna().sort_values(kind="stable")
    if known.empty:
        return Measure(f"In no value of {column} are the shifts clear enough to be compared.")
    values = named(f"{name} at {value:.2f}" for name, value in known.items())
    detail = f"By {column}, over {_shifted(heard.single)}, these agree with the others: {values}."
    weakness = f"Some values of {column} show too little to be judged", list(each.index[each.isna()])
    remedy = f"Check the labels and the culture of {known.index[0]}, or leave it out with --where."
    if len(known) == 2:
        remedy = "Run each with --where, to see which of the two has the effects."
    return Measure(detail, known.iloc[0], LEAST_AGREEMENT, [weakness], remedy)


def _shifted(singles: np.ndarray) -> str:
    return f"the {counted(len(np.unique(singles)), 'target')} with any clear shift"
