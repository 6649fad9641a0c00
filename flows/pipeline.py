"""The wiring of the stages, written once for every way of running them."""

import importlib
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import Any

from crlflow import keys
from crlflow.data.cache.digests import Input
from crlflow.data.cache.leases import lease
from crlflow.data.cache.store import Ref, build
from crlflow.execution.execute import execute
from crlflow.execution.work import Outcome, Submit, Task, Watcher, Work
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
    "effects": "crlflow.tasks.effects",
    "programs": "crlflow.tasks.programs",
    "extrapolate": "crlflow.tasks.extrapolate",
    "evaluate": "crlflow.tasks.evaluate",
    "report": "crlflow.tasks.report",
}
# The stages that a method has its own module for, or no use for. Those who ask for a skipped one get None.
METHOD_STAGES: dict[str, dict[str, str | None]] = {
    "lscale": {},
    "gscale": {"scores": None, "fit": "crlflow.tasks.gscale.fit", "graph": "crlflow.tasks.gscale.graph"},
    "climb": {
        "scores": None,
        "fit": "crlflow.tasks.climb.fit",
        "graph": "crlflow.tasks.climb.graph",
    },
}
NEEDS = {"lscale": ("programs",), "gscale": ("programs",), "climb": ()}
PAIRING = {"gscale": "crl_core.methods.gscale.grouping"}
# This says where a stage runs, not what it computes. A stage that takes it is a neural fit, or samples.
DEVICE = "device"


@dataclass(frozen=True)
class Step:
    """One stage, ready to run anywhere that can see the cache."""

    ref: Ref
    module: str
    arguments: dict[str, Any]
    inputs: tuple[Input, ...]

    def __call__(self, **placement: str) -> Outcome[Ref]:
        start = time.perf_counter()
        # Another run may have finished the stage while this one waited for a worker.
        cached = self.ref.claim()
        if not cached:
            run = partial(importlib.import_module(self.module).run, **self.arguments | placement)
            earlier = [value for value in self.arguments.values() if isinstance(value, Ref)]
            build(self.ref, run, [*self.inputs, *earlier])
        return Outcome(self.ref, cached, time.perf_counter() - start)

    def work(self) -> Work:
        """What is left to do: nothing but the outcome, if the stage is cached."""
        if self.ref.claim():
            return Outcome(self.ref, True, 0.0)
        return Task(self, neural=DEVICE in self.arguments, inputs=self.inputs)


def steps(settings: Settings, until: str = "report") -> Iterator[Step]:
    """The analysis in order. `ingest` and a neural `fit` must be finished before the next is asked for."""
    values, order = settings.flat(), list(CELL_STAGES)
    values |= {"needs": NEEDS[settings.method], "pairing": PAIRING.get(settings.method)}
    refs: dict[str, Ref] = {}
    contents: dict[str, str] = {}
    known = cache(partial(Input.of, cache=settings.cache))

    def step(name: str, module: str) -> Step:
        # `programs` and `scores` name both a stage and a setting. Downstream, `chosen_` asks for the setting.
        earlier = order[: order.index(name)]
        arguments = {
            word: refs.get(word) if word in earlier else values[word.removeprefix("chosen_")]
            for word in keys.keywords(module)
        }
        inputs = {path: known(path) for value in arguments.values() for path in _paths(value)}
        keyed = {word: _identity(value, inputs) for word, value in arguments.items() if word != DEVICE}
        keyed |= {word: [keyed[word], content] for word, content in contents.items() if word in keyed}
        if arguments.get("pairing"):
            keyed["pairing"] = keys.key(values["pairing"], {})
        refs[name] = Ref(settings.cache, name, keys.key(module, keyed))
        return Step(refs[name], module, arguments, tuple(inputs.values()))

    yield step("ingest", CELL_STAGES["ingest"])
    refs["ingest"].confirm()
    changes = METHOD_STAGES[settings.method] | ({"umap": None} if settings.no_umap else {})
    plan = SUMMARY_STAGES if refs["ingest"].peek("summary") else CELL_STAGES | changes
    for name in order[1 : order.index(until) + 1]:
        if module := plan.get(name):
            yield (made := step(name, module))
            # Pruned and trained again on another device, a network may order and sign its factors otherwise.
            if name == "fit" and DEVICE in made.arguments:
                contents[name] = made.ref.content()


def run_stages(
    settings: Settings, until: str = "report", watcher: Watcher | None = None, record: str | None = None
) -> list[Outcome[Ref]]:
    """Bring every stage up to date.

    If all are cached nothing is started, unless `record` gives a name to record the run under.
    """
    watcher = watcher or Watcher()
    with lease(settings.cache):
        ahead = steps(settings, until)
        seen: list[Step] = []
        for step in ahead:
            seen.append(step)
            if record or not step.ref.claim():
                body = partial(_submit_all, chain(seen, ahead))
                return execute("analyse", record or settings.title, body, settings, watcher)
    outcomes = [Outcome(step.ref, True, 0.0) for step in seen]
    for outcome in outcomes:
        watcher.finished(outcome.value.stage, outcome)
    return outcomes


def compute(settings: Settings, until: str = "report") -> dict[str, Ref]:
    """The stores of the stages up to `until`, by name."""
    return {outcome.value.stage: outcome.value for outcome in run_stages(settings, until)}


def _submit_all(ordered: Iterator[Step], submit: Submit) -> list[Outcome[Ref]]:
    return [submit(step.ref.stage, step.work()) for step in ordered]


def _paths(value: Any) -> list[Path]:
    items = value if isinstance(value, tuple | list) else [value]
    return [item for item in items if isinstance(item, Path)]


def _identity(value: Any, inputs: dict[Path, Input]) -> Any:
    """What stands for an argument in a key: for a store its key, for a file its content."""
    if isinstance(value, Ref):
        return value.key
    if isinstance(value, Path):
        return inputs[value].digests
    if isinstance(value, tuple | list):
        return [_identity(item, inputs) for item in value]
    return value
