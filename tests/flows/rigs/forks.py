"""Real processes for tests, forked from one that has done the imports."""

import atexit
import multiprocessing
import os
import signal
import time
from contextlib import contextmanager, suppress
from multiprocessing import forkserver
from pathlib import Path
from unittest.mock import patch

import psutil

PATIENCE = 180
FORKS = multiprocessing.get_context("forkserver")


@contextmanager
def warmed(rig, **environment):
    """Children of the block start where `rig.warm()` ended, which ran with `environment`."""
    path = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
    FORKS.set_forkserver_preload(["zygote"])
    with patch.dict(os.environ, environment, PYTHONPATH=path, CRLFLOW_TEST_RIG=rig.__name__):
        forkserver.ensure_running()
    try:
        yield
    finally:
        # It would wait for every descendant, and Python has no public way to stop it.
        os.kill(forkserver._forkserver._forkserver_pid, signal.SIGKILL)
        forkserver._forkserver._stop()


def eventually(ask, seconds=PATIENCE, pause=0.05):
    deadline = time.monotonic() + seconds
    while not (answer := ask()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(pause)
    return answer


def has_ended(process):
    with suppress(psutil.NoSuchProcess):
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    return True


class Child:
    """`target()` in a session of its own, in the folder `home`, after each of `faults` was called there."""

    def __init__(self, log, home, target, faults=()):
        self.log = log
        log.write_text("")
        self.process = FORKS.Process(target=_begin, args=(log, home, target, faults))
        self.process.start()
        self.pid = self.process.pid

    def wait(self):
        """The exit status, and all that was printed."""
        self.process.join(PATIENCE)
        assert self.process.exitcode is not None, f"it hangs after: {self.log.read_text()}"
        return self.process.exitcode, self.log.read_text()

    def says(self, words):
        """The rest of the line in which it prints `words`, once it has."""
        eventually(lambda: words in self.log.read_text() or not self.process.is_alive())
        printed = self.log.read_text()
        assert words in printed, printed
        return printed.partition(words)[2].partition("\n")[0]

    def family(self):
        # A worker ends by itself once its scheduler has.
        with suppress(psutil.NoSuchProcess):
            return psutil.Process(self.pid).children(recursive=True)
        return []

    def end(self):
        if self.process.is_alive():
            for member in [*self.family(), self.process]:
                with suppress(psutil.NoSuchProcess):
                    member.kill()
            self.process.join()


def succeeds(child):
    status, printed = child.wait()
    assert status == 0, printed
    return printed


def fails(child, status, words):
    found, printed = child.wait()
    assert found == status, printed
    assert words in printed
    assert "Traceback" not in printed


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
    try:
        target()
    finally:
        # A forked process would skip these, and a library may hang in them.
        atexit._run_exitfuncs()
