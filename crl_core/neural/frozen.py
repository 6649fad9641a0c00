"""A trained network as plain arrays, which can be stored and opened without PyTorch."""

from dataclasses import dataclass
from functools import cached_property
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from crl_core.arrays import Matrix
from crl_core.errors import InputError
from crl_core.neural.training import explaining_memory

if TYPE_CHECKING:
    from torch import nn

# A stored network names its kind, never a class, so a file cannot make crlflow run other code.
# These lie in `methods`. Spelt in full, they would key every stage that handles a `Fit` on their source.
KINDS = {
    "gscale": "gscale.coders:Coder",
    "gscale-images": "gscale.images.coder:ImageCoder",
    "climb": "climb.model:Climb",
}
# Input values passed through a network at a time. A convolution's activations are some tens of times as many.
BLOCK_VALUES = 2**20


@dataclass(frozen=True)
class Frozen:
    """kind: a key of KINDS. sizes: the class's arguments, as JSON. weights: its `state_dict`.

    columns: the number of values in one observation.
    """

    kind: str
    columns: int
    sizes: dict[str, Any]
    weights: dict[str, NDArray[Any]]

    @explaining_memory()
    def module(self, device: str = "cpu") -> "nn.Module":
        """A new copy of the network, in evaluation mode."""
        import torch

        from crl_core.neural.descent import seeded

        if self.kind not in KINDS:
            raise InputError(f"A network of kind {self.kind!r} needs a newer crlflow. Upgrade to use it.")
        # Building draws starting weights, which must not disturb the caller's random numbers.
        with seeded(0):
            module: nn.Module = resolve_name(f"crl_core.methods.{KINDS[self.kind]}")(**self.sizes)
        module.load_state_dict({name: torch.tensor(weight) for name, weight in self.weights.items()})
        return module.to(device).eval()

    def call(self, method: str, *arrays: Matrix) -> Matrix:
        """The network's `method` on matrices with the same rows, in float32 on the CPU."""
        import torch

        step = max(1, BLOCK_VALUES // max(array.shape[1] for array in arrays))
        blocks = []
        with torch.no_grad():
            for start in range(0, max(len(arrays[0]), 1), step):
                parts = (torch.tensor(array[start : start + step], dtype=torch.float32) for array in arrays)
                blocks.append(getattr(self._on_cpu, method)(*parts).numpy())
        return np.concatenate(blocks)

    @cached_property
    def _on_cpu(self) -> "nn.Module":
        return self.module()


def freeze(module: "nn.Module", kind: str, columns: int, sizes: dict[str, Any]) -> Frozen:
    """A copy of `module`, which `KINDS[kind](**sizes)` must be able to rebuild."""
    weights = {name: weight.detach().cpu().numpy().copy() for name, weight in module.state_dict().items()}
    return Frozen(kind, columns, sizes, weights)
