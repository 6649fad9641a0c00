"""The time and memory of a command, over all the processes that it starts."""

import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import psutil

# Memory grows by 40 MB at most between two looks. Listing the processes costs more, and is done less often.
LOOK_SECONDS, LOOKS_A_LISTING = 0.02, 10


@dataclass(frozen=True)
class Cost:
    """wall, cpu: in seconds. memory: the peak of the summed resident sizes, in GB."""

    wall: float
    cpu: float
    memory: float


def measure(command: Sequence[object], environment: Mapping[str, str] | None = None) -> Cost:
    """Run the command to its end. Pages that its processes share are counted in each of them."""
    cpu: dict[int, float] = {}
    peak, looks, start = 0, 0, time.perf_counter()
    with (
        tempfile.TemporaryFile() as output,
        subprocess.Popen(list(map(str, command)), stdout=output, stderr=output, env=environment) as child,
    ):
        family = [psutil.Process(child.pid)]
        while child.poll() is None:
            resident, looks = 0, looks + 1
            if looks % LOOKS_A_LISTING == 0:
                family[1:] = family[0].children(recursive=True)
            for process in family:
                with suppress(psutil.NoSuchProcess), process.oneshot():
                    resident += process.memory_info().rss
                    cpu[process.pid] = sum(process.cpu_times()[:2])
            peak = max(peak, resident)
            time.sleep(LOOK_SECONDS)
        wall = time.perf_counter() - start
        if child.returncode:
            output.seek(0)
            said = output.read().decode(errors="replace")
            raise ChildProcessError(f"A timed command ended with status {child.returncode}:\n{said[-2000:]}")
    return Cost(wall, sum(cpu.values()), peak / 1e9)
