"""CLIMB's encoder and decoder for pictures."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn

from crl_core.methods.climb.coders import LEAK, Coder
from crl_core.methods.climb.images.readers import Reader
from crl_core.neural.convolutional import Decoder, Encoder
from crl_core.neural.descent import Schedule

# The decoder's slope outside 0..1. A flat background is then easy to draw, and the decoder stays injective.
OVERSHOOT = 0.05


class ImageCoder(Coder):
    """Convolutional networks with leaky ReLUs. y holds the pixels less the mean picture, then the readings.

    poses, looks: the sizes of the `Reader`, whose readings are the posterior means of the first latents.
    Without them, as in the published model and the baselines, the encoder learns every latent.
    """

    batch, style = 64, 24
    schedule = Schedule(learning_rate=0.004, anneal=12, clip=1000.0)
    centre: Tensor

    def __init__(
        self,
        latents: int,
        outputs: int,
        image: Sequence[int],
        poses: Sequence[int] = (),
        looks: Sequence[str] = (),
    ) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(image[0] * image[1] * image[2]))
        self.encoder = Encoder(image, outputs, activation=partial(nn.LeakyReLU, LEAK))
        self.decoder = Decoder(image, latents, activation=partial(nn.LeakyReLU, LEAK))
        self.reader = Reader(image, poses, looks)

    def adapt(self, x: Tensor) -> None:
        self.centre = x.mean(dim=0)

    def start(self, y: Tensor) -> None:
        """He's weights, which keep the signal's size through leaky ReLUs."""
        for layer in self.encoder.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear):
                nn.init.kaiming_normal_(layer.weight, LEAK)

    def prepare(self, x: Tensor) -> Tensor:
        return torch.cat([x - self.centre, self.reader(x)], dim=1)

    def restore(self, y: Tensor) -> Tensor:
        return (y[:, : len(self.centre)] + self.centre).clamp(0, 1)

    def infer(self, y: Tensor) -> Tensor:
        pixels, readings = y[:, : len(self.centre)], y[:, len(self.centre) :]
        if self.reader.looks:
            pixels = self.reader.layout((pixels + self.centre).unflatten(1, self.reader.image)).flatten(1)
        return torch.cat([readings, self.encoder(pixels)[:, self.reader.count :]], dim=1)

    def generate(self, code: Tensor) -> Tensor:
        change = self.decoder(code)
        inside = change.clamp(-self.centre, 1 - self.centre)
        return torch.cat([inside.lerp(change, OVERSHOOT), code[:, : self.reader.count]], dim=1)
