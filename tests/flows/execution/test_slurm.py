"""`[slurm]`, with scripts that stand in for SLURM and start real workers on this machine."""

import os
import sys
from pathlib import Path

import fault_rig as rig
import psutil
import pytest
from forks import eventually, has_ended

from crlflow import InputError
from crlflow.execution import cluster
from crlflow.settings.job import Settings
from crlflow.settings.loading import load
from crlflow.settings.running import Running

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the stand-ins use Linux's setsid and /proc")

# A job's number is that of its process, and its script is kept under that name.
STAND_INS = {
    "sbatch": """
        if grep -q -- '-p nowhere' "$1"; then echo 'invalid partition: nowhere' >&2; exit 1; fi
        script=$(cat "$1")
        log=$(sed -n 's/^#SBATCH --output="\\(.*\\)%j.log"$/\\1/p' "$1")
        setsid bash -c 'exec >"$0$$.log" 2>&1; '"$script" "$log" >/dev/null 2>&1 &
        cp "$1" "$(dirname "$0")/$!.job"
        echo "Submitted batch job $!"
    """,
    "scancel": 'kill -KILL -- "-$1"',
    "squeue": """
        for job in "$(dirname "$0")"/*.job; do
            grep -qs 'State:.*[RSD] ' "/proc/$(basename "$job" .job)/status" && basename "$job" .job
        done
    """,
}


@pytest.fixture
def slurm(tmp_path, monkeypatch):
    for name, script in STAND_INS.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{script}")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    # Spares each worker a second round of imports.
    monkeypatch.setenv("DASK_DISTRIBUTED__WORKER__MULTIPROCESSING_METHOD", "fork")
    monkeypatch.setattr(cluster, "WORKERLESS_SECONDS", 0.5)

    def settings(section, **flags):
        (tmp_path / "run.toml").write_text(
            f'cache = "a cache"\n[slurm]\ninterface = "lo"\ncores = 1\n{section}'
        )
        return load(Running, flags | {"no_track": True}, tmp_path / "run.toml")

    return settings


def test_jobs_start_after_a_wait_take_their_work_and_are_cancelled(slurm, tmp_path):
    setup = f'export PYTHONPATH="$PYTHONPATH:{Path(rig.__file__).parent}"'
    neural, _ = rig.placements(
        slurm(f"gpu-jobs = 1\ndirectives = ['-A lab']\nsetup = ['sleep 1', '{setup}']")
    )
    assert "gpu" in neural[0]
    assert neural[2] == [neural[0]]
    scripts = {int(job.stem): job.read_text() for job in tmp_path.glob("*.job")}
    assert sorted("#SBATCH --gres=gpu:1" in script for script in scripts.values()) == [False, True]
    assert all("#SBATCH -A lab" in script and "tls://127.0.0.1" in script for script in scripts.values())
    eventually(lambda: all(not psutil.pid_exists(job) or has_ended(psutil.Process(job)) for job in scripts))
    assert not list(tmp_path.glob("a cache/leases/*"))


def test_a_job_that_fails_shows_its_log(slurm):
    with pytest.raises(ConnectionError, match="no such module"):
        rig.placements(slurm("setup = ['echo no such module; exit 1']"))


@pytest.mark.parametrize(
    "line",
    [
        "export TOKEN=opensesame (",
        "set -x; export TOKEN=$(echo opensesame); exit",
        "ls --opensesame=1 --width opensesame; exit",
        "TOKEN='opensesame now'; echo refused $TOKEN; exit",
    ],
)
def test_secrets_of_the_setup_are_in_neither_the_script_nor_the_error(slurm, tmp_path, line):
    with pytest.raises(ConnectionError, match="The log of job") as caught:
        rig.placements(slurm(f'setup = ["{line}"]'))
    (script,) = tmp_path.glob("*.job")
    assert "opensesame" not in f"{caught.value} {script.read_text()}"
    assert not script.stat().st_mode & 0o077


@pytest.mark.parametrize("text", ["[slurm]\nsetup = 'T=opensesame'", "[[slurm]]\nsetup = ['T=opensesame']"])
def test_a_mistyped_setup_is_not_quoted(tmp_path, text):
    (tmp_path / "run.toml").write_text(text)
    with pytest.raises(InputError, match="cannot be") as caught:
        load(Running, {}, tmp_path / "run.toml")
    assert "opensesame" not in str(caught.value)


@pytest.mark.parametrize(
    ("section", "device", "words"),
    [
        ("partition = 'nowhere'", "auto", "invalid partition"),
        ("", "cuda", "gpu-jobs"),
        ("memory = '8'", "auto", "32GB"),
    ],
)
def test_a_wrong_section_starts_nothing(slurm, tmp_path, section, device, words):
    with pytest.raises(InputError, match=words):
        rig.placements(slurm(section, device=device))
    assert not list(tmp_path.glob("*.job"))


def test_the_example_is_a_valid_settings_file():
    example = Path(__file__).parents[3] / "deploy" / "slurm.toml"
    assert load(Settings, {"inputs": "screen.h5ad"}, example).slurm.gpu_jobs == 1
