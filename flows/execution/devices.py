"""What can be known about GPUs, mostly without loading PyTorch."""

import os
import sys
from pathlib import Path

from crlflow import keys

# The files through which the drivers of NVIDIA, AMD and Windows' Linux are reached.
DRIVERS = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")


def is_demanded(device: str) -> bool:
    return device not in ("auto", "cpu")


def has_gpu() -> bool:
    """Whether PyTorch is likely to find a GPU here. This chooses a message; PyTorch chooses the device."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    cpu_build = keys.library_versions()["torch"].endswith("+cpu")
    return not hidden and not cpu_build and any(Path(driver).exists() for driver in DRIVERS)


def try_device(device: str) -> None:
    """Raise `InputError` unless PyTorch can compute on `device` in this process."""
    from crl_core.neural.descent import find_device

    find_device(device)


def release_gpu() -> None:
    """Give back the GPU memory that PyTorch keeps for reuse: the next fit may be another worker's."""
    if empty_cache := getattr(sys.modules.get("torch.cuda"), "empty_cache", None):
        empty_cache()
