"""A batch as a flow that Prefect can start: the entry point of `crlflow schedule` and `prefect.yaml`."""

from pathlib import Path
from typing import Any

from prefect import flow, runtime
from prefect.states import Cancelled, Completed, Failed

from crl_core.errors import InputError
from crlflow.batch.index import now
from crlflow.batch.jobs import SCHEDULE_SETTLE_SECONDS, Batch
from crlflow.batch.notices import Busy, reporting
from crlflow.batch.runner import ScreensFailed, describe, opened
from crlflow.execution.history.artifacts import Artifacts
from crlflow.execution.history.server import server
from crlflow.execution.history.tracking import log_failure, sign_run
from crlflow.execution.work import Watcher


def _run_name() -> str:
    """By the time for which it was planned, so that a retry keeps the name."""
    planned = runtime.flow_run.scheduled_start_time.astimezone()
    return f"{Path(runtime.flow_run.parameters['source']).name} {planned:%Y-%m-%d %H:%M}"


@flow(name="crlflow-batch", flow_run_name=_run_name, persist_result=False)
def batch(
    source: Path,
    out: Path,
    config: Path | None = None,
    settings: dict[str, Any] | None = None,
    settle: float = SCHEDULE_SETTLE_SECONDS,
) -> Any:
    """Analyse the new and changed screens of a sheet or folder.

    Args:
        source: A CSV sheet with the columns name and input, or a folder of screens.
        out: The folder for the results and their index.
        config: A TOML file of settings.
        settings: Flags of `crlflow run`, with underscores. They win over the file. Keep secrets out.
        settle: Seconds for which a file must have been left alone to count as copied.
    """
    sign_run()
    job = Batch(source.expanduser().absolute(), out.expanduser().absolute(), config, settings or {}, settle)
    retry = runtime.flow_run.run_count > 1
    try:
        with reporting(job), server(job.shared.cache, own_flow=True), opened(job, True, retry) as run:
            try:
                run.notices.shared.prepare()
            except InputError as error:
                # The screens are analysed all the same.
                _say(f"Warning: {error}")
                Artifacts(source.name).log(str(error), "WARNING")
            try:
                run.work_in_flow(Watcher())
            finally:
                _say(describe(run.index, job.out, only_news=True))
    except Busy as error:
        _say(f"Skipped. {error}")
        # Not a kind of Completed, since it knows nothing of the screens.
        return Cancelled(name="Skipped", message=str(error))
    except Exception as error:
        log_failure(source.name, error)
        if not isinstance(error, InputError | OSError):
            raise
        if not isinstance(error, ScreensFailed):
            _say(f"Error: {error}")
        return Failed(message=str(error))
    idle = not any(entry.new for entry in run.index.screens)
    return Completed(name="Cached" if idle else "Completed", message=f"Screens: {run.index.tally}.")


def _say(text: str) -> None:
    print("\n".join(f"{now():%Y-%m-%d %H:%M:%S}  {line}" for line in text.splitlines()), flush=True)
