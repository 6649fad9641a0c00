import numpy as np
import torch

from crl_core.neural.descent import Schedule, Split
from crl_core.neural.training import Training


def test_each_environment_is_drawn_alike_and_no_held_row_is_trained_on():
    environment = np.random.default_rng(0).permutation(np.repeat([1, 3], [50, 10]))
    split, model, drawn = Split(environment, Training(), share=0.2), torch.nn.Linear(1, 1), []

    def loss(rows, generator):
        if torch.is_grad_enabled():
            drawn.append(rows.numpy())
        return model.bias.square().sum()

    split.fit("toy", [model], loss, 1000, Schedule(steps=2, anneal=1))
    trained, held = np.hstack(drawn), split.held.numpy()
    assert trained.shape == (2, 1000) and [len(set(rows)) for rows in held] == [10, 2]
    assert (environment[np.hstack([trained, held])] == [[1], [3]]).all()
    assert set(trained.flat) == set(range(60)) - set(held.flat)
