"""What a study suggests doing next, in plain words."""

from crl_core.wording import counted
from crlflow.tasks.contexts import said_of_each
from crlflow.tasks.power import wording
from crlflow.tasks.quality.measures import FAIL
from crlflow.tasks.report.study import Study

NOT_INDEPENDENT = (
    "The screen cannot tell which program drives which. That does not mean that they are independent."
)
MORE_CELLS = "Full knockouts with several hundred cells each can also show an order."


def empty_graph(study: Study) -> tuple[str, str]:
    """Why no edge joins the programs, and what would change that."""
    advice = said_of_each(study.network.advice)
    if study.fit and study.fit.why_empty and study.from_observations:
        return NOT_INDEPENDENT, study.fit.why_empty
    if study.from_observations:
        return (
            NOT_INDEPENDENT,
            "More samples may help. Perturbing one factor at a time, with labels, is the surer way.",
        )
    if not study.programs.names:
        remedy = (
            "Check that the guides work, then use more cells, or a condition in which these genes are active."
        )
        return (
            "No perturbation changed the cells clearly enough to make a program, so there is "
            "nothing to join.",
            remedy,
        )
    if len(study.programs.names) == 1:
        return "There is only one program, and an edge needs two.", "Add perturbations of other pathways."
    return NOT_INDEPENDENT, f"{advice} {MORE_CELLS}"


def next_steps(study: Study) -> list[tuple[str, str]]:
    """Each with the section that has its details."""
    if not len(study.perturbations):
        return [(empty_graph(study)[1], "graph")] * study.edges.empty
    steps, edges, pairs = list[tuple[str, str]](), study.network.edges, study.extrapolation.pairs
    failed = study.quality.having(FAIL)
    steps += [
        (remedy, "quality")
        for remedy in dict.fromkeys(study.quality.measures[name].remedy for name in failed)
    ]
    if flagged := study.by_context(study.checks)["perturbation"].nunique():
        steps.append(
            (f"Read the doubts about {counted(flagged, 'perturbation')} before you rely on one.", "checks")
        )
    steps += [
        (step, "power") for planner in study.planners[:1] for step in wording.advice(planner, study.plan)
    ]
    if len(edges):
        first = edges.iloc[0]
        steps.append(
            (
                f"Confirm the clearest edges with other guides, starting with {first['source']} to "
                f"{first['target']}.",
                "network",
            )
        )
    if study.edges.empty:
        steps.append((empty_graph(study)[1], "graph"))
    if panel := int(pairs["in_panel"].sum()):
        purpose = (
            ""
            if study.evaluation.headline["validated"]
            else " Five or more would also show how good the predictions are."
        )
        steps.append(
            (f"Measure the panel of {counted(panel, 'pair')}, beside their singles.{purpose}", "panel")
        )
    return steps
