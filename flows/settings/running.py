"""Where and how a job runs."""

import os
from pathlib import Path
from typing import Any, Self

import platformdirs
from pydantic import Field, HttpUrl, SecretStr, field_validator, model_validator

from crlflow.settings.sections import Section

# Every worker process loads the numerical libraries, and small networks gain nothing from more threads.
MOST_CORES = 8


class Slurm(Section):
    """The section `[slurm]`: Dask workers that SLURM starts for the run."""

    jobs: int = Field(default=0, ge=0, description="Jobs of plain workers; 1 if the section is given.")
    gpu_jobs: int = Field(default=0, ge=0, description="Jobs with a worker on each of their GPUs.")
    cores: int = Field(default=8, ge=1, description="Cores of each job. A plain job has a worker on each.")
    memory: str = Field(
        default="32GB",
        pattern=r"^([1-9]\d*(\.\d+)?|0\.\d*[1-9]\d*) ?[MGT](i?B)?$",
        coerce_numbers_to_str=True,
        description="Each job's memory with its unit, as 32GB.",
    )
    walltime: str = Field(
        default="04:00:00", pattern=r"^(\d+-)?\d+(:\d\d){0,2}$", description="Each job's limit, as 04:00:00."
    )
    partition: str | None = Field(default=None, description="The partition. SLURM's default if not given.")
    directives: tuple[str, ...] = Field(default=(), description="More options of sbatch, for every job.")
    gpu_directives: tuple[str, ...] = Field(
        default=("--gres=gpu:1",), description="The options that give a job its GPU. They win over the rest."
    )
    setup: tuple[str, ...] = Field(
        default=(), repr=False, description="Shell lines that each job runs first."
    )
    interface: str | None = Field(default=None, description="The network interface to use, such as ib0.")

    @property
    def wanted(self) -> bool:
        return self.jobs + self.gpu_jobs > 0


class Notify(Section):
    """The section `[notify]`: who hears of a failure."""

    webhook: SecretStr | None = Field(default=None, repr=False, description="The address to post notices to.")
    block: str | None = Field(
        default=None,
        pattern=r"^[a-z0-9-]+/[a-z0-9-]+$",
        repr=False,
        description="A saved notification block of Prefect, by type and name, as slack-webhook/lab.",
    )

    @field_validator("webhook")
    @classmethod
    def _is_an_address(cls, secret: SecretStr | None) -> SecretStr | None:
        if secret is None:
            return None
        url = secret.get_secret_value().strip()
        try:
            is_whole = HttpUrl(url) and "://" in url and url.isprintable() and " " not in url
        except ValueError:
            is_whole = False
        if not is_whole:
            raise ValueError("Give its whole address, from https:// on")
        return SecretStr(url)

    @property
    def wanted(self) -> bool:
        return bool(self.webhook or self.block)


class Running(Section):
    """The settings that every command with a flow shares. Only the seed can change a result."""

    seed: int = Field(0, ge=0, lt=2**32, description="The seed of every random step.")
    cache: Path = Field(
        default_factory=lambda: platformdirs.user_cache_path("crlflow"),
        description="The folder of cached stages. Default: your cache folder.",
    )
    workers: int | None = Field(
        None, ge=1, description="Dask workers to start. Default: a thread a core, up to 8."
    )
    scheduler: str | None = Field(
        None, description="The address of a Dask scheduler whose workers share the input's and cache's disk."
    )
    device: str = Field(
        "auto",
        pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$",
        description="For neural fits: auto, cpu, cuda or mps.",
    )
    no_track: bool = Field(False, description="Run without Prefect.")
    slurm: Slurm = Field(default=Slurm(), repr=False)
    # In no dump of the settings, and so in no result, record or stamp.
    notify: Notify = Field(default=Notify(), repr=False, exclude=True)

    @field_validator("cache")
    @classmethod
    def _absolute(cls, path: Path) -> Path:
        return path.expanduser().absolute()

    @field_validator("slurm", mode="before")
    @classmethod
    def _one_job(cls, section: Any) -> Any:
        return {"jobs": 1} | section if isinstance(section, dict) else section

    @model_validator(mode="after")
    def _notices_can_be_sent(self) -> Self:
        if "notify" in self.model_fields_set and bool(self.notify.webhook) == bool(self.notify.block):
            raise ValueError("[notify] takes either a webhook or a block. Give one, or remove the section.")
        if self.notify.block and self.no_track:
            raise ValueError(
                "Prefect keeps the block in [notify], so with --no-track give a webhook instead."
            )
        return self

    @property
    def local_workers(self) -> int:
        return self.workers or usable_cores()


def usable_cores() -> int:
    """The cores that this process may run on, up to `MOST_CORES`."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, MOST_CORES)
