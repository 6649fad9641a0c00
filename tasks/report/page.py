"""The report: one page that needs no other file and no network."""

import math
from functools import cache
from importlib import util
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from markupsafe import Markup
from pydantic_core import to_json

from crl_core.layout import CONTROL, arm
from crl_core.network.totals import Nodes
from crl_core.preprocessing.assay import own_genes
from crl_core.wording import counted
from crlflow.data.results.writers import open_templates
from crlflow.tasks.effects import UNMOVED
from crlflow.tasks.evaluate.interactions import DESCRIBED
from crlflow.tasks.figures import cells, graphs, spec
from crlflow.tasks.figures.catalogue import Catalogue
from crlflow.tasks.figures.effects import EffectFigures
from crlflow.tasks.figures.panels import Panel, picture_grid
from crlflow.tasks.figures.spec import Figure
from crlflow.tasks.power.plans import neediest_first
from crlflow.tasks.report import advice, lookup
from crlflow.tasks.report.findings import findings, headline
from crlflow.tasks.report.methods import methods
from crlflow.tasks.report.study import Study
from crlflow.tasks.report.words import Words

CARD_GENES, NEIGHBOURS, PREDICTED = 8, 8, 6


def cell_figures(study: Study) -> list[Figure]:
    """Those that the results keep, since no table has what they show."""
    figures, points = [], study.evaluation.points
    if study.embedding:
        rows, place = study.embedding.rows, {name: i for i, name in enumerate(study.programs.names)}
        arms = map(arm, study.conditions[rows], study.screen.cells["context"].to_numpy()[rows])
        program = np.array([place.get(study.program_of.get(name, ""), -1) for name in arms])
        marks = study.conditions[rows] == CONTROL, program, study.programs.names
        figures.append(cells.cell_map(study.embedding.points, *marks, study.embedding.given))
    if len(points):
        groups = list(points.groupby("combination", sort=False, observed=True))[:PREDICTED]
        figures += [cells.predicted_cells(name, own) for name, own in groups]
    panels = [*(study.fitted.panels if study.fitted else []), *_pixel_maps(study)]
    return figures + [cells.pictures(panel) for panel in panels if panel.pictures is not None]


def write_page(
    study: Study, catalogue: Catalogue, kept: list[Figure], words: dict[str, Words], path: Path
) -> None:
    figures, effects = {figure.name: figure for figure in (*catalogue.overview(), *kept)}, catalogue.effects
    assert effects
    entries = lookup.Entries(
        effects, own_genes(study.screen.genes, study.effects.arms["perturbation"].tolist())
    )
    programs, families = [_program(study, i) for i in range(len(study.programs.names))], dict[str, list]()
    for program, family in zip(programs, study.hierarchy["family"], strict=True):
        families.setdefault(family * study.has_many_programs, []).append(program)
    tables = _tables(study, catalogue, entries.counts)
    data = {
        "unit": catalogue.unit,
        "fdr": study.fdr,
        "genes": [] if study.screen.image else study.screen.genes,
        "arms": _arms(study, effects, entries.counts),
        "whole": entries.is_whole,
        "untested": np.flatnonzero(~entries.is_tested).tolist() if study.tested else [],
        "factors": study.from_observations,
        "unmoved": UNMOVED,
        "measured": {} if study.screen.crowded else study.screen.combinations,
        "located": study.screen.loci is not None or study.screen.scale == "continuous",
        "tables": {name: lookup.table(table) for name, table in tables.items()},
        "words": words,
        "pathways": list(study.pathways.items()),
        "figures": figures,
        "programs": [[name, figure] for name, figure in catalogue.programs().items()],
        "style": {"up": spec.UP, "down": spec.DOWN, "grey": spec.GREY, "key": graphs.KEY},
    }
    # No name can end the script, or open a comment in it.
    text = to_json(data, inf_nan_mode="null").replace(b"<", rb"\u003c")
    templates = open_templates(Path(__file__).parent)
    templates.filters |= {"figure": _figure, "count": counted}
    page = templates.get_template("page.html").render(
        study=study,
        findings={finding.topic: finding for finding in findings(study)},
        headline=headline(study),
        methods=methods(study),
        steps=advice.next_steps(study),
        empty_graph=advice.empty_graph(study) if study.edges.empty else None,
        families=families,
        figures=figures,
        tables=tables,
        data=Markup(text.decode()),
        entries=entries.packed(lookup.PAGE_BYTES - len(text) - len(_plotly())),
        plotly=_plotly(),
    )
    path.write_text(page, encoding="utf-8")


@cache
def _plotly() -> str:
    """plotly.js, from its Python package, which itself is slow to import and not needed."""
    found = util.find_spec("plotly")
    assert found and found.origin
    return lookup.packed(Path(found.origin).with_name("package_data").joinpath("plotly.min.js").read_bytes())


