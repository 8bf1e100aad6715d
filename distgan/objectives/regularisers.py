"""What keeps the two networks stable."""

import torch
import torch.nn.functional as F
from torch import Tensor


def gradient_penalty(logits: Tensor, images: Tensor) -> Tensor:
    """Half the mean squared norm of D's gradient: R1 on real images, R2 on fakes (Mescheder et al., 2018)."""
    (gradient,) = torch.autograd.grad(logits.sum(), images, create_graph=True)
    return gradient.square().sum((1, 2, 3)).mean() / 2


def lecam(real: Tensor, fake: Tensor, real_anchor: Tensor, fake_anchor: Tensor) -> Tensor:
    """Holds each side's logits near the other side's running mean (Tseng et al., 2021)."""
    return F.relu(real - fake_anchor).square().mean() + F.relu(real_anchor - fake).square().mean()


def orthogonal_gradient(matrix: Tensor) -> Tensor:
    """The gradient of ½‖WWᵀ ⊙ (1 − I)‖² (Brock et al., 2019), without forming WWᵀ for a tall W."""
    return 2 * (torch.linalg.multi_dot([matrix, matrix.T, matrix]) - matrix.square().sum(1, keepdim=True) * matrix)
