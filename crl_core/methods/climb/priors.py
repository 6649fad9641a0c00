"""The mixture prior of the noise u, and of the style z (equation 2)."""

import math

import torch
from torch import Tensor, nn

LOG_ROOT_2PI = math.log(2 * math.pi) / 2


class MixturePrior(nn.Module):
    """p(u) = sum_k weight_k N(u; mean_k, diag(scale_k^2))."""

    def __init__(self, components: int, width: int) -> None:
        super().__init__()
        self.logits = nn.Parameter(torch.zeros(components))
        self.means = nn.Parameter(torch.randn(components, width) / 2)
        self.log_scales = nn.Parameter(torch.zeros(components, width))

    def log_joint(self, u: Tensor) -> Tensor:
        """log p(u, k), (rows, components)."""
        standard = (u[:, None] - self.means) * (-self.log_scales).exp()
        constants = self.logits.log_softmax(dim=0) - (self.log_scales + LOG_ROOT_2PI).sum(dim=1)
        return constants - standard.square().sum(dim=2) / 2

    def log_density(self, u: Tensor, labels: Tensor | None = None) -> Tensor:
        """log p(u), (rows,); or log p(u, k) where `labels` give each row's component."""
        joint = self.log_joint(u)
        return joint.logsumexp(dim=1) if labels is None else joint.gather(1, labels[:, None])[:, 0]

    @torch.no_grad()
    def assign(self, weights: Tensor, means: Tensor, variances: Tensor) -> None:
        """weights: (components,). means, variances: (components, width)."""
        self.logits.copy_(weights.log())
        self.means.copy_(means)
        self.log_scales.copy_(variances.log() / 2)


def standard_log_density(u: Tensor) -> Tensor:
    """log N(u; 0, I), (rows,)."""
    return -(u.square() / 2 + LOG_ROOT_2PI).sum(dim=1)
