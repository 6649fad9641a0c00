"""The one training loop: Adam in rounds, with early stopping, checkpoints, progress and a check for NaN."""

import io
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from crl_core.errors import InputError, TrainingDiverged
from crl_core.progress import report
from crl_core.training import Training


@dataclass(frozen=True)
class Schedule:
    """A round is `steps` minibatches and one validation.

    A round that does not lower the best validation loss by `improvement` multiplies the learning rate by
    `decay`, and the `patience`-th such round ends the fit.
    """

    learning_rate: float = 0.01
    steps: int = 100
    improvement: float = 1e-4
    decay: float = 0.4
    patience: int = 4


@dataclass(frozen=True)
class Objective:
    """batch: the loss of a minibatch drawn with the given CPU generator. validation: the held-out loss."""

    batch: Callable[[torch.Generator], Tensor]
    validation: Callable[[], Tensor]


def find_device(name: str) -> torch.device:
    """The device that the user named, checked; "auto" is a GPU where there is one."""
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        probe = torch.zeros(1, device=name)
        probe.item()  # Some devices hold shapes only.
        return probe.device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"PyTorch cannot use the device {name!r} here. Use cpu, or auto.") from error


def train(
    name: str, model: nn.Module, objective: Objective, schedule: Schedule, training: Training
) -> list[float]:
    """Leave `model` at its best validation loss, and return that loss before and after each round.

    Each round draws from its own seed, so a fit resumed from a checkpoint ends exactly as an unbroken one.
    """
    optimiser = torch.optim.Adam(model.parameters(), foreach=True)
    if training.checkpoints is not None and (saved := training.checkpoints.load(name)):
        state = torch.load(io.BytesIO(saved), map_location="cpu", weights_only=True)
        model.load_state_dict(state["model"])
        optimiser.load_state_dict(state["optimiser"])
        losses, best = state["losses"], state["best"]
    else:
        losses, best = [_checked(objective.validation(), name, 0)], deepcopy(model.state_dict())
    while len(losses) <= training.rounds and (stalls := _stalls(losses, schedule)) < schedule.patience:
        optimiser.param_groups[0]["lr"] = schedule.learning_rate * schedule.decay**stalls
        seed = np.random.SeedSequence([training.seed, len(losses)]).generate_state(1)[0]
        generator = torch.Generator().manual_seed(int(seed))
        for _ in range(schedule.steps):
            optimiser.zero_grad()
            torch.autograd.backward(objective.batch(generator))
            optimiser.step()
        losses.append(_checked(objective.validation(), name, len(losses)))
        if losses[-1] == min(losses):
            best = deepcopy(model.state_dict())
        if training.checkpoints is not None:
            state = {"model": model.state_dict(), "optimiser": optimiser.state_dict()}
            training.checkpoints.save(name, _serialised(state | {"losses": losses, "best": best}))
        report(name, len(losses) - 1, training.rounds)
    model.load_state_dict(best)
    report(name, training.rounds, training.rounds)
    return list(losses)


def _stalls(losses: list[float], schedule: Schedule) -> int:
    return int((np.diff(np.minimum.accumulate(losses)) > -schedule.improvement).sum())


def _checked(loss: Tensor, name: str, done: int) -> float:
    """A NaN in any minibatch reaches the weights, so one check a round finds it."""
    if not torch.isfinite(loss):
        raise TrainingDiverged(
            f"Training of {name} gave a loss of {loss.item()} after {done} rounds. "
            "Look for extreme values in the input, or try another seed or estimator."
        )
    return loss.item()


def _serialised(state: dict[str, Any]) -> bytes:
    buffer = io.BytesIO()
    torch.save(state, buffer)
    return buffer.getvalue()
