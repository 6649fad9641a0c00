"""Real processes for the tests of faults, forked from one that has done the imports, and what they run."""

import asyncio
import importlib
import json
import multiprocessing
import os
import signal
import sys
import time
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path

import psutil

from crl_core import progress
from crlflow import execution, keys, pipeline
from crlflow.execution import Outcome, Task, Watcher
from crlflow.tasks.parallel import fan_out

PATIENCE = 180
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(
    [
        *("pytest", "psutil", "distributed", "filelock", "anndata", "pyarrow.dataset", "rich.status"),
        *("anndata.experimental", "pandas.io.formats.csvs", "crlflow.cli.commands"),
        *("crlflow.cli.analysing", "crlflow.cli.upkeep", "crlflow.analysis", "crlflow.data.records"),
        *(module for name, module in pipeline.CELL_STAGES.items() if name != "umap"),
    ]
)


def eventually(ask):
    deadline = time.monotonic() + PATIENCE
    while not (answer := ask()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)
    return answer


def has_ended(process):
    with suppress(psutil.NoSuchProcess):
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    return True


class Child:
    """`target()` in a session of its own, in the folder `home`, after each of `faults` was called there."""

    def __init__(self, log, home, target, faults=()):
        self.log = log
        self.process = FORKS.Process(target=_begin, args=(log, home, target, faults))
        self.process.start()
        self.pid = self.process.pid

    def wait(self):
        """The exit status, and all that was printed."""
        self.process.join(PATIENCE)
        assert self.process.exitcode is not None, f"it hangs after: {self.log.read_text()}"
        return self.process.exitcode, self.log.read_text()

    def family(self):
        return psutil.Process(self.pid).children(recursive=True)

    def end(self):
        if self.process.is_alive():
            for member in [*self.family(), self.process]:
                with suppress(psutil.NoSuchProcess):
                    member.kill()
            self.process.join()


def _begin(log, home, target, faults):
    os.setsid()
    os.chdir(home)
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    import dask

    dask.config.set({"distributed.worker.multiprocessing-method": "fork", "temporary-directory": str(home)})
    for fault in faults:
        fault()
    target()


def command(*words, processes=False):
    from crlflow.cli.commands import main

    sys.argv = ["crlflow", *map(str, words)]
    with execution.shared() if processes else nullcontext():
        main()


def scheduler(file):
    from distributed import Scheduler

    async def serve():
        async with Scheduler(host="127.0.0.1", port=0, dashboard_address="127.0.0.1:0") as server:
            file.write_text(server.address)
            await server.finished()

    asyncio.run(serve())


def worker(address, name, file, memory_limit=0, resources=None):
    from distributed import Worker

    async def serve():
        places = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
        async with Worker(
            address, name=name, nthreads=1, memory_limit=memory_limit, resources=resources, **places
        ) as it:
            file.touch()
            await it.finished()

    asyncio.run(serve())


class Gate:
    """Holds whoever computes a stage, before or after the computing, until the test opens it."""

    def __init__(self, folder, stage, after=False):
        self.folder, self.stage, self.after = folder, stage, after
        folder.mkdir()

    def __call__(self):
        module = importlib.import_module(pipeline.CELL_STAGES[self.stage])
        module.run = partial(self._run, module.run)

    def _run(self, run, draft, **arguments):
        record = run(draft, **arguments) if self.after else None
        (self.folder / f"{os.getpid()}.held").touch()
        eventually(lambda: progress.report("waiting", 0, 1) or (self.folder / "open").exists())
        return record or run(draft, **arguments)

    def held(self, count=1):
        """The processes that have come, once there are `count`."""
        eventually(lambda: len(list(self.folder.glob("*.held"))) >= count)
        return [int(file.stem) for file in self.folder.glob("*.held")]

    def open(self):
        (self.folder / "open").touch()


def deadly(stage):
    module = importlib.import_module(pipeline.CELL_STAGES[stage])
    module.run = lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL)


def killed_while_swapping():
    replace = Path.replace

    def once(source, target):
        replace(source, target)
        if target.name == "genes.csv":
            os.kill(os.getpid(), signal.SIGKILL)

    Path.replace = once


def files_limited(size):
    import resource

    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def impatient():
    from crlflow.clusters import cluster, connection

    connection.CONNECT_SECONDS = connection.CLOSE_SECONDS = cluster.WORKERLESS_SECONDS = 1
    cluster.POLL_SECONDS, cluster.ANSWER_SECONDS = 0.2, 5


def other_source():
    keys.ASSETS = ()


def whereabouts(neural_items, device=None):
    """The worker of this task, its device, and the workers of its items."""
    return Outcome(
        [_name(None), device, sorted(set(fan_out(_name, range(8), neural=neural_items)))], False, 0
    )


def _name(_):
    from distributed import get_worker

    time.sleep(0.1)
    return get_worker().name


def placements(running):
    """Where a neural task runs, with neural items and with plain ones."""

    def body(submit):
        return [
            submit("fit", Task(partial(whereabouts, items), neural=True)).value for items in (True, False)
        ]

    return execution.execute("test", "test", body, running, Watcher())


def print_placements(running):
    print(json.dumps(placements(running)), flush=True)


def _square(mark, number):
    if number == 3 and not mark.exists():
        mark.touch()
        os.kill(os.getpid(), signal.SIGKILL)
    return number**2


def _squares(mark):
    return Outcome(fan_out(partial(_square, mark), range(6)), False, 0)


def print_squares(running, mark):
    """The first worker to take one of the items dies."""
    body = lambda submit: submit("squares", Task(partial(_squares, mark))).value  # noqa: E731
    print(execution.execute("test", "test", body, running, Watcher(), processes=True), flush=True)
