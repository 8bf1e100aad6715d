"""R1 and R2 against torch's own double backward."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from distgan.models.plain import verdict
from distgan.models.stages import set_recompute
from distgan.objectives.terms import Labelled
from distgan.training.compilation import compile_step
from tests.networks import CPU, advanced, batch_for, float64, make_trainer, spec_of
from tests.training.plain import D, seeded

BOTH = ("loss.r1=3", "loss.r2=2", "loss.penalty_every=1", "loss.adversarial=relativistic", "train.batch_size=4")
AUGMENTED = ("augment.policy=color,translation,cutout", "loss.penalty_at=original")


def trunk(name, *more):
    return (f"discriminator.architecture={name}", "discriminator.multipliers=[1,2,2]", *more)


class Checkpointed(D):
    def forward(self, images, labels):
        return checkpoint(super().forward, images, labels, use_reentrant=False)


def stirred(*recipe, kind="class", size=16, plain=None):
    """No weight is zero, so that every path carries a gradient."""
    trainer = make_trainer(
        *BOTH, *recipe, spec=spec_of(kind, size), objects=plain and {"discriminator.architecture": plain}
    )
    flat = trainer.core.d.flat
    flat += 0.2 * torch.randn(flat.shape, generator=torch.Generator().manual_seed(1))
    return trainer


def textbook_gradient(trainer):
    inputs, objective, loss = trainer.make_inputs(0, *batch_for(trainer)), trainer.objective, trainer.settings.loss
    generator, discriminator = copy.deepcopy([trainer.generator, trainer.discriminator])
    set_recompute(discriminator, False)
    labels, total, logits = inputs.reals.conditions[0], 0, []
    fake, real = generator(inputs.for_d.z[0], labels), inputs.reals.images[0].permute(0, 3, 1, 2) / 127.5 - 1
    vectors = copy.deepcopy(dict(discriminator.named_buffers()))
    for side, (images, gamma) in enumerate([(fake, loss.r2), (real, loss.r1)]):
        discriminator.load_state_dict(vectors, strict=False)
        images = images.detach().requires_grad_()
        seen = objective.augmented(Labelled(images, labels), inputs.for_d.augmentation[0, :, side]).images
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            logits.append(verdict(discriminator, seen, labels).logits)
        at = images if loss.penalty_at == "original" else seen
        (slope,) = torch.autograd.grad(logits[-1].reshape(len(seen), -1).mean(1).sum(), at, create_graph=True)
        total = total + gamma / 2 * slope.square().sum() / len(slope)
    (total + F.softplus(logits[0] - logits[1]).mean()).backward()
    return {name: value.grad for name, value in discriminator.named_parameters() if value.requires_grad}


@pytest.mark.parametrize("recorded", [False, True])
@pytest.mark.parametrize(
    "recipe, options",
    [
        (trunk("r3gan", *AUGMENTED), {"size": 18}),
        (trunk("r3gan2", "loss.r2=0", "discriminator.depth=1"), {"kind": "none"}),
        (trunk("deep", "train.freeze_d_stages=1", "discriminator.depth=1"), {"kind": "vector", "size": 8}),
        (("discriminator.attention=4", "train.recompute=true", AUGMENTED[0]), {"size": 8}),
        (("discriminator.head=concat-hidden", "loss.r1=0"), {"size": 8}),
    ],
)
def test_the_gradient_is_torch_s(recipe, options, recorded):
    with float64():
        trainer = stirred(*recipe, **options)
        expected = textbook_gradient(trainer)
        if recorded:
            compile_step(trainer.core, CPU, lambda function, **_: function)
        replica = advanced(trainer).core.d
    assert_close(replica.views(replica.gradient), expected, rtol=1e-9, atol=1e-10)


def test_a_plain_module_may_recompute_its_activations():
    with float64():
        trainer = stirred(size=8, plain=seeded(Checkpointed, logits=2))
        expected, replica = textbook_gradient(trainer), advanced(trainer).core.d
    assert_close(replica.views(replica.gradient), expected, rtol=1e-9, atol=1e-10)


class Products(TorchDispatchMode):
    """Counts the convolutions of 3×3 kernels: forward, to the input and to the weight."""

    count = 0

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        if operator is torch.ops.aten.convolution.default and arguments[1].shape[-1] == 3:
            self.count += 1
        if operator is torch.ops.aten.convolution_backward.default and arguments[2].shape[-1] == 3:
            self.count += sum(arguments[-1][:2])
        return operator(*arguments, **(options or {}))


@pytest.mark.parametrize("name", ["resnet", "deep", "r3gan", "r3gan2"])
def test_a_piecewise_linear_d_takes_four_sweeps_where_a_double_backward_takes_six(name):
    trainer = stirred(*trunk(name))
    images, labels = (part[0] for part in batch_for(trainer))
    images = images.permute(0, 3, 1, 2).float()
    with Products() as forward:
        trainer.discriminator(images, labels)
    with Products() as penalised:
        squares, logits, *_ = trainer.objective.input_gradients[0](images, labels, torch.empty(4, 0, 4), True)
        (squares + logits).sum().backward()
    assert penalised.count == 4 * forward.count > 0


def test_finite_differences_estimate_the_exact_penalty():
    exact, estimate = (
        advanced(stirred(*AUGMENTED, "train.batch_size=512", *more, size=8)).take_metrics()
        for more in ((), ("loss.penalty=difference", "loss.penalty_sigma=1e-3"))
    )
    assert estimate["d_loss"] == pytest.approx(exact["d_loss"], rel=1e-4)
    assert [estimate["r1"], estimate["r2"]] == pytest.approx([exact["r1"], exact["r2"]], rel=0.2)


def test_g_s_own_real_batch_is_the_last_and_d_never_sees_it():
    def gradients(blank_last):
        trainer = stirred("train.g_reals=own", size=8)
        images, labels = batch_for(trainer)
        images[-1] *= not blank_last
        trainer.advance(images, labels)
        return trainer.core.d.gradient, trainer.core.g.gradient

    (d, g), (other_d, other_g) = gradients(False), gradients(True)
    assert torch.equal(d, other_d) and not torch.equal(g, other_g)
