import pytest
import torch

from crl_core.descent import Objective, Schedule, TrainingDiverged, find_device, train
from crl_core.errors import InputError
from crl_core.progress import listening
from crl_core.training import Training


class Killed(Exception):
    pass


class Memory(dict):
    save = dict.__setitem__
    load = dict.get


def regress(training, target=1.0, held_out=1.0, die_after=None):
    """Fit one weight to noisy draws around `target`. Returns it, the losses, and the steps taken."""
    model, steps = torch.nn.ParameterList([torch.zeros(())]), []

    def batch(generator):
        if len(steps) == die_after:
            raise Killed
        steps.append(None)
        return (model[0] - target - 0.1 * torch.randn((), generator=generator)) ** 2

    objective = Objective(batch, lambda: (model[0] - held_out) ** 2)
    losses = train("weight", model, objective, Schedule(learning_rate=0.02, steps=10), training)
    return model[0].item(), losses, len(steps)


def test_training_stops_early_at_the_best_validation_loss_and_reports_progress():
    reports = []
    with listening(lambda *report: reports.append(report)):
        weight, losses, _ = regress(Training(), held_out=0.4)
    assert len(losses) < 10 and losses[-1] > min(losses)
    assert (weight - 0.4) ** 2 == pytest.approx(min(losses), abs=1e-6)
    assert reports[0] == ("weight", 1, 40) and reports[-1] == ("weight", 40, 40)


def test_a_killed_fit_resumes_to_the_same_result():
    weight, losses, steps = regress(Training())
    training = Training(checkpoints=Memory())
    with pytest.raises(Killed):
        regress(training, die_after=35)
    assert regress(training) == (weight, losses, steps - 30)


def test_nan_is_a_clear_failure_and_is_not_saved():
    checkpoints = Memory(other=b"")
    with pytest.raises(TrainingDiverged, match="weight gave a loss of nan after 1 rounds"):
        regress(Training(checkpoints=checkpoints), target=float("nan"))
    assert "weight" not in checkpoints


@pytest.mark.parametrize("name", ["abacus", "cuda:99", "meta"])
def test_an_unusable_device_is_refused(name):
    with pytest.raises(InputError, match=name):
        find_device(name)
