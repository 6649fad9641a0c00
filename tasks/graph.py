"""Stage `graph`: keep the fitted edges that survive resampling, another dimension and the loss of a batch."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd

from crl_core.arrays import Mask, Matrix
from crl_core.environments import Environments
from crl_core.fits import Fit, FitOptions
from crl_core.inference.stability import (
    MIN_SUPPORT,
    RESAMPLES,
    Refit,
    bootstrap_support,
    holds,
    holds_without_batches,
    other_dimensions,
)
from crl_core.methods.lscale import method as lscale
from crl_core.methods.lscale.reduction import LINEAR_HIDDEN, changing_rows
from crl_core.responders import fitting as refinement
from crl_core.responders.fitting import Refinement
from crl_core.scores.estimators import ScoreSummary
from crlflow.data.cache.store import Draft, Ref
from crlflow.tasks.factors import Factors, environments
from crlflow.tasks.fit import Fitted
from crlflow.tasks.programs import Programs
from crlflow.tasks.scores import Scores

EDGE_TYPES = {"source": str, "target": str, "weight": float, "support": float, "q_value": float, "kind": str}
RESAMPLING, DIMENSION, BATCH = "resampling the cells", "a change of dimension", "leaving out a batch"


@dataclass(frozen=True)
class Graph:
    edges: pd.DataFrame  # the called edges, with the columns of EDGE_TYPES
    rejected: pd.DataFrame  # significant but unstable edges: the same columns, and `reason`
    verdict: str  # why the graph is empty, or how far to trust it
    warnings: list[str]
    method: str


def run(draft: Draft, *, programs: Ref, factors: Ref, scores: Ref | None, fit: Ref, seed: int) -> Graph:
    names, reduced, fitted = programs.load(Programs).names, factors.load(Factors), fit.load(Fitted)
    reason = why_empty(len(names), reduced, fitted)
    if reason or fitted.fit is None:
        return no_graph(reason)

    found, data = fitted.fit, environments(factors)
    if fitted.refinement:
        refit, in_dimensions = _responder_refits(factors, reduced, fitted.refinement)
    else:
        summary = scores.load(Scores).summary if scores else None
        assert summary is not None  # The scores stage is skipped only for the responder model.
        refit, in_dimensions = _lscale_refits(data, summary, found, fitted.options)
    return judged(fitted, names, *checked(found, data, refit, in_dimensions, seed), bool(reduced.full_noise))


def checked(
    found: Fit, data: Environments, refit: Refit, in_dimensions: list[Matrix], seed: int
) -> tuple[Matrix, dict[str, Mask]]:
    """The edges' support, and which of them pass each check that these data allow."""
    weights, rng = found.edges * found.weights, np.random.default_rng(seed)
    support = found.support if _is_costly(found) else bootstrap_support(data, weights, refit, rng)
    passed = {} if np.isnan(support).all() else {RESAMPLING: support >= MIN_SUPPORT}
    if in_dimensions:
        passed[DIMENSION] = np.all([holds(weights, again) for again in in_dimensions], axis=0)
    if data.batch is not None and np.ptp(data.batch):
        passed[BATCH] = holds_without_batches(data, weights, refit)
    return support, passed


def _is_costly(found: Fit) -> bool:
    """Whether a refit is LSCALE-I's nonlinear one, which is too slow to repeat on resamples."""
    return found.nonlinear and not found.network


def _is_untested(found: Fit) -> bool:
    """Whether a threshold alone chose the edges. The published GSCALE-I tests its own too, as a rule."""
    return bool(np.isnan(found.q_values).all())


def no_graph(reason: str) -> Graph:
    empty = pd.DataFrame(columns=list(EDGE_TYPES)).astype(EDGE_TYPES)
    return Graph(empty, empty.assign(reason=pd.Series(dtype=str)), reason, [], "")


