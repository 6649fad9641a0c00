"""What the forked processes of the tests of Prefect run."""

import contextvars
import errno
import fcntl
import importlib
import os
import runpy
import shutil
import signal
import subprocess
import sys
from datetime import timedelta
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import fault_rig
from forks import eventually

import crlflow
from crlflow import pipeline
from crlflow.execution.history import crashes, server, tracking
from crlflow.execution.history.artifacts import Artifacts
from crlflow.execution.work import Outcome

# Prefect reads these when it is imported, which here is before `server` or its process can set them.
AT_IMPORT = {"DO_NOT_TRACK": "1"} | server.NO_ANALYTICS | server.SERVER_DEFAULTS
# How much faster the clock of a request runs once the server is frozen.
HASTE = 100


def warm():
    fault_rig.warm([name for name in pipeline.STAGES if name not in pipeline.CELL_STAGES])
    for name in ("prefect.main", "prefect.runner", "prefect.server.api.server", "uvicorn", "alembic.command"):
        importlib.import_module(name)


def write_screen(path):
    """A condition summary, the quickest kind of screen."""
    import numpy as np
    from anndata import AnnData

    names = ["control", *"ABCDEF"]
    values = np.random.default_rng(0).gamma(4, 0.3, (len(names), 60)).astype("float32")
    AnnData(values, obs={"perturbation": names}).write_h5ad(path)


def environment(values):
    """No Prefect settings or proxies but `values`."""
    for name in list(os.environ):
        if name.startswith("PREFECT_") or name.lower().endswith("_proxy"):
            del os.environ[name]
    os.environ.update(server.NO_ANALYTICS | values)


def forked_server(*faults):
    """Have the embedded server forked, and call `faults` in it. A new Python would import for ten seconds."""

    def start(command, **options):
        # Without the settings that its parent has in its context.
        serve = partial(contextvars.Context().run, _serve, command, options, faults)
        return subprocess.Popen(command, preexec_fn=serve, restore_signals=False, **options)

    server.subprocess = SimpleNamespace(**vars(subprocess) | {"Popen": start})


def settings_read_again():
    """As if Prefect had been imported only now."""
    from prefect.context import refresh_global_settings_context

    refresh_global_settings_context()


def _serve(command, options, faults):
    (listener,) = options["pass_fds"]
    os.closerange(3, listener)
    os.closerange(listener + 1, os.sysconf("SC_OPEN_MAX"))
    os.environ.update(options["env"])
    settings_read_again()
    sys.stdin, sys.argv = os.fdopen(0), command[command.index("-m") + 1 :]
    for fault in faults:
        fault()
    runpy.run_module(sys.argv[0], run_name="__main__")


def script(path):
    """As `python path` would, with workers that are started as users' are."""
    import dask

    dask.config.set({"distributed.worker.multiprocessing-method": "spawn"})
    runpy.run_path(str(path), run_name="__main__")


def waiting_flow(cache, name):
    """A flow of one task, which lasts until there is a file `name`, and gives its text."""

    def wait(*_):
        print("waiting", flush=True)
        return Outcome(eventually(lambda: Path(name).exists() and Path(name).read_text()), False, 0)

    with server.server(cache):
        print(tracking.run_flow("test", name, lambda submit: submit("wait", None).value, wait), flush=True)


def batch_of_two(cache, name):
    """As a batch: a flow with a subflow `name`, which waits, and then another."""

    def later(submit):
        Artifacts("later").progress(0, "begun")
        return submit("later", Outcome("the later result", False, 0)).value

    def both():
        waiting_flow(cache, name)
        print(tracking.run_flow("test", "later", later, lambda _, work: work), flush=True)

    with server.server(cache):
        tracking.as_flow("test", f"batch of {name}", both)


