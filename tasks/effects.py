"""Stage `effects`: which perturbations do anything, and to which genes."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import ndtr, ndtri
from scipy.stats import false_discovery_control

from crl_core import progress
from crl_core.arrays import Index, Mask, Matrix, Vector
from crl_core.screens.effects import Leveller, SpreadTest, fit_baseline, fit_features, hotelling
from crlflow.data.screen import Screen
from crlflow.data.store import Draft, Ref
from crlflow.tasks.preprocess import Prepared
from crlflow.tasks.screening.confounding import confounding

# Beyond this many, more controls change no test.
MOST_CONTROLS = 50_000
# Each test's share of the error rate. Expression seldom changes its covariance and no mean; measurements do.
EXPRESSION_SHARES = {"genes": 0.45, "mean": 0.45, "covariance": 0.1}
MEASUREMENT_SHARES = {"genes": 0.25, "mean": 0.25, "covariance": 0.5}
# A targeted gene is one test, named in advance, so it needs only the usual 5% level.
OWN_GENE_Z = 1.96
CHECK_COLUMNS = ["perturbation", "check", "detail"]
# Twice the number of components: with fewer controls their covariance is mostly noise.
FEW_CONTROLS = 60


@dataclass(frozen=True)
class Effects:
    # perturbation, n_cells, effect (a distance, in standard deviations of the controls), q_value, active
    perturbations: pd.DataFrame
    redetection: Vector  # (singles,): roughly the chance that resampled cells would make it active
    genes: pd.DataFrame  # perturbation, gene, log2_fold_change, q_value; active perturbations only
    checks: pd.DataFrame  # perturbation, check, detail; flagged rows only
    warnings: list[str]
    method: str


def run(draft: Draft, *, ingest: Ref, preprocess: Ref, fdr: float, seed: int) -> Effects:
    screen, prepared = ingest.load(Screen), preprocess.load(Prepared)
    continuous = screen.scale == "continuous"
    table = _test_components(preprocess, prepared, continuous, np.random.default_rng(seed))
    table["genes"] = np.concatenate(
        [q.min(axis=1) for _, _, q, _ in _gene_results(preprocess, screen.varies)]
    )
    shares = pd.Series(MEASUREMENT_SHARES if continuous else EXPRESSION_SHARES)
    q_value = false_discovery_control(np.minimum((table[shares.index] / shares).min(axis=1), 1))
    table = table.assign(perturbation=prepared.singles, q_value=q_value, active=q_value <= fdr)

    active = table["active"].to_numpy()
    genes, own_gene_checks = _changed_genes(preprocess, screen, prepared, active, fdr)
    confounded, warnings = confounding(screen, prepared, active)
    if (controls := int(prepared.design.reference.sum())) < FEW_CONTROLS:
        warnings.append(
            f"With only {controls} control cells, even strong effects can be missed, and `effect` "
            "understates those that are found. More controls would help most."
        )
    return Effects(
        perturbations=table[["perturbation", "n_cells", "effect", "q_value", "active"]],
        redetection=ndtr(ndtri(fdr / 2) - ndtri(q_value / 2)),
        genes=genes,
        checks=pd.DataFrame([*confounded, *own_gene_checks], columns=CHECK_COLUMNS, dtype=str),
        warnings=warnings,
        method=_method(screen, fdr),
    )


def control_cells(prepared: Prepared, rng: np.random.Generator) -> Index:
    return np.sort(rng.permutation(np.flatnonzero(prepared.design.reference))[:MOST_CONTROLS])


def _test_components(
    preprocess: Ref, prepared: Prepared, continuous: bool, rng: np.random.Generator
) -> pd.DataFrame:
    """For each single its cells, its effect, and the p-values for the mean and the covariance."""
    matrix, design = preprocess.matrix("components"), prepared.design
    controls = control_cells(prepared, rng)
    eligible = np.flatnonzero(design.reference | pd.Series(prepared.condition).isin(prepared.singles))
    sampled = rng.permutation(eligible)[:MOST_CONTROLS]
    sample, x = np.split(matrix.take(np.concatenate([sampled, controls])).astype(float), [len(sampled)])
    # The added directions were chosen by looking at the labels, so they measure effects but test none.
    blind = slice(prepared.n_principal)
    level = Leveller.fit(design, sampled, sample[:, blind])
    features = fit_features(level(sampled, sample[:, blind]), len(controls))

    rows, y = design.rows(controls), level(controls, x[:, blind])
    normal = features.normal(y)
    whole, means, products = (fit_baseline(f, rows) for f in (x, normal, features.products(normal)))
    # Among expression's minor components is little but noise. Among measurements' may be a whole latent.
    spread = SpreadTest.fit(rng, y) if continuous and prepared.n_principal > features.n_paired else None
    results = []
    for single, cells, x in prepared.by_single(matrix, range(len(prepared.singles))):
        rows, y = design.rows(cells), level(cells, x[:, blind])
        normal = features.normal(y)
        p_mean = hotelling(means, normal, rows).p_value
        covariance = hotelling(products, features.products(normal), rows)
        p_covariance = covariance.p_value
        if spread:
            p_covariance = min(2 * p_covariance, 2 * spread.p_value(rng, y), 1)
        distance = max(hotelling(whole, x, rows).distance, covariance.distance * (p_covariance < p_mean), 0)
        results.append((len(cells), np.sqrt(distance), p_mean, p_covariance))
        progress.report("perturbations tested", single + 1, len(prepared.singles))
    return pd.DataFrame(results, columns=["n_cells", "effect", "mean", "covariance"])


def _gene_results(preprocess: Ref, varies: Mask) -> Iterator[tuple[int, Matrix, Matrix, Matrix]]:
    """Blocks of singles: the first one's number, z, q-values within each single, and fold changes."""
    fold_change = preprocess.matrix("gene_fold_change")
    for singles, z in preprocess.matrix("gene_z").chunks():
        q = np.ones(z.shape)
        q[:, varies] = false_discovery_control(2 * ndtr(-np.abs(z[:, varies], dtype=float)), axis=1)
        yield singles.start, z, q, fold_change.read(singles)


