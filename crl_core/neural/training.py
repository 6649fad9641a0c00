"""How a neural fit is run. The loop itself is in `crl_core.neural.descent`, which needs PyTorch."""

from dataclasses import dataclass
from typing import Protocol


class Checkpoints(Protocol):
    """Somewhere to keep a fit's state that outlives the process. `save` must be atomic."""

    def save(self, name: str, state: bytes) -> None: ...

    def load(self, name: str) -> bytes | None: ...


@dataclass(frozen=True)
class Training:
    """seed: fixes the start, the validation split and every minibatch.
    device: a PyTorch device, or "auto" for a GPU where there is one.
    checkpoints: where a fit saves itself after each round, and resumes from.
    rounds: the most rounds of minibatch steps; each ends with a validation.
    """

    seed: int = 0
    device: str = "cpu"
    checkpoints: Checkpoints | None = None
    rounds: int = 40