def judged(fitted: Fitted, names: list[str], support: Matrix, passed: dict[str, Mask], noisy: bool) -> Graph:
    """The fit's edges, called if they passed every check. `noisy`: the cells have counting noise."""
    found = fitted.fit
    assert found is not None
    table = _table(found, support, passed, names)
    called = table["reason"] == ""
    return Graph(
        edges=table[called].drop(columns="reason").reset_index(drop=True),
        rejected=table[~called].reset_index(drop=True),
        verdict=f"{_verdict(passed, found, fitted, noisy)} {_withheld(found)}".strip(),
        warnings=[],
        method=_method(list(passed), found) if passed else "",
    )


def why_empty(programs: int, reduced: Factors, fitted: Fitted) -> str:
    """Why there is no candidate edge, or "" if there are some."""
    if fitted.fit is None:
        return "No perturbation had a detectable effect, so there is no graph."
    if programs == 1:
        return "There is only one program, so there is no edge to find."
    if fitted.refinement and not reduced.counted:
        return (
            "Edges are not identified from these log values: the logarithm bends a plain shift into a change "
            "of covariance, which would read as edges. Run on the raw counts."
        )
    if fitted.refinement and (fitted.refinement.separable & fitted.refinement.firm).sum() < 2:
        return (
            f"Edges are not identified: of the {programs} programs, no two are both strong enough to be "
            "modelled in single cells and distinct from a blend of the others in these genes."
        )
    if fitted.refinement and _all_overlap(fitted.refinement):
        return (
            "Edges are not identified: the programs' effects overlap, so the perturbations cannot be taken "
            "to act on one program each."
        )
    if fitted.refinement and not fitted.refinement.varies.any():
        return (
            "Edges are not identified: between control cells the programs vary no more than the counting "
            "noise, so nothing can be seen to depend on them. Deeper sequencing or more genes would help."
        )
    if not fitted.fit.edges.any() and fitted.fit.set_aside:
        return f"{_withheld(fitted.fit)} That is no evidence that the programs are independent."
    if not fitted.fit.edges.any() and fitted.options.variant == "published":
        bar = "the threshold" if _is_untested(fitted.fit) else "both the test of an edge and the threshold"
        return f"No pair passed {bar} of the published algorithm, which depends on the data's units."
    if not fitted.fit.edges.any():
        return (
            "No perturbation clearly changed how its program depends on another. A "
            "perturbation that only shifts its program shows a direction and no edge, so this is not "
            "evidence that the programs are independent."
        )
    return ""


def _all_overlap(refined: Refinement) -> bool:
    """Whether overlap rules out every pair that could otherwise have been tested."""
    tested = refined.separable & refined.firm
    return not np.triu(np.outer(tested, tested) & ~refined.overlapping, 1).any()


def _responder_refits(factors: Ref, reduced: Factors, start: Refinement) -> tuple[Refit, list[Matrix]]:
    """How to refit on other cells, and the edges' weights with fewer factors and with more."""
    data, noise, chosen = environments(factors, spare=True), reduced.full_noise, reduced.loadings.shape[1]
    assert noise is not None  # The responder model is only fitted where there is noise.
    available = data.values.shape[1]
    others = [
        refinement.refit(data.project(np.eye(k, available)), noise.leading(k), start)
        for k in other_dimensions(data.nodes, chosen, available)
    ]
    return partial(refinement.refit, noise=noise.leading(chosen), start=start), others