def users_flow(screen, name):
    """Analyses in a flow and in two of its tasks at once. The flow then fails, and is tried again."""
    from prefect import flow, runtime, task

    analyse = partial(crlflow.analyse, screen, cache="cache", no_umap=True, progress=False)

    @flow(flow_run_name=name, retries=1, persist_result=True)
    def theirs():
        analyse()
        assert runtime.flow_run.run_count == 2
        task(lambda seed: bool(analyse(seed=seed)), name="their task").map([11, 12]).result()

    before = dict(os.environ)
    theirs()
    assert dict(os.environ) == before


def users_flow_on_a_temporary_server(screen):
    from prefect import flow, get_client, runtime

    @flow(name="crlflow-of-theirs")
    def theirs():
        crlflow.analyse(screen, cache="unrecorded", no_umap=True, progress=False)
        with get_client(sync_client=True) as client:
            (ours,) = [run for run in client.read_flow_runs() if run.name == Path(screen).name]
            assert str(client.read_task_run(ours.parent_task_run_id).flow_run_id) == runtime.flow_run.id
            assert ours.state.is_completed()

    theirs()


def troubled_nights(url):
    """Runs of a deployment's flow, as its folder goes through each kind of trouble."""
    from crlflow.batch import deployment, runner
    from crlflow.data.cache.locks import locked

    folder, out, config = Path("troubled"), Path("troubled results"), Path("troubled.toml")
    folder.mkdir()
    config.write_text(f'cache = "cache"\n[notify]\nwebhook = "{url}"')

    def night():
        with server.server(Path("cache").absolute()):
            state = deployment.batch(folder, out, config, settle=0, return_state=True)
        print("ended:", state.type.value, state.name, flush=True)

    (folder / "typo.h5ad").touch()
    (folder / "typo.toml").write_text('contrl = "NT"')
    night()
    night()
    (folder / "typo.h5ad").rename(folder / "seurat.rds")
    night()
    with locked(out / runner.LOCK):
        night()
    (folder / "seurat.rds").unlink()
    night()
    shutil.rmtree(folder)
    night()
    night()


def save_block(cache, url):
    from prefect.blocks.notifications import CustomWebhookNotificationBlock

    block = CustomWebhookNotificationBlock(
        name="lab", url="{{url}}", secrets={"url": url}, json_data={"text": "{{body}}"}
    )
    with server.server(cache):
        block.save("lab")


def killed_with(config):
    from crlflow.execution.notices import reporting

    with reporting({"inputs": "large.h5ad"}, config):
        os.kill(os.getpid(), signal.SIGKILL)


def sweep_among(cache, changes):
    """Leave a run Running for each change to the labels of a process that has ended, then sweep."""
    from prefect import flow, get_client
    from prefect.states import Running

    with subprocess.Popen(["true"]) as ended:
        labels = crashes.signature() | {crashes.PROCESS: str(ended.pid)}
    crashes.SILENCE = timedelta(0)
    with server.server(cache), get_client(sync_client=True) as client:
        for name, change in changes.items():
            made = client.create_flow_run(flow(environment, name="crlflow-test"), name=name, state=Running())
            if change is not None:
                client.update_flow_run_labels(made.id, labels | change)
        crashes.close_abandoned(client)


def browser(note):
    """Write down what a browser would be started with."""
    import webbrowser

    os.environ["BROWSER"] = "any"
    webbrowser.open = note.write_text


def without_locks():
    def refuse(*_):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    fcntl.flock = refuse


def impatient():
    server.ANSWER_SECONDS = server.STOP_SECONDS = 0.2


def hasty_after(mark):
    """Once the file `mark` is there, requests time out sooner. One without a limit still hangs."""
    import httpx

    handle = httpx.HTTPTransport.handle_request

    def hasty(transport, request):
        if mark.exists():
            limits = request.extensions["timeout"].items()
            request.extensions["timeout"] = {name: limit and limit / HASTE for name, limit in limits}
        return handle(transport, request)

    httpx.HTTPTransport.handle_request = hasty
