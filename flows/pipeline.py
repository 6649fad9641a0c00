"""The wiring of the stages, written once for every way of running them."""

import importlib
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from crlflow import keys
from crlflow.data.companions import files_read
from crlflow.data.digests import digest
from crlflow.data.store import Ref, build
from crlflow.execution import Outcome, Submit, Watcher, execute
from crlflow.settings.job import Settings

CELL_STAGES = {
    "ingest": "crlflow.tasks.ingest",
    "preprocess": "crlflow.tasks.preprocess",
    "effects": "crlflow.tasks.effects",
    "programs": "crlflow.tasks.programs",
    "factors": "crlflow.tasks.factors",
    "scores": "crlflow.tasks.scores",
    "fit": "crlflow.tasks.fit",
    "graph": "crlflow.tasks.graph",
    "umap": "crlflow.tasks.umap",
    "extrapolate": "crlflow.tasks.extrapolate",
    "evaluate": "crlflow.tasks.evaluate",
    "report": "crlflow.tasks.report",
}
SUMMARY_STAGES = {
    "ingest": "crlflow.tasks.ingest",
    "effects": "crlflow.tasks.summaries.effects",
    "programs": "crlflow.tasks.summaries.programs",
    "extrapolate": "crlflow.tasks.summaries.extrapolate",
    "evaluate": "crlflow.tasks.summaries.evaluate",
    "report": "crlflow.tasks.report",
}
# The stages that a method has its own module for, or no use for. A stage that asks for a skipped one gets None.
METHOD_STAGES: dict[str, dict[str, str | None]] = {
    "lscale": {},
    "gscale": {"scores": None, "fit": "crlflow.tasks.gscale.fit", "graph": "crlflow.tasks.gscale.graph"},
    "climb": {
        "programs": "crlflow.tasks.climb.programs",
        "scores": None,
        "fit": "crlflow.tasks.climb.fit",
        "graph": "crlflow.tasks.climb.graph",
    },
}
# These say where a stage runs, not what it computes.
UNKEYED = {"device"}


@dataclass(frozen=True)
class Step:
    """One stage, ready to run anywhere that can see the cache."""

    ref: Ref
    module: str
    arguments: dict[str, Any]

    def __call__(self) -> Outcome[Ref]:
        start = time.perf_counter()
        cached = self.ref.exists()
        if not cached:
            build(self.ref, partial(importlib.import_module(self.module).run, **self.arguments))
        return Outcome(self.ref, cached, time.perf_counter() - start)


def steps(settings: Settings, until: str = "report") -> Iterator[Step]:
    """The analysis in order. `ingest` must be finished before the next step is asked for."""
    values, order = settings.flat(), list(CELL_STAGES)
    refs: dict[str, Ref] = {}

    def step(name: str, module: str) -> Step:
        # `programs` and `scores` name both a stage and a setting. Downstream, `chosen_` asks for the setting.
        earlier = order[: order.index(name)]
        arguments = {
            word: refs.get(word) if word in earlier else values[word.removeprefix("chosen_")]
            for word in keys.keywords(module)
        }
        keyed = {
            word: _identity(value, settings.cache) for word, value in arguments.items() if word not in UNKEYED
        }
        refs[name] = Ref(settings.cache, name, keys.key(module, keyed))
        return Step(refs[name], module, arguments)

    yield step("ingest", CELL_STAGES["ingest"])
    changes = METHOD_STAGES[settings.method] | ({"umap": None} if settings.no_umap else {})
    plan = SUMMARY_STAGES if refs["ingest"].peek("summary") else CELL_STAGES | changes
    for name in order[1 : order.index(until) + 1]:
        if module := plan.get(name):
            yield step(name, module)


def run_stages(
    settings: Settings, until: str = "report", watcher: Watcher | None = None
) -> list[Outcome[Ref]]:
    """Bring every stage up to date. If all are cached, nothing is started."""
    watcher = watcher or Watcher()
    if all(step.ref.exists() for step in steps(settings, until)):
        outcomes = [step() for step in steps(settings, until)]
        for outcome in outcomes:
            watcher.finished(outcome.value.stage, outcome)
        return outcomes

    def body(submit: Submit) -> list[Outcome[Ref]]:
        return [submit(step.ref.stage, step) for step in steps(settings, until)]

    return execute("analyse", settings.title, body, settings, watcher)


def compute(settings: Settings, until: str = "report") -> dict[str, Ref]:
    """The stores of the stages up to `until`, by name."""
    return {outcome.value.stage: outcome.value for outcome in run_stages(settings, until)}


def _identity(value: Any, cache: Path) -> Any:
    """What stands for an argument in a key: for a store its key, for a file its content."""
    if isinstance(value, Ref):
        return value.key
    if isinstance(value, Path):
        return [digest(file, cache) for file in files_read(value)]
    if isinstance(value, tuple | list):
        return [_identity(item, cache) for item in value]
    return value
