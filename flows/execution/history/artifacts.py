"""What a run shows in the Prefect UI: its parameters, log, progress, findings and graph."""

import json
import logging
import os
import re
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any, TypeVar
from uuid import UUID

import xxhash

from crlflow.execution.failures import printable
from crlflow.execution.history.access import without_passwords
from crlflow.execution.work import Outcome, Watcher

Value = TypeVar("Value")

# Often enough for someone who watches a long stage, and no burden on the server.
UPDATE_SECONDS = 10
# More than this cannot be read, and the UI refuses to draw 500.
DRAWN_EDGES = 100


class Artifacts:
    """Writes to the current flow run. It gives up quietly if the record is lost, which the flow reports."""

    def __init__(self, subject: str) -> None:
        from prefect.context import FlowRunContext

        self._context: Any = FlowRunContext.get()
        self._subject = subject
        self._progress: UUID | None = None

    def parameters(self, values: Mapping[str, Any]) -> None:
        """Only to be shown. Given to the flow, they would be copied and searched for Prefect's objects."""
        shown = json.loads(printable(json.dumps(values, default=str, ensure_ascii=False)))
        self._send(lambda run: run.client.update_flow_run(run.flow_run.id, parameters=shown))

    def log(self, text: str, level: str = "INFO", at: datetime | None = None) -> None:
        """Straight to the server: Prefect's loggers belong to the whole process, and also print."""
        from prefect.client.schemas.actions import LogCreate
        from prefect.settings import get_current_settings

        number, to_api = logging.getLevelNamesMapping()[level], get_current_settings().logging.to_api
        message = without_passwords(printable(text))[: to_api.max_log_size // 2]
        line = partial(
            LogCreate, name="crlflow", level=number, message=message, timestamp=at or datetime.now(UTC)
        )
        if to_api.enabled:
            self._send(lambda run: run.client.create_logs([line(flow_run_id=run.flow_run.id)]))

    def markdown(self, topic: str, text: str) -> None:
        self._create(topic, "markdown", text, f"The {topic} of {escaped(self._subject)}")

    def progress(self, share: float, description: str) -> None:
        from prefect.client.schemas.actions import ArtifactUpdate

        percent, description = round(100 * share, 1), escaped(description)
        if self._progress is None:
            self._progress = self._create("progress", "progress", percent, description)
        else:
            update = ArtifactUpdate(data=percent, description=description)
            self._send(lambda run: run.client.update_artifact(self._progress, update))

    def _create(self, topic: str, kind: str, data: Any, description: str) -> UUID | None:
        from prefect.client.schemas.actions import ArtifactCreate

        # Under one key, the UI keeps the versions from every run of the subject.
        key = f"{_slug(self._subject)}-{topic}"
        artifact = partial(ArtifactCreate, key=key, type=kind, data=data, description=description)
        created = self._send(lambda run: run.client.create_artifact(artifact(flow_run_id=run.flow_run.id)))
        return created and created.id

    def _send(self, call: Callable[[Any], Any]) -> Any:
        import httpx
        from prefect.exceptions import ObjectNotFound

        try:
            return call(self._context) if self._context else None
        except (httpx.HTTPError, ObjectNotFound):
            self._context = None
            return None


class ShownInPrefect(Watcher):
    """Passes everything on to another watcher, and shows an analysis in its flow run.

    publish: writes the results of the stages' outcomes, and gives their `Result`. The run fails if it does.
    """

    def __init__(
        self,
        inner: Watcher,
        subject: str,
        stages: Sequence[str],
        parameters: Mapping[str, Any],
        publish: Callable[[Any], Any],
    ) -> None:
        self._inner, self._subject, self._stages = inner, subject, stages
        self._parameters, self._publish = parameters, publish
        self._artifacts: Artifacts | None = None
        self._stage, self._updated = "", 0.0
        # What was said before the run was opened, as by the first stages.
        self._early: list[tuple[str, datetime]] = []

    @property
    def has_run(self) -> bool:
        return self._artifacts is not None

    def recorded(self, job: Callable[[], Value]) -> Value:
        self._artifacts = artifacts = Artifacts(self._subject)
        artifacts.parameters(self._parameters)
        for text, at in self._early:
            artifacts.log(text, at=at)
        outcomes = job()
        result = self._publish(outcomes)
        for warning in (*result.summary["misfit"], *result.summary["warnings"]):
            artifacts.log(warning, "WARNING")
        report = printable(f"Report: {result.report}")
        artifacts.log(report)
        artifacts.markdown("findings", f"{findings_text(result.summary)}\n\n{escaped(report)}")
        artifacts.markdown("graph", graph_text(result.directory / "graph.graphml"))
        artifacts.progress(1, "finished")
        return outcomes

    def started(self, name: str) -> None:
        self._inner.started(name)
        if name in self._stages:
            self._stage = name
            self._show(name)

    def advanced(self, what: str, done: int, total: int) -> None:
        self._inner.advanced(what, done, total)
        if self._stage and time.monotonic() - self._updated > UPDATE_SECONDS:
            self._show(f"{self._stage}: {what} {done:,}/{total:,}")

    def noted(self, text: str) -> None:
        self._inner.noted(text)
        self._log(text)

    def finished(self, name: str, outcome: Outcome[Any]) -> None:
        self._inner.finished(name, outcome)
        self._log(f"{name} was cached." if outcome.cached else f"{name} took {outcome.seconds:.1f} s.")

    def _log(self, text: str) -> None:
        if self._artifacts:
            self._artifacts.log(text)
        else:
            self._early.append((text, datetime.now(UTC)))

    def _show(self, description: str) -> None:
        self._updated = time.monotonic()
        if self._artifacts:
            self._artifacts.progress(self._stages.index(self._stage) / len(self._stages), description)


def findings_text(summary: dict[str, Any]) -> str:
    """The report's findings, each with how far to trust it, and its warnings."""
    parts = [
        f"**{topic.capitalize()}.** {escaped(statement)}\n\n> {escaped(summary['trust'][topic])}"
        for topic, statement in summary["findings"].items()
    ]
    cautions = [f"**Warning.** {escaped(line)}" for line in (*summary["misfit"], *summary["warnings"])]
    return "\n\n".join(parts + cautions)


def graph_text(path: Path) -> str:
    """The graph as a Mermaid diagram, which the UI draws, and as a table."""
    import networkx as nx

    graph = nx.read_graphml(path)
    edges = sorted(graph.edges(data=True), key=lambda edge: -abs(edge[2]["weight"]))[:DRAWN_EDGES]
    if not edges:
        return "No edge is called."
    names = dict.fromkeys(name for source, target, _ in edges for name in (source, target))
    ids = {name: f"n{at}" for at, name in enumerate(names)}
    boxes = [f'{ids[name]}["{_mermaid(name)}"]' for name in names]
    lines = {"direct": "-->", "ancestral": "-.->"}
    arrows = [f'{ids[a]} {lines[edge["kind"]]}|"{edge["weight"]:+.2f}"| {ids[b]}' for a, b, edge in edges]
    rows = [(a, b, f"{edge['weight']:+.2f}", f"{edge['support']:.2f}", edge["kind"]) for a, b, edge in edges]
    parts = [
        "\n".join(["```mermaid", "flowchart LR", *boxes, *arrows, "```"]),
        "A solid edge is direct; a dotted one may pass through other programs.",
        table_text(["source", "target", "weight", "support", "kind"], rows),
    ]
    if len(edges) < len(graph.edges):
        parts.append(f"These are the strongest {len(edges)} of {len(graph.edges):,} edges.")
    return "\n\n".join(parts)


def table_text(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *([escaped(cell) for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def escaped(text: str) -> str:
    """Users' text as Markdown that shows it as it is."""
    return re.sub(r"([\\`*_\[\]<>|&~#!$])", r"\\\1", " ".join(text.split()))


def _mermaid(name: str) -> str:
    return re.sub(r"[^\w ]", lambda sign: f"#{ord(sign[0])};", name)


def _slug(subject: str) -> str:
    """A key takes only lower-case letters, digits and dashes. A digest keeps other names apart."""
    slug = "-".join(re.findall(r"[a-z0-9]+", subject.lower()))[:60]
    return (
        slug if slug == subject else f"{slug}-{xxhash.xxh32_hexdigest(os.fsencode(subject))[:4]}".lstrip("-")
    )
