"""From a fit and its checks to the edges that are reported, and what may be said of them."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from crl_core.arrays import Mask
from crl_core.edges import Edges
from crl_core.fits import Fit, FitOptions
from crl_core.inference.stability import BATCH, Checks
from crl_core.wording import counted, joined


@dataclass(frozen=True)
class Verdict:
    """edges: those that the fit proposed, the likeliest first. They are called if they passed every check.

    failures: for each of the others, the checks that it did not survive, in words.
    trust: why the graph is empty, or how far to trust it. method: what was done.
    """

    edges: Edges
    failures: list[str]
    trust: str
    method: str = ""


NO_PROGRAM = Verdict(Edges.of(np.zeros((0, 0), bool)), [], "There is no program, and so no graph.")


def judge(fit: Fit, options: FitOptions, confirm: Callable[[], Checks], noisy: bool) -> Verdict:
    """confirm: runs the checks, if there is an edge to check. noisy: the cells have counting noise."""
    checks = confirm() if fit.edges.any() else Checks(fit.support, {}, "", _why_empty(fit, options))
    source, target = np.nonzero(fit.edges)
    order = np.lexsort((-checks.support[source, target], fit.q_values[source, target]))
    pairs = source[order], target[order]
    failures = [
        "; ".join(f"did not survive {check}" for check, held in checks.passed.items() if not held[i, j])
        for i, j in zip(*pairs, strict=True)
    ]
    called = np.array([not failure for failure in failures], bool)
    tests = fit.p_values[pairs], fit.q_values[pairs]
    edges = Edges(len(fit.edges), *pairs, called, fit.weights[pairs], checks.support[pairs], *tests, fit.kind)
    trust = checks.verdict or f"{_account(checks.passed, fit, options, noisy)} {_withheld(fit)}".strip()
    return Verdict(edges, list(filter(None, failures)), trust, checks.method)


def _why_empty(fit: Fit, options: FitOptions) -> str:
    noun = "factor" if options.factors else "program"
    if len(fit.edges) == 1:
        return f"There is only one {noun}, so there is no edge to find."
    if fit.why_empty:
        return fit.why_empty
    if fit.set_aside or not fit.identified:
        return f"{_withheld(fit) or fit.guarantee} That is no evidence that the {noun}s are independent."
    if options.variant == "published":
        bar = "the threshold" if _is_untested(fit) else "both the test of an edge and the threshold"
        return f"No pair passed {bar} of the published algorithm, which depends on the data's units."
    return (
        "No perturbation clearly changed how its program varies with another from cell to cell. That takes "
        "hundreds of responding cells, and a mere shift never shows it, so this is not evidence that the "
        "programs are independent."
    )


def _is_untested(fit: Fit) -> bool:
    """Whether a threshold alone chose the edges. The published GSCALE-I tests its own too, as a rule."""
    return bool(np.isnan(fit.q_values).all())


def _withheld(fit: Fit) -> str:
    """How many edges passed their test and are not called, and why. They are named nowhere."""
    return " ".join(
        f"The fit withheld {counted(int(np.count_nonzero(weights)), 'edge')}, because {reason}."
        for reason, weights in fit.set_aside.items()
    )


def _meaning(fit: Fit, options: FitOptions) -> str:
    """Soft interventions give direct edges too, where the mechanisms are nonlinear."""
    if fit.kind == "ancestral":
        return "An edge means that its source acts on its target, perhaps through other programs."
    if fit.network or not (fit.nonlinear or options.intervention == "hard"):
        return "An edge is a direct effect, under the conditions of the method's guarantee."
    if options.intervention == "hard":
        return "An edge is a direct effect, provided that the interventions are hard, as was stated."
    return "An edge is a direct effect, provided that every parent acts nonlinearly."


def _account(passed: dict[str, Mask], fit: Fit, options: FitOptions, noisy: bool) -> str:
    """Follows the report's statement of the edges, or that there is none, and does not repeat it."""
    checks, meaning = list(passed), _meaning(fit, options)
    called = int(np.all([fit.edges, *passed.values()], axis=0).sum())
    found, rejected = counted(called, "edge"), int(fit.edges.sum()) - called
    if not called:
        failed = [check for check, held in passed.items() if (fit.edges & ~held).any()]
        return f"The fit suggested {counted(rejected, 'edge')}, which did not survive {joined(failed, 'or')}."
    if not checks:
        return f"The published algorithm gave {found}, by a threshold and with no test. {meaning}"
    others = f"; {rejected} more did not" if rejected else ""
    sentences = [f"{found} survived {joined(checks, 'and')}{others}.", meaning]
    if BATCH not in checks:
        sentences.append("There is only one batch, so replication could not be checked.")
    if _is_untested(fit):
        algorithm = "The published algorithm" if options.variant == "published" else "The method"
        sentences.append(f"{algorithm} thresholds edges and controls no error rate.")
        sentences += ["It also ignores counting noise and escaping cells, which both read as edges."] * noisy
    return " ".join(sentences)
