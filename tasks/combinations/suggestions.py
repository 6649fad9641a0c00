"""The table of pairs to measure next, and the sentences that describe the predictor."""

from collections.abc import Collection, Sequence

import pandas as pd

from crl_core.arrays import Vector
from crl_core.combinations.predictor import CLOSED_FORM, Members, Predictor
from crl_core.combinations.ranking import rank_pairs

MOST_PAIRS = 10_000
# Below this cosine, two changes have under a tenth of their variance in common.
ALIGNED = 0.3
# A change this small against its partner's is unlikely to alter it.
WEAK = 0.2


def spell(names: Sequence[str]) -> str:
    """A combination's label."""
    return "+".join(sorted(names))


def suggest_pairs(
    predictor: Predictor, singles: Sequence[str], programs: Sequence[str], measured: Collection[Members]
) -> pd.DataFrame:
    """pairs.csv. The best pair's score is 1."""
    ranking = rank_pairs(predictor, measured, MOST_PAIRS)
    sizes = predictor.singles.sizes()
    rows = []
    for pair, score, cosine, parts in zip(
        ranking.pairs, ranking.score, ranking.cosine, ranking.parts, strict=True
    ):
        first, second = predictor.program[pair]
        shared = programs[first] if first == second >= 0 else None
        weaker = (
            singles[pair[sizes[pair].argmin()]] if sizes[pair].min() <= WEAK * sizes[pair].max() else None
        )
        if (predictor.program[pair] < 0).all():
            reason = "Neither belongs to a program: tests only whether each hides the other's effect."
        else:
            reason = _reason(shared, weaker, cosine, parts)
        rows.append((spell([singles[single] for single in pair]), score, cosine, reason))
    return pairs_table(rows)


def pairs_table(rows: list[tuple[str, float, float, str]]) -> pd.DataFrame:
    table = pd.DataFrame(rows, columns=["combination", "score", "cosine", "reason"])
    table = table.astype({"combination": str, "score": float, "cosine": float, "reason": str})
    return table.assign(score=table["score"] / (table["score"].max() or 1.0))


def _reason(program: str | None, weaker: str | None, cosine: float, parts: Vector) -> str:
    if program is not None and cosine >= 0:
        return f"Both push the program {program} the same way: tests whether it saturates."
    if program is not None:
        return f"They push the program {program} in opposite ways: tests which one prevails."
    if parts.argmax() == 2:
        return "Score addition predicts that one alters the other's effect: tests that interaction."
    if weaker is not None:
        return f"{weaker} does little beside its partner: tests whether it modifies the partner's effect."
    if cosine >= ALIGNED:
        return "They move the same genes the same way: tests for redundancy or synergy."
    if cosine <= -ALIGNED:
        return "They move the same genes in opposite ways: tests whether one suppresses the other."
    return "They act in largely separate ways: tests whether they are independent."


def describe(predictor: Predictor) -> str:
    """How combinations were predicted, for a paper's methods."""
    responses = predictor.responses
    if predictor.published and responses is None:
        rule = (
            "Gaussian scores gene by gene" if predictor.cell_variances is not None else "the singles' changes"
        )
        text = f"Combinations were predicted by adding {rule} (Varici et al.). "
    elif predictor.published:
        text = "Combinations were predicted by adding the singles' score differences (Varici et al.). "
    else:
        text = (
            "The singles' mean changes were denoised by empirical Bayes. For a combination they were added, "
            f"saturated where they overlap, and scaled by {predictor.gain:g}, a constant learned on the "
            "screen of Norman et al. (2019). "
        )
        if responses is not None:
            text += (
                "Score addition (Varici et al.) replaced that rule in proportion to how far the "
                "singles move different programs along the controls' own variation. "
            )
    if responses is not None:
        source, neural = f"the {responses.estimator} estimator", sum(map(bool, responses.networks))
        if responses.estimator not in CLOSED_FORM and neural < len(responses.networks):
            source += f" for {neural} of the {len(responses.networks)} singles, and otherwise from mixtures,"
        text += (
            f"Scores came from {source} in {responses.shift.shape[1]} dimensions, "
            "and cells were drawn by preconditioned Langevin dynamics. "
        )
    if predictor.correction is None:
        return text + "No measured combination was used."
    learned = len(predictor.correction.members)
    return text + f"Kernel ridge regression on {learned} measured combinations corrected the predictions."
