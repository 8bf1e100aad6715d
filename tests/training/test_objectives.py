from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from distgan.config.training import AugmentSettings
from distgan.models.discriminator import Verdict
from distgan.objectives import augmentation
from distgan.objectives.adversarial import Hinge, Relativistic, Softplus
from distgan.objectives.augmentation import Augmentation
from distgan.objectives.input_gradients import InputGradient
from distgan.objectives.regularisers import GradientPenalty, LeCam, Orthogonal
from distgan.runtime.pullbacks import PulledBack

REAL, FAKE = torch.tensor([2.0, 0.5, -1.0]), torch.tensor([-3.0, 0.0, 1.0])
IMAGES = torch.randn(64, 3, 16, 16, generator=torch.Generator().manual_seed(0))
DRAWS = torch.rand(64, 3, generator=torch.Generator().manual_seed(1))


def cross_entropy(logits, target):
    return F.binary_cross_entropy(logits.sigmoid(), torch.full_like(logits, target))


def test_softplus_is_cross_entropy_on_a_sigmoid():
    assert_close(Softplus().discriminator(REAL, FAKE), cross_entropy(REAL, 1) + cross_entropy(FAKE, 0))
    assert_close(Softplus().generator(FAKE, REAL[:0]), cross_entropy(FAKE, 1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("loss", [Softplus(), Relativistic()])
def test_values_and_gradients_stay_finite_at_huge_logits(loss, dtype):
    logits = torch.tensor([1e4, -1e4], dtype=dtype, requires_grad=True)
    for value in (loss.discriminator(logits, -logits), loss.generator(logits, -logits)):
        (gradient,) = torch.autograd.grad(value, logits)
        assert value.isfinite() and value >= 4990 and gradient[0] == 0 and gradient[1] <= -0.5


def test_hinge():
    assert Hinge().discriminator(REAL, FAKE).item() == pytest.approx((0 + 0.5 + 2) / 3 + (0 + 1 + 2) / 3)
    assert Hinge().generator(FAKE, REAL[:0]).item() == pytest.approx(2 / 3)


def test_the_relativistic_loss_is_cross_entropy_on_the_difference():
    assert_close(Relativistic().discriminator(REAL, FAKE), cross_entropy(REAL - FAKE, 1))
    assert_close(Relativistic().generator(FAKE, REAL), cross_entropy(FAKE - REAL, 1))


class Quadratic(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.tensor(3.0))

    def forward(self, images, labels):
        return self.gain * images.square().sum((1, 2, 3)) / 2


def test_the_gradient_penalty_of_a_quadratic():
    quadratic, labels = Quadratic(), torch.zeros(len(IMAGES))
    judge = PulledBack(InputGradient(quadratic, Augmentation(AugmentSettings(), 1), before_augmentation=False))
    p = SimpleNamespace(squared_gradients={True: judge(IMAGES, labels, labels, False)[0]})
    penalty, mean_square_norm = GradientPenalty(lambda _: 1.0, 1, on_real=True)(p), IMAGES.square().sum() / 64
    assert_close(penalty, 9 * mean_square_norm / 2)
    assert_close(torch.autograd.grad(penalty, quadratic.gain)[0], 3 * mean_square_norm)


def test_lecam():
    term, p = (
        LeCam(2, 0.9, start=5, discriminators=1),
        SimpleNamespace(on_real=[Verdict(REAL)], on_fake=[Verdict(FAKE)]),
    )
    term.anchors.copy_(torch.tensor([[0.5], [-0.5]]))
    term.begin_step(4)
    assert term(p) == 0
    term.begin_step(5)
    assert term(p).item() == pytest.approx(2 * ((2.5**2 + 1) / 3 + (3.5**2 + 0.5**2) / 3))


@pytest.mark.parametrize("shape", [(3, 8), (8, 3)])
def test_orthogonal_regularisation(shape):
    layer = torch.nn.Linear(*shape, dtype=torch.float64)
    penalty = (layer.weight @ layer.weight.T * (1 - torch.eye(shape[1]))).square().sum() / 2
    assert_close(Orthogonal(1, layer)(SimpleNamespace(generator=layer, fake=IMAGES)), penalty)


def test_color():
    for image, draws, result in zip(IMAGES, DRAWS, augmentation.color(IMAGES, DRAWS), strict=True):
        image = image + draws[0] - 0.5
        image = (image - image.mean(0)) * 2 * draws[1] + image.mean(0)
        assert_close(result, (image - image.mean()) * (draws[2] + 0.5) + image.mean())


def test_translation():
    shifts = (DRAWS[:, :2] * 5).long() - 2
    assert set(shifts.flatten().tolist()) == {-2, -1, 0, 1, 2}
    for image, (y, x), result in zip(IMAGES, shifts.tolist(), augmentation.translation(IMAGES, DRAWS), strict=True):
        assert torch.equal(result, F.pad(image, (-x, x, -y, y)))


def test_cutout():
    centres = (DRAWS[:, :2] * 17).long().tolist()
    for image, (y, x), result in zip(IMAGES.clone(), centres, augmentation.cutout(IMAGES, DRAWS), strict=True):
        image[:, max(y - 4, 0) : y + 4, max(x - 4, 0) : x + 4] = 0
        assert torch.equal(result, image)


def test_geometry_reaches_all_eight_symmetries():
    symmetries = [side.rot90(turns, (1, 2)) for side in (IMAGES[0], IMAGES[0].flip(2)) for turns in range(4)]
    results = augmentation.geometry(IMAGES[:1].expand_as(IMAGES), DRAWS)
    assert {[torch.equal(result, other) for other in symmetries].index(True) for result in results} == set(range(8))


def test_each_part_applies_with_the_probability_and_passes_gradients():
    images, draws = IMAGES.clone().requires_grad_(), torch.rand(64, 1, 4)
    result = augmentation.augment(images, ["color"], draws, torch.tensor(0.4))
    assert torch.equal((result != images).flatten(1).any(1), draws[:, 0, 0] < 0.4)
    assert torch.autograd.grad(result.sum(), images)[0].flatten(1).any(1).all()
