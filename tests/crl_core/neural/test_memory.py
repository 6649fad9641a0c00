import numpy as np
import pytest
import torch

from crl_core.errors import InputError
from crl_core.neural.descent import Schedule, Split
from crl_core.neural.training import Training
from crl_core.sampling.langevin import Gaussians, on_device, sample

MIB = 2**20


def fit_mean(allocate, device="cpu"):
    """Learn the number 1 from batches of 64 rows, each allocated first. Returns it and the sizes used."""
    model, sizes = torch.nn.ParameterList([torch.zeros((), device=device)]), []

    def loss(rows, generator):
        if torch.is_grad_enabled():
            allocate(rows.numel())
            sizes.append(rows.numel())
        return (model[0] - 1) ** 2

    split = Split(np.zeros(100), Training(device=device, rounds=3), share=0.1)
    split.fit("the mean", [model], loss, 64, Schedule(learning_rate=0.1, steps=30))
    return model[0].item(), set(sizes)


def holding(most, error=torch.OutOfMemoryError, words="CUDA out of memory. Tried to allocate 2 GiB."):
    def allocate(rows):
        if rows > most:
            raise error(words)

    return allocate


def test_a_batch_is_halved_until_it_fits_and_only_for_that_fit():
    with pytest.warns(UserWarning, match="out of memory for the mean"):
        mean, sizes = fit_mean(holding(20))
    assert mean == pytest.approx(1, abs=0.05) and sizes == {16}
    assert fit_mean(holding(64))[1] == {64}


def test_where_no_batch_fits_the_message_gives_remedies():
    with pytest.warns(UserWarning), pytest.raises(InputError, match=r"ran out of memory.*--device cpu"):
        fit_mean(holding(0))


def test_another_error_is_left_as_it_is():
    with pytest.raises(RuntimeError, match="shapes differ"):
        fit_mean(holding(0, RuntimeError, "shapes differ"))


def test_the_sampler_explains_exhausted_memory():
    with pytest.raises(InputError, match="ran out of memory"):
        sample(lambda x: holding(0)(len(x)), np.ones((1, 4, 2)), np.random.default_rng(0), draws=1, steps=1)


@pytest.fixture
def small_gpu():
    """This process may allocate 100 MiB more than it holds."""
    if not torch.cuda.is_available():
        pytest.skip("no GPU")
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + 100 * MIB
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    yield
    torch.cuda.set_per_process_memory_fraction(1.0)


def test_a_full_gpu_gives_a_smaller_batch_or_a_clear_message(small_gpu):
    with pytest.warns(UserWarning, match="halved"):
        mean, sizes = fit_mean(lambda rows: torch.empty(rows, MIB, device="cuda"), "cuda")
    assert mean == pytest.approx(1, abs=0.05) and sizes == {16}
    with pytest.warns(UserWarning), pytest.raises(InputError, match="ran out of memory"):
        fit_mean(lambda rows: torch.empty(rows, 64 * MIB, device="cuda"), "cuda")


def test_a_full_gpu_gives_the_sampler_a_clear_message(small_gpu):
    with pytest.raises(InputError, match="ran out of memory"):
        on_device(np.zeros(64 * MIB), "cuda")
    target = Gaussians(on_device(np.zeros((1, 2)), "cuda"), on_device(np.eye(2)[None], "cuda"))
    start = on_device(np.zeros((1, 4 * MIB, 2)), "cuda")
    with pytest.raises(InputError, match="ran out of memory"):
        sample(target, start, np.random.default_rng(0), draws=1, steps=10)
