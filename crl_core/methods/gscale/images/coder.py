"""The convolutional encoder and decoder of GSCALE-I."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from crl_core.methods.gscale.coders import Coder
from crl_core.methods.gscale.images.samples import PictureSamples, working_shape
from crl_core.neural.convolutional import Decoder, Encoder, resized
from crl_core.neural.frozen import Frozen, freeze

# The decoder starts at the mean picture, kept this far from 0 and 1, where a sigmoid has no slope.
MARGIN = 0.01


class ImageCoder(nn.Module):
    """Pictures to `codes` numbers and back.

    The codes are the latents, or with `second`, the sizes of a `Coder`, the input of that second autoencoder
    (the paper's Figure 5). filtered: they also have a linear path from the pixels.
    """

    mean: Tensor
    spread: Tensor
    filters: Tensor

    def __init__(
        self, image: Sequence[int], codes: int, filtered: bool = False, second: dict[str, Any] | None = None
    ) -> None:
        super().__init__()
        self.image, self.shape, self.codes = list(image), working_shape(image), codes
        self.encoder, self.decoder = Encoder(self.shape, codes), Decoder(self.shape, codes)
        self.second = Coder(**second) if second else None
        self.register_buffer("mean", torch.zeros(math.prod(self.shape)))
        self.register_buffer("spread", torch.ones(()))
        self.register_buffer("filters", torch.zeros(codes * filtered, len(self.mean)))

    @classmethod
    def starting(cls, samples: PictureSamples, codes: int, filters: Tensor | None = None) -> "ImageCoder":
        """A new coder on the samples' device. With `filters` (codes, pixels) it starts as that map."""
        coder = cls([int(side) for side in samples.image], codes, filtered=filters is not None)
        if filters is not None:
            coder.filters = filters
            for weight in coder.encoder.dense[-1].parameters():
                nn.init.zeros_(weight)
        coder.mean, coder.spread = samples.mean.clone(), samples.spread.clone()
        return coder.to(samples.device)

    def to_codes(self, pictures: Tensor) -> Tensor:
        """Pictures of the working shape to (rows, codes)."""
        centred = pictures - self.mean
        codes: Tensor = self.encoder(centred / self.spread)
        return codes + centred @ self.filters.T if len(self.filters) else codes

    def to_pictures(self, codes: Tensor) -> Tensor:
        """(rows, codes) to pictures of the working shape."""
        return torch.sigmoid(torch.logit(self.mean, MARGIN) + self.decoder(codes))

    def errors(self, codes: Tensor, pictures: Tensor) -> Tensor:
        """The share of the pixels' variance that decoding `codes` misses in each picture, (rows,)."""
        return (self.to_pictures(codes) - pictures).square().mean(dim=1) / self.spread**2

    def encode(self, x: Tensor) -> Tensor:
        """(rows, height * width * channels) to (rows, latents)."""
        codes = self.to_codes(resized(x, self.image, self.shape))
        return self.second.encode(codes) if self.second else codes

    def decode(self, z: Tensor, like: Tensor) -> Tensor:
        """The pictures of the latents z. Only a second autoencoder keeps anything of the pictures `like`."""
        if self.second:
            z = self.second.decode(z, self.to_codes(resized(like, self.image, self.shape)))
        return resized(self.to_pictures(z), self.shape, self.image)

    def frozen(self, second: Frozen | None = None) -> Frozen:
        """This coder as arrays, with the trained second autoencoder if there is one."""
        sizes = {"image": self.image, "codes": self.codes, "filtered": len(self.filters) > 0}
        first = freeze(self, "gscale-images", math.prod(self.image), sizes)
        if second is None:
            return first
        weights = first.weights | {f"second.{name}": weight for name, weight in second.weights.items()}
        return Frozen(first.kind, first.columns, sizes | {"second": second.sizes}, weights)
