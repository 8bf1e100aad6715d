"""StyleGAN2-ADA's augmentation, and the options that all policies share."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from distgan.config.training import AugmentSettings
from distgan.core.errors import UserError
from distgan.objectives import ada
from distgan.objectives.augmentation import Augmentation, augment
from distgan.objectives.warp import warp
from tests.networks import advanced, batch_for, make_trainer, spec_of

ALWAYS = torch.tensor(1.0)


def uniform(*shape, **options):
    """Evenly spread, and the same in every version of torch."""
    return (torch.arange(1, math.prod(shape) + 1).double().square() * 0.6180339887 % 1).view(shape).to(**options)


def only(change, *amounts):
    draws = torch.ones(1, len(ada.CHANGES), 4)
    draws[0, ada.CHANGES.index(change), :3] = torch.tensor([0, *amounts, 0][:3])
    return draws


@pytest.mark.parametrize(
    "channels, latent, authors",
    [
        (3, False, [-23.3443, 11.4008, -3.7798, 6.6386]),
        (1, False, [-1.2453, 0.5153, -2.686, 2.0089]),
        (5, True, [-8.3721, -9.3316, 11.154, -0.5094]),
    ],
)
def test_the_images_are_those_of_the_authors_pipeline(channels, latent, authors):
    images, draws = uniform(4, channels, 32, 32, dtype=torch.float32), uniform(4, 14, 4, dtype=torch.float32)
    result = ada.ada(images, draws, torch.tensor(0.8), latent)
    assert (result * (images - 0.5)).sum((1, 2, 3)).tolist() == pytest.approx(authors, abs=2e-3)


def test_the_warp_moves_a_smooth_picture_as_its_formula_says():
    def picture(x, y):
        return torch.sin(0.2 * x + 1) * torch.cos(0.15 * y)

    y, x = torch.meshgrid(torch.arange(24) - 11.5, torch.arange(40) - 19.5, indexing="ij")
    moved = warp(picture(x, y)[None, None], torch.tensor([[0.5, 0.2, 1.3]]), torch.tensor([[-0.1, 0.4, -0.7]]))
    assert_close(moved[0, 0], picture(0.5 * x + 0.2 * y + 1.3, -0.1 * x + 0.4 * y - 0.7), rtol=0, atol=0.01)


@pytest.mark.parametrize("shape", [(3, 8, 8), (1, 4, 4), (2, 12, 20), (32, 8, 8)])
def test_an_image_to_which_nothing_applies_stays(shape):
    images = torch.randn(3, *shape)
    assert_close(ada.ada(images, torch.rand(3, 14, 4), torch.tensor(0.0), False), images)


def test_a_whole_shift_is_exact_and_reflects_the_edges():
    images = torch.randn(1, 2, 16, 16)
    shifted = ada.ada(images, only("whole shift", 0.99, 0.25), ALWAYS, False)
    assert_close(shifted, F.pad(images, (2, 0, 0, 1), "reflect")[..., 1:, :16])


def test_a_third_of_a_turn_of_the_hue_exchanges_the_colours():
    images = torch.randn(1, 4, 8, 8)
    assert_close(ada.recolour(images, only("hue", 5 / 6), ALWAYS), images[:, [2, 0, 1, 3]])


@pytest.mark.parametrize("change", ["mirror", "brightness", "contrast", "inversion", "hue", "saturation"])
def test_latents_get_no_mirror_and_no_colour(change):
    images, draws = torch.randn(1, 4, 8, 8), only(change, 0.9)
    assert_close(augment(images, ["ada-latent"], draws, ALWAYS), images)
    assert (augment(images, ["ada"], draws, ALWAYS) - images).abs().max() > 0.1


def test_draws_of_zero_give_finite_images():
    assert ada.ada(torch.randn(1, 3, 8, 8), torch.zeros(1, 14, 4), ALWAYS, False).isfinite().all()


def test_a_penalty_s_gradient_passes_through_in_eager_and_in_traced_code():
    images, draws = uniform(2, 3, 8, 8), uniform(2, 14, 4)
    critic = torch.randn_like(images, requires_grad=True)

    def augmented(images):
        return ada.ada(images, draws, torch.tensor(0.8), False)

    def penalty(critic):
        return torch.func.vjp(augmented, images)[1](critic)[0].square().sum()

    # The map is affine, so its matrix can be read off its values alone.
    steps = torch.eye(192).double().view(192, 1, 3, 8, 8)
    moved = ada.ada((images + steps).flatten(0, 1), draws.repeat(192, 1, 1), torch.tensor(0.8), False)
    matrix = moved.view(192, *images.shape) - augmented(images)
    (expected,) = torch.autograd.grad((matrix * critic).sum((2, 3, 4)).square().sum(), critic)
    leaf = images.clone().requires_grad_()
    (slope,) = torch.autograd.grad((augmented(leaf) * critic).sum(), leaf, create_graph=True)
    traced = torch.compile(penalty, backend="aot_eager", fullgraph=True)(critic)
    for value in (slope.square().sum(), traced):
        assert_close(torch.autograd.grad(value, critic)[0], expected)


def test_each_part_has_its_share_of_the_probability():
    images, draws = torch.randn(64, 3, 8, 8), torch.rand(64, 1, 4)
    module = Augmentation(AugmentSettings(policy=["mirror"], probability=0.8, part_probability={"mirror": 0.5}), 8)
    mirrored = (module(images, draws, draws)[0] == images.flip(3)).flatten(1).all(1)
    assert torch.equal(mirrored, draws[:, 0, 0] < 0.4)


def test_a_generator_s_drafts_share_their_sample_s_changes():
    drafts, labels, draws = torch.randn(4, 2, 3, 8, 8), torch.zeros(4), torch.rand(4, 2, 4)
    module = Augmentation(AugmentSettings(policy=["color", "translation"]), 8)
    apart = torch.stack([module(draft, labels, draws)[0] for draft in drafts.unbind(1)], 1)
    assert_close(module(drafts, labels, draws)[0], apart)


def test_a_larger_picture_moves_with_its_small_one_and_is_not_changed_otherwise():
    images, draws = torch.randn(16, 3, 8, 8), torch.rand(16, 18, 4)
    draws[:, 4:, 0] = torch.tensor([change in ada.CHANGES[:8] and change != "whole shift" for change in ada.CHANGES])
    policy = ["translation", "mirror", "color", "cutout", "ada"]
    module = Augmentation(AugmentSettings(policy=policy, probability=0.8), 8)
    small = augment(images, policy[:2], draws[:, :2], module.probability)
    large = module.moved(F.interpolate(images, scale_factor=3), draws.index_fill(1, torch.tensor(6), 1), 8)
    assert_close(large, F.interpolate(small, scale_factor=3))
    shift = only("whole shift", 0.8, 0.5)  # 0.6 of a small pixel
    assert_close(ada.move(large[:1], shift, ALWAYS, False, cell=3)[..., 3:], large[:1, ..., :-3])


@pytest.mark.parametrize("paired", [True, False])
def test_a_step_with_the_controller_and_shared_draws(paired):
    recipe = ("augment.policy=ada", "augment.adaptive=true", "augment.ramp_images=1", f"augment.paired={paired}")
    trainer = advanced(make_trainer(*recipe, spec=spec_of(size=8, channels=1)))
    trainer.objective.augment.observe(torch.ones(1))
    assert trainer.objective.augment.probability.item() == pytest.approx(0.8)
    inputs = trainer.make_inputs(0, *batch_for(trainer))
    assert [torch.equal(*each.augmentation.unbind(2)) for each in (inputs.for_d, inputs.for_g)] == [paired] * 2


def test_a_pipeline_that_always_applies_is_refused():
    with pytest.raises(UserError, match=r"augment.probability of at most 0\.8"):
        Augmentation(AugmentSettings(policy=["ada"]), 8)


@pytest.mark.gpu
def test_on_cuda_the_gradient_is_the_cpu_s_and_repeats_to_the_bit():
    def gradient(device):
        images = uniform(16, 3, 32, 32, dtype=torch.float32, device=device).requires_grad_()
        draws = uniform(16, 14, 4, dtype=torch.float32, device=device)
        result = ada.ada(images, draws, torch.tensor(0.8, device=device), False)
        return torch.autograd.grad(result.square().sum(), images)[0].cpu()

    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        assert torch.equal(gradient("cuda"), gradient("cuda"))
        assert_close(gradient("cuda"), gradient("cpu"), rtol=1e-3, atol=1e-3)
    finally:
        torch.use_deterministic_algorithms(False)
