"""How the effects were tested, for a paper's methods."""

from crlflow.data.vocabulary import Screen

UNTESTED = (
    'This condition summary lacks variances (layers["variance"]) or cell counts (obs["n_cells"]), so there '
    "are no q-values and no changed genes. A perturbation counts as active only if its change has a shape "
    "that noise lacks, which takes at least three singles and misses weak effects."
)
LIMITS = (
    "The input is {}. It supports programs, edges from means and predicted means; responders, "
    "latent values, edges from covariance and predicted cells need single cells."
)


def describe(screen: Screen, kinds: list[str], tested: bool, fdr: float) -> str:
    """kinds: of the units whose variation was learned."""
    called = (
        f"perturbations were called at a Benjamini-Hochberg false-discovery rate of {fdr:g}, as were the "
        "genes within each."
    )
    unit = "log1p of normalised counts" if screen.scale == "counts" else "the input's own units"
    sizes = f"A perturbation's effect is the length of its denoised change, in {unit}. "
    if screen.summary:
        text = sizes + (
            f"Genes were compared with the controls by t tests, combined by Simes' rule, and {called}"
            if tested
            else "Without a measure of noise it was not tested, and counted as active if its change had a "
            "shape that noise lacks."
        )
    elif screen.bulk:
        text = f"{sizes}{_samples(screen)} The genes were combined by Simes' rule, and {called}"
    else:
        text = _cells(screen, kinds, called)
    return text + (tested and any(screen.contexts)) * (
        " This was done within each context. Each gene's change was then "
        "compared between them by Welch's test, and the genes were combined by Simes' rule."
    )


def _samples(screen: Screen) -> str:
    blocks = [*screen.groupings.populations, *screen.groupings.samples, *screen.covariates]
    allowed = f", allowing for {', '.join(blocks)}" * bool(blocks)
    scaled = "their depth" if screen.has_depth else "median ratios (Anders and Huber 2010)"
    model = (
        f"Counts were scaled by {scaled}, and each gene was fitted by a negative-binomial model with a "
        "trended dispersion and a quasi-likelihood variance (Lund et al. 2012)"
        if screen.counted
        else "Each gene was fitted by least squares"
    )
    return (
        f"{model}{allowed}. The variances were moderated across "
        "genes by empirical Bayes (Smyth 2004), and the tests were Student's, with samples as the unit."
    )


def _cells(screen: Screen, kinds: list[str], called: str) -> str:
    change = (
        "For these continuous values the column of fold changes holds differences of means."
        if screen.scale == "continuous"
        else "Fold changes compare mean normalised expression with that of matched controls."
    )
    units = (
        f"The variation among {' and among '.join(kinds)} was learned within the controls and within "
        "perturbations, moderated across genes by empirical Bayes (Smyth 2004), and added to that among "
        "cells. "
        if kinds
        else "Cells were the unit of replication. "
    )
    batch = "batch, " * ("batch" in screen.receipt.columns)
    tests = (
        f"All targets were estimated together, by a linear regression that also held {batch}depth and, "
        "beside control guides, the cell's number of guides. Each was tested gene by gene, with a correction "
        "for skew, and by Hotelling's test on the rank-normalised principal components. "
        if screen.crowded
        else "Each perturbation was compared with the controls gene by gene, and by Hotelling's test on the "
        "rank-normalised principal components and on their products, which detects a change of covariance. "
    )
    return f"{tests}{units}The tests were combined by a weighted Bonferroni rule, and {called} {change}"
