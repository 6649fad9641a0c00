import math

import pytest
import torch

from crl_core.neural.convolutional import Decoder, Encoder


@pytest.mark.parametrize("image", [(32, 32, 3), (28, 28, 1), (37, 70, 4), (3, 2, 1)])
def test_every_pixel_of_any_picture_is_read_and_written(image):
    torch.manual_seed(0)
    x = torch.rand(2, math.prod(image), requires_grad=True)
    rebuilt = Decoder(image, 5)(Encoder(image, 5)(x).mul(100))
    assert rebuilt.shape == x.shape
    (slopes,) = torch.autograd.grad(rebuilt[0].sum(), x)
    assert slopes[0].all() and not slopes[1].any()
    assert (rebuilt[0] != rebuilt[1]).float().mean() > 0.99