def _tables(study: Study, catalogue: Catalogue, arms: list[dict[str, Any]]) -> dict[str, pd.DataFrame]:
    receipt, evaluation, table = study.screen.receipt, study.evaluation, study.perturbations
    names, found = (
        table["perturbation"],
        pd.DataFrame(arms, study.effects.arms.index[: len(arms)], ["changed", "tested"]),
    )
    active = names.isin(study.effects.perturbations.query("active")["perturbation"])
    doubts = (
        study.checks["check"]
        .str.capitalize()
        .groupby(study.checks["perturbation"])
        .agg(lambda own: ". ".join(own.unique()))
    )
    detected = (
        ("detected", "none detected") if study.tested else ("stands out, not tested", "does not stand out")
    )
    table = table.assign(
        verdict=np.where(table["effect"].isna(), "not tested", np.where(active, *detected)),
        n_genes=names.map(found["changed"].where(found["tested"] > 0)).astype("Int64"),
        checks=names.map(doubts).fillna(""),
    )
    table = table.loc[
        table.assign(active=active).sort_values(["active", "effect"], ascending=False, kind="stable").index
    ]
    labels = pd.DataFrame(receipt.labels.items(), columns=["label", "condition"])
    labels["n_cells"] = (
        labels["condition"].map(receipt.dropped_conditions | receipt.conditions).astype("Int64")
    )
    labels["left_out"] = np.where(
        labels["condition"] == "",
        "no call",
        np.where(labels["condition"].isin(receipt.dropped_conditions), "too few cells", ""),
    )
    files = "guides memberships hierarchy network edges checks pairs interaction_genes contexts enrichment"
    tables = {
        name: own
        for name in (*files.split(), "quality", "power")
        if (own := catalogue.table(name)) is not None
    }
    if "power" in tables:
        tables["power"] = neediest_first(tables["power"]).drop(columns=["gene", "question", "planned_cells"])
    if "contexts" in tables:
        tables["contexts"] = tables["contexts"].sort_values("q_value", kind="stable")
    tables |= {
        "perturbations": study.by_context(table),
        "withheld": study.network.withheld,
        "candidates": study.graph.rejected,
        "interactions": evaluation.interactions.drop(columns=DESCRIBED[2:]).sort_values(
            "q_value", kind="stable"
        ),
        "errors": evaluation.table[evaluation.table["metric"] == "l2"].drop(columns="metric"),
        "methods": evaluation.overview,
        "singles": evaluation.singles,
        "sampler": evaluation.sampler,
        "labels": labels,
    }
    panels = study.fitted.panels if study.fitted else []
    return tables | {panel.title: panel.table for panel in panels if panel.table is not None}


def _arms(study: Study, effects: EffectFigures, counts: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The rows of effects.h5ad, each with its node in the network and its nearest other rows."""
    arms, near = study.effects.arms, effects.neighbours(NEIGHBOURS)
    nodes = Nodes.among(study.screen.genes, arms["perturbation"].tolist())
    columns = arms.index, arms["perturbation"], arms["context"], nodes.of, counts
    return [
        {
            "name": name,
            "perturbation": target,
            "context": context,
            "node": nodes.names[node],
            "near": near.get(row, []),
            **own,
        }
        for row, (name, target, context, node, own) in enumerate(zip(*columns, strict=True))
    ]


def _figure(value: float) -> str:
    """A number to three digits, or nothing for a missing one."""
    return "" if math.isnan(value) else f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _program(study: Study, index: int) -> dict[str, Any]:
    name, members = study.programs.names[index], study.programs.members
    loadings = study.loadings.iloc[:, index + 1].set_axis(study.loadings.iloc[:, 0])
    up, down = loadings[loadings > 0].nlargest(CARD_GENES), loadings[loadings < 0].nsmallest(CARD_GENES)
    members = members[members["program"] == name]
    checks = study.checks[study.checks["perturbation"].isin(members["perturbation"])]
    return {
        "name": name,
        "pathway": study.pathways.get(name),
        "changed": set().union(*study.changed_genes.get(name, {}).values()),
        "checks": checks["check"].value_counts().to_dict(),
        "stability": study.programs.stability.get(name, math.nan),
        "members": members.assign(target=study.by_context(members)["perturbation"]).to_dict("records"),
        "up": list(up.items()),
        "down": list(down.items()),
        "largest": loadings.abs().max(),
        "sets": study.enrichment[study.enrichment["program"] == name].to_dict("records"),
    }


def _pixel_maps(study: Study) -> list[Panel]:
    """The programs of images, as pictures in which mid-grey is no change."""
    if not study.screen.image or not study.programs.names:
        return []
    values = (
        study.loadings.iloc[:, 1:]
        .set_axis(study.loadings.iloc[:, 0])
        .reindex(study.screen.genes, fill_value=0)
        .to_numpy(float)
        .T
    )
    grey = (1 + values / np.maximum(np.abs(values).max(axis=1, keepdims=True), 1e-30)) / 2
    caption = "How each pixel moves with each program. Light pixels rise with it, and dark ones fall."
    return [picture_grid("Programs", caption, grey[None], study.screen.image, [""], study.programs.names)]