def _changed_genes(
    preprocess: Ref, screen: Screen, prepared: Prepared, active: Mask, fdr: float
) -> tuple[pd.DataFrame, list[tuple[str, str, str]]]:
    """The table of changed genes, most significant first in each single, and the own genes that stayed."""
    singles, names = np.array(prepared.singles, object), np.array(screen.genes, object)
    tables, checks = [], []
    for first, z, q, change in _gene_results(preprocess, screen.varies):
        row, gene = np.nonzero((q <= fdr) & active[first : first + len(z), None])
        order = np.lexsort((-np.abs(z[row, gene]), row))
        row, gene = row[order], gene[order]
        columns = {"perturbation": singles[first + row], "gene": names[gene]}
        tables.append(pd.DataFrame(columns).assign(log2_fold_change=change[row, gene], q_value=q[row, gene]))
        for single, own in enumerate(prepared.own_gene[first : first + len(z)]):
            if own >= 0 and abs(z[single, own]) < OWN_GENE_Z:
                checks.append(
                    (singles[first + single], "own gene did not move", _stayed(change[single, own]))
                )
    return pd.concat(tables, ignore_index=True), checks


def _stayed(change: float) -> str:
    return (
        f"Its own gene's log2 fold change, {change:+.2f}, is within chance. The guides may have failed, the "
        "gene may be too rare to measure, or a knockout may have left the transcript."
    )


def _method(screen: Screen, fdr: float) -> str:
    change = (
        "For these continuous values the column of fold changes holds differences of means."
        if screen.scale == "continuous"
        else "Fold changes compare mean normalised expression with that of matched controls."
    )
    return (
        "Each perturbation was compared with the controls gene by gene, and by Hotelling's test on the "
        "rank-normalised principal components and on their products, which detects a change of covariance. "
        "The three tests were combined by a weighted Bonferroni rule, and perturbations were called at a "
        f"Benjamini-Hochberg false-discovery rate of {fdr:g}, as were the genes within each. {change}"
    )
