"""Dask workers as SLURM jobs, through dask-jobqueue. The scheduler stays in this process.

The workers must reach the scheduler over the cluster's network, where whoever else reached it could run code
as the user. So it admits only those who show a key that is made for the run.
"""

import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from dask_jobqueue.slurm import SLURMJob
from distributed import Client, Scheduler, Security, SpecCluster
from distributed.utils import get_ip_interface

from crl_core.errors import InputError
from crlflow.data.cache.folders import write_private
from crlflow.data.cache.leases import lease
from crlflow.execution.cluster import ANSWER_SECONDS, Cluster, connected
from crlflow.settings.running import Slurm
from crlflow.tasks.parallel import GPU

KEY, SETUP = "key.pem", "setup.sh"
# A worker is also a client, when its stage fans out.
KEY_USES = ("CA_FILE", "WORKER__CERT", "CLIENT__CERT")
# Enough of a job's log to show a shell's or Python's last words.
LOG_LINES = 5
# A shorter word is no secret, and hiding it would blot out line numbers.
SECRET_LETTERS = 4


class _PrivateJob(SLURMJob):
    """dask-jobqueue would write the script where everyone can read it."""

    @contextmanager
    def job_file(self) -> Iterator[str]:
        with tempfile.NamedTemporaryFile("w", suffix=".sh") as script:
            script.write(self.job_script())
            script.flush()
            yield script.name


class SlurmCluster(Cluster):
    """Workers that may still be waiting in SLURM's queue. `folder` holds their key, setup and logs."""

    def __init__(self, client: Client, settings: Slurm, folder: Path) -> None:
        super().__init__(client, "The cluster of SLURM jobs")
        self._settings, self._folder = settings, folder

    def expects(self, gpu: bool) -> bool:
        if gpu and not self._settings.gpu_jobs:
            return False
        names = ",".join({_job_name(self._folder, True), _job_name(self._folder, gpu)})
        command = ["squeue", "--noheader", "--format=%i", f"--name={names}"]
        try:
            return bool(subprocess.run(command, capture_output=True, timeout=ANSWER_SECONDS).stdout.strip())
        except (OSError, subprocess.TimeoutExpired):
            return False

    def evidence(self) -> str:
        logs = sorted(self._folder.glob("*.log"), key=lambda log: log.stat().st_mtime)
        if not logs:
            return f"No job wrote a log. Do the nodes share {self._folder.parents[1]}?"
        log = without_secrets(logs[-1].read_text(errors="replace"), self._settings.setup)
        lines = log.splitlines()[-LOG_LINES:]
        return "\n".join([f"The log of job {logs[-1].stem} ends:", *(f"  {line}" for line in lines), ""])


def without_secrets(log: str, setup: Sequence[str]) -> str:
    """A job's log as an error may quote it, since errors are kept in the history and in a batch's index.

    The shell's echoes of its commands go. So does every word of `setup` that is given to a variable or an
    option, or is more than small letters.
    """
    script = "\n".join(setup)
    given = re.findall(r"""(?:=|\s-[\w-]+\s+)("[^"]*"|'[^']*'|[^\s;]+)""", script)
    values = {word for value in given for word in _words(value)}
    words = values | {word for word in _words(script) if not re.fullmatch("[a-z]+", word)}
    log = re.sub(r"(?m)^\++ .*\n?|^.*: line \d+: `.*'$\n?", "", log)
    for word in sorted(words, key=len, reverse=True):
        if len(word) >= SECRET_LETTERS:
            log = log.replace(word, "***")
    return log


def _words(script: str) -> list[str]:
    return re.findall(r"""[^\s=;:@&|<>()'"`]+""", script)


@contextmanager
def submitted(settings: Slurm, cache: Path, status_page: str) -> Iterator[SlurmCluster]:
    """Submit the jobs, and cancel them when the block ends."""
    if not shutil.which("sbatch"):
        raise InputError("The settings have a section [slurm], but this machine has no sbatch.")
    security = Security.temporary()
    options = {"host": _host(settings.interface), "protocol": "tls", "port": 0, "security": security}
    options |= {"dashboard": False, "dashboard_address": status_page}
    with ExitStack() as stack:
        folder = stack.enter_context(lease(cache))
        write_private(folder / KEY, security.tls_worker_key + security.tls_worker_cert)
        # Not in the job's script, which SLURM may keep in its accounts.
        write_private(folder / SETUP, "".join(f"{line}\n" for line in settings.setup))
        scheduler = SpecCluster(scheduler={"cls": Scheduler, "options": options}, security=security)
        stack.enter_context(scheduler)
        for number, gpu in enumerate([False] * settings.jobs + [True] * settings.gpu_jobs):
            job = _job(scheduler.scheduler_address, settings, folder, number, gpu, status_page)
            stack.callback(scheduler.sync, job.close, callback_timeout=ANSWER_SECONDS)
            try:
                scheduler.sync(job.start, callback_timeout=ANSWER_SECONDS)
            except TimeoutError:
                raise TimeoutError(f"sbatch did not answer within {ANSWER_SECONDS} s.") from None
            except RuntimeError as error:
                reason = str(error).rpartition("stderr:")[2].strip()
                raise InputError(f"SLURM refused the job: {reason}\nCorrect the section [slurm].") from None
        yield SlurmCluster(stack.enter_context(connected(scheduler)), settings, folder)


def _host(interface: str | None) -> str | None:
    try:
        return get_ip_interface(interface) if interface else None
    except ValueError as error:
        raise InputError(f"The setting 'interface' in [slurm] is wrong: {error}.") from None


def _job_name(folder: Path, gpu: bool) -> str:
    return f"crlflow-{folder.stem[:8]}{'-gpu' * gpu}"


def _job(address: str, settings: Slurm, folder: Path, number: int, gpu: bool, status_page: str) -> SLURMJob:
    """dask-jobqueue quotes nothing, and of two values for an option the later one counts."""
    key, setup = (shlex.quote(str(folder / name)) for name in (KEY, SETUP))
    log = str(folder).replace("%", "%%") + "/%j.log"
    # SLURM limits the job's memory as a whole, which lets one stage use more than its worker's share.
    options = ["--nthreads", "1", "--memory-limit", "0", "--no-dashboard", "--dashboard-address", status_page]
    return _PrivateJob(
        address,
        name=f"{_job_name(folder, gpu)}-{number}",
        job_name=_job_name(folder, gpu),
        cores=settings.cores,
        processes=1 if gpu else settings.cores,
        memory=settings.memory,
        walltime=settings.walltime,
        queue=settings.partition,
        interface=settings.interface,
        protocol="tls",
        python=shlex.quote(sys.executable),
        job_extra_directives=[f'--output="{log}"', *settings.directives, *settings.gpu_directives * gpu],
        job_script_prologue=[
            # By itself, `source` goes on after a syntax error.
            f"bash -n {setup} || exit",
            f"source {setup}",
            "export DASK_DISTRIBUTED__WORKER__HTTP__ROUTES='[]'",
            *(f"export DASK_DISTRIBUTED__COMM__TLS__{use}={key}" for use in KEY_USES),
        ],
        worker_extra_args=options + ["--resources", f"{GPU}=1"] * gpu,
    )