def _lscale_refits(
    data: Environments, summary: ScoreSummary, start: Fit, options: FitOptions
) -> tuple[Refit, list[Matrix]]:
    """The same for measurements, of whose further directions the half that changes least is dropped."""

    def refit(data: Environments, summary: ScoreSummary, start: Fit) -> Matrix:
        if not start.nonlinear:
            return lscale.refit(data, start, options)
        # A nonlinear edge has a size but no sign to keep.
        return np.copysign(lscale.fit(data, summary, options).proposed, start.weights)

    others, further = [], data.values.shape[1] - data.nodes
    if further:
        moments = data.moments()
        rows = changing_rows(moments, data.nodes, min(further, LINEAR_HIDDEN) // 2)
        back = rows @ moments.covariances[0]
        narrow = replace(start, encoder=start.encoder @ back.T, offset=rows @ start.offset)
        others = [
            refit(
                data.project(rows),
                replace(summary, correlations=back @ summary.correlations @ back.T),
                narrow,
            )
        ]
    return partial(refit, summary=summary, start=start), others


def _table(found: Fit, support: Matrix, passed: dict[str, Mask], names: list[str]) -> pd.DataFrame:
    rows = [
        {
            "source": names[i],
            "target": names[j],
            "weight": found.weights[i, j],
            "support": support[i, j],
            "q_value": found.q_values[i, j],
            "kind": found.kind,
            "reason": "; ".join(
                f"did not survive {check}" for check, held in passed.items() if not held[i, j]
            ),
        }
        for i, j in np.argwhere(found.edges)
    ]
    return pd.DataFrame(rows).astype(EDGE_TYPES).sort_values(["q_value", "support"], ascending=[True, False])


def _joined(checks: list[str], word: str) -> str:
    return f" {word} ".join(filter(None, [", ".join(checks[:-1]), checks[-1]]))


def _edges(count: int) -> str:
    return f"{count} edge{'s' * (count != 1)}"


def _withheld(found: Fit) -> str:
    """How many edges passed their test and are not called, and why. They are named nowhere."""
    return " ".join(
        f"The fit withheld {_edges(int(np.count_nonzero(weights)))}, because {reason}."
        for reason, weights in found.set_aside.items()
    )


def _meaning(found: Fit, options: FitOptions) -> str:
    """Soft interventions give direct edges too, where the mechanisms are nonlinear."""
    if found.kind == "ancestral":
        return "An edge means that its source acts on its target, perhaps through other programs."
    if found.network:
        return "An edge is a direct effect, under the conditions of the method's guarantee."
    if options.intervention == "hard":
        return "An edge is a direct effect, provided that the interventions are hard, as was stated."
    return "An edge is a direct effect, provided that every parent acts nonlinearly."


def _verdict(passed: dict[str, Mask], found: Fit, fitted: Fitted, noisy: bool) -> str:
    """Follows the report's statement of the edges, or that there is none, and does not repeat it."""
    checks, meaning = list(passed), _meaning(found, fitted.options)
    called = int(np.all([found.edges, *passed.values()], axis=0).sum())
    rejected = int(found.edges.sum()) - called
    if not called:
        failed = [check for check, held in passed.items() if (found.edges & ~held).any()]
        return f"The fit suggested {_edges(rejected)}, which did not survive {_joined(failed, 'or')}."
    if not checks:
        return f"The published algorithm gave {_edges(called)}, by a threshold and with no test. {meaning}"
    others = f"; {rejected} more did not" if rejected else ""
    sentences = [f"{_edges(called)} survived {_joined(checks, 'and')}{others}.", meaning]
    if BATCH not in checks:
        sentences.append("There is only one batch, so replication could not be checked.")
    if _is_untested(found):
        sentences.append("The published algorithm thresholds edges and controls no error rate.")
        sentences += ["It also ignores counting noise and escaping cells, which both read as edges."] * noisy
    return " ".join(sentences)


def _method(checks: list[str], found: Fit) -> str:
    held = "half its weight" if found.nonlinear else "its sign and half its weight"
    kept = f"An edge was kept if it held {held} on {_joined(checks, 'and')}."
    if RESAMPLING not in checks:
        return kept
    source = (
        "as judged from the information matrix" if _is_costly(found) else f"of {RESAMPLES} bootstrap refits"
    )
    return f"{kept} Its support had to be at least {MIN_SUPPORT:.0%} {source}."
