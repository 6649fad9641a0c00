"""Where and how a job runs."""

import os
from pathlib import Path

import platformdirs
from pydantic import Field, field_validator

from crlflow.settings.base import Section


class Running(Section):
    """The settings that every command with a flow shares. Only the seed can change a result."""

    seed: int = Field(0, ge=0, lt=2**32, description="The seed of every random step.")
    cache: Path = Field(
        default_factory=lambda: platformdirs.user_cache_path("crlflow"),
        description="The folder of cached stages. Default: your cache folder.",
    )
    workers: int | None = Field(
        None, ge=1, description="Dask workers to start. Default: one a core, up to 8."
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

    @field_validator("cache")
    @classmethod
    def _absolute(cls, path: Path) -> Path:
        return path.expanduser().absolute()

    @property
    def local_workers(self) -> int:
        # Every worker process loads the numerical libraries, so a large node should not start one a core.
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        return self.workers or min(cores or 1, 8)
