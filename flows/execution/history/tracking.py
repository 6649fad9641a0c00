"""Recording a job in Prefect as a flow, with a task for each piece of work.

The tasks wait in this process for work that Dask does, so no worker loads Prefect or needs to reach it.
"""

import re
import sys
import time
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar
from uuid import uuid4

from crlflow.execution.failures import EXPECTED
from crlflow.execution.history import guest
from crlflow.execution.history.artifacts import Artifacts
from crlflow.execution.history.crashes import PREFIX, signature
from crlflow.execution.history.server import Server, connected, lasting_address
from crlflow.execution.work import Outcome, Submit, Work

if TYPE_CHECKING:
    from prefect.client.schemas import TaskRun

Value = TypeVar("Value")

# Tasks' states travel as events, which take a moment to be written.
DELIVERY_SECONDS, POLL_SECONDS = 10, 0.25
# Whatever the defaults of the user's profile or flow are.
PLAIN = {"persist_result": False, "retries": 0, "log_prints": False}


def run_flow(name: str, subject: str, body: Callable[[Submit], Value], submit: Submit) -> Value:
    """Run `body` as a flow, inside `server`. What it submits becomes a task, which hands it to `submit`."""
    tasks: list[TaskRun] = []
    found = connected()
    try:
        return as_flow(name, subject, partial(body, partial(_run_task, submit, tasks)))
    finally:
        _await_delivery(found, tasks)


def as_flow(name: str, subject: str, call: Callable[[], Value]) -> Value:
    """`call()` as a run of the flow `name`. What it gives or raises stands even if the record is lost."""
    import httpx
    from prefect import flow
    from prefect.exceptions import Abort, ObjectNotFound

    values: list[Value] = []
    errors: list[BaseException] = []

    def recorded() -> None:
        sign_run()
        try:
            values.append(call())
        except BaseException as error:
            errors.append(error)
            log_failure(subject, error)
            raise

    # Prefect knows a subflow by this and by its turn. In a retry, it would take another screen's place.
    recorded.__qualname__ = uuid4().hex
    found = connected()
    try:
        # `call` is no parameter of the flow, since Prefect would copy it and send it to the server.
        flow(recorded, name=PREFIX + name, flow_run_name=_literal(subject), **PLAIN)()
    except (httpx.HTTPError, ObjectNotFound, Abort) as error:
        if errors:
            raise errors[0] from None
        if _is_withdrawn(error):
            print(f"Warning: the record of {subject} was deleted or closed in Prefect.", file=sys.stderr)
        elif values:
            print(f"Warning: the Prefect server at {found.url} was lost during the run.", file=sys.stderr)
        else:
            raise found.unreachable(error) from None
    if errors:
        raise errors[0]
    # The record may go before the work begins, as that of each later screen does with its batch's.
    return values[0] if values else call()


def record_failure(name: str, subject: str, parameters: Mapping[str, Any], error: Exception) -> None:
    """Give a run of its own to a job that has failed before it had one, if the server can be reached."""

    def fail() -> None:
        Artifacts(subject).parameters(parameters)
        raise error

    with suppress(Exception):
        as_flow(name, subject, fail)


def log_failure(subject: str, error: BaseException) -> None:
    """Put the reason in the log of the current run, with its traceback if it is a bug."""
    if isinstance(error, Exception):
        text = str(error) if isinstance(error, EXPECTED) else "".join(traceback.format_exception(error))
        Artifacts(subject).log(text, "ERROR")


def run_link() -> str:
    """The current flow run's page, unless there is no run or its server ends with it."""
    run = getattr(guest.host(), "flow_run", None)
    return f"{address}/runs/flow-run/{run.id}" if run and (address := lasting_address()) else ""


def _is_withdrawn(error: BaseException) -> bool:
    """Whether the server answers, but has no open record of the run or of its parent."""
    import httpx

    if isinstance(error, httpx.HTTPStatusError):
        return error.response.status_code in (httpx.codes.NOT_FOUND, httpx.codes.CONFLICT)
    return not isinstance(error, httpx.HTTPError)


def sign_run() -> None:
    """Label the current flow run with its process, so that it can be closed if that is killed."""
    from prefect.context import FlowRunContext
    from prefect.exceptions import ObjectNotFound

    context = FlowRunContext.get()
    with suppress(ObjectNotFound):
        context.client.update_flow_run_labels(context.flow_run.id, signature())


def _run_task(submit: Submit, tasks: "list[TaskRun]", label: str, work: Work) -> Outcome[Any]:
    from prefect import task
    from prefect.cache_policies import NO_CACHE
    from prefect.context import TaskRunContext
    from prefect.states import Completed

    outcomes: list[Outcome[Any]] = []

    def recorded() -> Any:
        tasks.append(TaskRunContext.get().task_run)
        outcomes.append(submit(label, work))
        return Completed(name="Cached") if outcomes[0].cached else None

    # The store alone knows what is cached: Prefect's cache would outlive a deleted store.
    task(recorded, name=label, task_run_name=_literal(label), cache_policy=NO_CACHE, **PLAIN)()
    return outcomes[0]


def _literal(name: str) -> str:
    """Prefect takes a run's name for a template."""
    return re.sub(r"[{}]", "_", name)


def _await_delivery(found: Server, tasks: "list[TaskRun]") -> None:
    """Our own server is about to stop, so see that it has written the last task's end."""
    import httpx
    from prefect import get_client
    from prefect.exceptions import ObjectNotFound

    if not tasks or found.process is None or found.process.poll() is not None:
        return
    deadline = time.monotonic() + DELIVERY_SECONDS
    with suppress(httpx.HTTPError, ObjectNotFound), get_client(sync_client=True) as client:
        if run := tasks[-1].flow_run_id:
            # Raises if the run was deleted, whose tasks are never written.
            client.read_flow_run(run)
        while time.monotonic() < deadline:
            with suppress(ObjectNotFound):
                if client.read_task_run(tasks[-1].id).end_time:
                    return
            time.sleep(POLL_SECONDS)
