"""The report: one page that needs no other file and no network."""

import colorsys
import math
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from crl_core.layout import CONTROL, arm
from crl_core.programs.profiles import MOST_MODELLED
from crl_core.wording import counted
from crlflow.data.results.writers import open_templates
from crlflow.tasks.figures import data_address
from crlflow.tasks.report import drawings
from crlflow.tasks.report.findings import findings, headline
from crlflow.tasks.report.study import Study

# The page shows the top of each list. The CSV files hold the rest.
PROGRAM_GENES, CHANGED_GENES, SCATTERS = 8, 12, 6
# The Okabe-Ito colours, which colour-blind readers can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7a5195", "#8c6d31")
GOLDEN_TURN = 0.381966


def write_page(study: Study, path: Path) -> None:
    templates = open_templates(Path(__file__).parent)
    templates.filters |= {"figure": _figure, "count": counted, "picture": data_address}
    programs, families = [_program(study, i) for i in range(len(study.programs.names))], dict[str, list]()
    for program, family in zip(programs, study.hierarchy["family"], strict=True):
        families.setdefault(family * study.has_many_programs, []).append(program)
    colours = {name: _colour(i) for i, name in enumerate(study.programs.names)}
    page = templates.get_template("page.html").render(
        study=study,
        findings={finding.topic: finding for finding in findings(study)},
        headline=headline(study),
        colours=colours,
        node_colours={family: colours[kin[0]["name"]] for family, kin in families.items()} | colours,
        perturbations=_perturbations(study),
        programs=programs,
        families=families,
        diagrams={
            name: _diagram(study, edges)
            for name, edges in study.edges.groupby(study.edges.get("context", lambda _: ""))
        },
        node=(drawings.NODE_WIDTH, drawings.NODE_HEIGHT),
        panels=study.fitted.panels if study.fitted else [],
        umap=_umap(study),
        scatters={} if study.evaluation.points.empty else _scatters(study.evaluation.points),
    )
    path.write_text(page, encoding="utf-8")


def _diagram(study: Study, edges: pd.DataFrame) -> tuple[drawings.Diagram | None, bool]:
    """Of the programs, or of their families if that is too many. Also whether it is of the families.

    Two families are joined by the surest edge between their programs, and those edges choose the families.
    """
    if len(pd.unique(edges[["source", "target"]].to_numpy().ravel())) <= MOST_MODELLED:
        return drawings.diagram(edges), False
    family = study.hierarchy.set_index("program")["family"]
    edges = edges.assign(source=edges["source"].map(family), target=edges["target"].map(family))
    edges = edges[edges["source"] != edges["target"]].sort_values("q_value", kind="stable")
    edges = edges.drop_duplicates(["source", "target"])
    shown = pd.unique(edges[["source", "target"]].to_numpy().ravel())[:MOST_MODELLED]
    edges = edges[edges["source"].isin(shown) & edges["target"].isin(shown)]
    return None if edges.empty else drawings.diagram(edges), True


def _figure(value: Any) -> str:
    """A number to three digits, or nothing for a missing one."""
    if isinstance(value, bool | np.bool_):
        return "yes" if value else "no"
    if isinstance(value, int | np.integer):
        return f"{value:,}"
    if not isinstance(value, float | np.floating):
        return "" if value is None else str(value)
    size = abs(float(value))
    if math.isnan(size):
        return ""
    return f"{value:,.0f}" if size >= 100 else f"{value:.1e}" if 0 < size < 1e-3 else f"{value:.3g}"


def _colour(index: int) -> str:
    if index < len(COLOURS):
        return COLOURS[index]
    return "#" + bytes(round(255 * c) for c in colorsys.hls_to_rgb(index * GOLDEN_TURN % 1, 0.42, 0.55)).hex()


def _perturbations(study: Study) -> list[dict[str, Any]]:
    genes = study.effects.genes
    strongest = genes.iloc[np.argsort(-genes["log2_fold_change"].abs().to_numpy(float), kind="stable")]
    changed: dict[str, list[tuple[str, float]]] = {}
    for row in strongest.groupby("perturbation", observed=True).head(CHANGED_GENES).itertuples():
        changed.setdefault(row.perturbation, []).append((row.gene, row.log2_fold_change))
    names = study.perturbations["perturbation"]
    table = study.perturbations.assign(
        active=names.isin(study.effects.perturbations.query("active")["perturbation"]),
        genes=[changed.get(name, []) for name in names],
        n_genes=genes["perturbation"].value_counts().reindex(names, fill_value=0).to_numpy(),
        checks=names.map(study.checks.groupby("perturbation")["check"].agg("; ".join)).fillna(""),
    )
    return table.sort_values(["active", "effect"], ascending=False, kind="stable").to_dict("records")


def _program(study: Study, index: int) -> dict[str, Any]:
    name, members = study.programs.names[index], study.programs.members
    loadings = study.loadings.iloc[:, index + 1].set_axis(study.loadings.iloc[:, 0])
    up, down = loadings[loadings > 0].nlargest(PROGRAM_GENES), loadings[loadings < 0].nsmallest(PROGRAM_GENES)
    members = members[members["program"] == name]
    checks = study.checks[study.checks["perturbation"].isin(members["perturbation"])]
    return {
        "name": name,
        "changed": set().union(*study.changed_genes.get(name, {}).values()),
        "checks": checks["check"].value_counts().to_dict(),
        "stability": study.programs.stability.get(name, math.nan),
        "members": members.to_dict("records"),
        "up": list(up.items()),
        "down": list(down.items()),
        "picture": _pixel_map(study, loadings) if study.screen.image else None,
        "largest": loadings.abs().max(),
        "sets": study.enrichment[study.enrichment["program"] == name].to_dict("records"),
    }


def _pixel_map(study: Study, loadings: pd.Series) -> np.ndarray:
    """A program's loadings as a picture, in which mid-grey is no change."""
    assert study.screen.image
    values = loadings.reindex(study.screen.genes, fill_value=0).to_numpy(float)
    grey = np.rint(127.5 * (1 + values / (np.abs(values).max() or 1)))
    return grey.astype(np.uint8).reshape(study.screen.image)


def _umap(study: Study) -> dict[str, str] | None:
    """Dots by group: "control", "other", or "=" and the name of a program."""
    if study.embedding is None:
        return None
    group = {CONTROL: "control"} | {name: f"={program}" for name, program in study.program_of.items()}
    rows = study.embedding.rows
    arms = map(arm, study.conditions[rows], study.screen.cells["context"].to_numpy()[rows])
    groups = np.array([group.get(name, "other") for name in arms])
    return drawings.scatter(study.embedding.points, groups)


def _scatters(points: pd.DataFrame) -> dict[str, dict[str, str]]:
    return {
        name: drawings.scatter(part[["x", "y"]].to_numpy(float), part["source"].to_numpy(str))
        for name, part in list(points.groupby("combination", sort=False, observed=True))[:SCATTERS]
    }
