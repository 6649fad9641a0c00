"""The wiring of the stages, written once for every way of running them."""

import importlib
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

from crl_core.errors import InputError
from crl_core.methods.registry import find_method
from crlflow import keys
from crlflow.data.cache.digests import Input
from crlflow.data.cache.leases import lease
from crlflow.data.cache.store import Ref, build, forget
from crlflow.execution.execute import execute
from crlflow.execution.work import Outcome, Submit, Task, Watcher, Work
from crlflow.settings.job import Settings

# In order. Each is a module of `crlflow.tasks`. Those who ask for a stage that is skipped get None.
STAGES = (
    "ingest",
    "preprocess",
    "effects",
    "quality",
    "programs",
    "factors",
    "scores",
    "fit",
    "network",
    "graph",
    "umap",
    "extrapolate",
    "evaluate",
    "activities",
    "report",
)
# A condition summary and bulk samples have no single cells.
CELL_STAGES = ("preprocess", "factors", "scores", "fit", "umap")
# These may run before their record is opened, since none takes much longer than reading the input.
EARLY = STAGES[: STAGES.index("scores")]
# What a method adds to the results, beside its fit.
ADDITIONS = {"gscale": "crlflow.tasks.fit.gscale", "climb": "crlflow.tasks.fit.climb"}
# This says where a stage runs, not what it computes. A stage that takes it is a neural fit, or samples.
DEVICE = "device"


class Source(str):
    """The name of a module that a stage is to load, so that a run is keyed on its own method alone."""


@dataclass(frozen=True)
class Step:
    """One stage, ready to run anywhere that can see the cache."""

    ref: Ref
    arguments: dict[str, Any]
    inputs: tuple[Input, ...]

    def __call__(self, **placement: str) -> Outcome[Ref]:
        start = time.perf_counter()
        # Another run may have finished the stage while this one waited for a worker.
        cached = self.ref.claim()
        if not cached:
            stage = importlib.import_module(module_of(self.ref.stage))
            run = partial(stage.run, **self.arguments | placement)
            build(self.ref, run, [*self.inputs, *_within(self.arguments, Ref)])
        return Outcome(self.ref, cached, time.perf_counter() - start)

    def work(self) -> Work:
        """What is left to do: nothing but the outcome, if the stage is cached."""
        if self.ref.claim():
            return Outcome(self.ref, True, 0.0)
        return Task(self, neural=DEVICE in self.arguments, inputs=self.inputs)


def module_of(stage: str) -> str:
    return f"crlflow.tasks.{stage}"


def steps(
    settings: Settings, until: str = "report", known: Callable[[Path], Input] | None = None
) -> Iterator[Step]:
    """The analysis in order. `ingest` and a neural `fit` must be finished before the next is asked for.

    known: each file as it was when first asked for, if the steps are listed more than once.
    """
    values = settings.flat()
    refs: dict[str, Ref] = {}
    contents: dict[Ref, str] = {}
    known = known or cache(partial(Input.of, cache=settings.cache))

    def identity(value: Any) -> Any:
        """What stands for an argument in a key: for a store its key, for a file or a module its content."""
        match value:
            case Ref():
                return [value.key, contents.get(value)]
            case Source():
                return keys.source_digest(value)
            case Path():
                return known(value).digests
            case dict():
                return {word: identity(item) for word, item in value.items() if word != DEVICE}
        return list(map(identity, value)) if isinstance(value, tuple | list) else value

    def step(name: str, neural: bool = True) -> Step:
        # `scores` names both a stage and a setting. Downstream, `chosen_scores` asks for the setting.
        earlier = {word: refs.get(word) for word in STAGES[: STAGES.index(name)]} | {"stages": dict(refs)}
        arguments = {
            word: earlier[word] if word in earlier else values[word.removeprefix("chosen_")]
            for word in keys.keywords(module_of(name))
            if neural or word != DEVICE
        }
        refs[name] = Ref(settings.cache, name, keys.key(module_of(name), identity(arguments)))
        return Step(refs[name], arguments, tuple(map(known, dict.fromkeys(_within(arguments, Path)))))

    yield step("ingest")
    refs["ingest"].confirm()
    noisy = refs["ingest"].peek("scale") != "continuous"
    method = find_method(settings.method, noisy, settings.variant)
    if refs["ingest"].peek("crowded") and "values" in method.needs:
        raise InputError(
            f"--method {settings.method} takes one guide a cell, and these cells carry many. Leave it out."
        )
    named = {
        "method": method.module,
        "pairing": None if noisy else method.pairing,
        "additions": ADDITIONS.get(settings.method),
    }
    values |= {word: module and Source(module) for word, module in named.items()} | {"needs": method.needs}
    # A method that finds its own latents takes --programs as their number, and has no use for scores.
    own_latents = "programs" not in method.needs
    values["program_count"] = None if own_latents else settings.programs
    values["factor_count"] = settings.programs if own_latents else None
    values["estimator"] = None if own_latents else settings.scores
    skipped = [*["scores"] * ("scores" not in method.needs), *["umap"] * settings.no_umap]
    skipped += CELL_STAGES if refs["ingest"].peek("summary") or refs["ingest"].peek("bulk") else ()
    for name in STAGES[1 : STAGES.index(until) + 1]:
        if name not in skipped:
            yield (made := step(name, name != "fit" or DEVICE in method.needs))
            # Pruned and trained again on another device, a network may order and sign its factors otherwise.
            if name == "fit" and DEVICE in made.arguments:
                contents[made.ref] = made.ref.content()


def run_stages(
    settings: Settings, until: str = "report", watcher: Watcher | None = None, record: str | None = None
) -> list[Outcome[Ref]]:
    """Bring every stage up to date.

    If all are cached nothing is started, unless `record` gives a name to record the run under.
    """
    watcher = watcher or Watcher()
    with lease(settings.cache), ExitStack() as stack:
        stack.callback(forget)
        known, seen = cache(partial(Input.of, cache=settings.cache)), list[Step]()
        for step in steps(settings, until, known):
            seen.append(step)
            if record or not step.ref.claim():
                body = partial(_submit_all, partial(steps, settings, until, known))
                return execute("analyse", record or settings.title, body, settings, watcher, early=EARLY)
    outcomes = [Outcome(step.ref, True, 0.0) for step in seen]
    for outcome in outcomes:
        watcher.finished(outcome.value.stage, outcome)
    return outcomes


def compute(settings: Settings, until: str = "report") -> dict[str, Ref]:
    """The stores of the stages up to `until`, by name."""
    return {outcome.value.stage: outcome.value for outcome in run_stages(settings, until)}


def _submit_all(ordered: Callable[[], Iterator[Step]], submit: Submit) -> list[Outcome[Ref]]:
    return [submit(step.ref.stage, step.work()) for step in ordered()]


def _within(value: Any, kind: type) -> list[Any]:
    """Everything of this kind in nested arguments."""
    if isinstance(value, dict | tuple | list):
        items = value.values() if isinstance(value, dict) else value
        return [found for item in items for found in _within(item, kind)]
    return [value] if isinstance(value, kind) else []
