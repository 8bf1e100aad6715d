"""The layers of `distgan.nn`, in a model and a loop that are not distgan's."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

import distgan.models
from distgan.models.normalisation import take_standing_statistics
from distgan.nn import Attention, ConditionalBatchNorm2d, Conv2d, Embedding, Linear, ProjectionHead

LABELS = torch.tensor([0, 2, 1, 2])


class Critic(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.attention = Conv2d(3, 8, 4, 2, 1), ConditionalBatchNorm2d(8, 3), Attention(8)
        self.linear, self.head = Linear(128, 6), ProjectionHead(6, 3)

    def forward(self, images, labels):
        maps = self.attention(self.norm(self.conv(images), labels).relu())
        return self.head(self.linear(maps.view(len(maps), -1)), labels)


@pytest.fixture
def images():
    torch.manual_seed(0)
    return torch.randn(4, 3, 8, 8)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("Conv2d", (4, 6, 4, 2, 1)),
        ("Conv2d", (4, 6, (1, 5), (2, 1), (0, 2))),
        ("Conv2d", (4, 6, 3, 1, "same", 2, 2, False)),
        ("Linear", (7, 5)),
        ("Embedding", (3, 5)),
    ],
)
def test_a_layer_follows_torch_s_spectral_norm_step_by_step(name, arguments):
    torch.manual_seed(0)
    ours, theirs = getattr(distgan.models, name)(*arguments).double(), getattr(nn, name)(*arguments).double()
    ours.load_state_dict(theirs.state_dict(), strict=False)
    nn.utils.spectral_norm(theirs).weight_u.copy_(ours.u)
    x = LABELS if name == "Embedding" else torch.randn(2, 4, 7, 7, dtype=torch.float64)
    optimisers = [torch.optim.SGD(layer.parameters(), 0.1) for layer in (ours, theirs)]
    for _ in range(3):
        outputs = [layer(x) for layer in (ours, theirs)]
        assert_close(*outputs, check_stride=True)
        for output, optimiser in zip(outputs, optimisers, strict=True):
            optimiser.zero_grad()
            output.sin().mean().backward()
            optimiser.step()
    assert_close(ours.weight, theirs.weight_orig)


@pytest.mark.parametrize("layer", [Conv2d(2, 40, 3), Linear(30, 4), Embedding(50, 3)], ids=repr)
def test_a_new_layer_is_normalised_before_any_training(layer):
    assert torch.linalg.matrix_norm(layer.eval().kernel().flatten(1), 2).item() == pytest.approx(1, abs=1e-5)


def test_conditional_batch_norm_is_torch_s_with_each_class_s_gain_and_bias(images):
    ours, theirs = ConditionalBatchNorm2d(3, 3, momentum=0.3), nn.BatchNorm2d(3, momentum=0.3, affine=False)
    assert_close(ours(images, LABELS), theirs(images))
    gain, bias = (nn.init.normal_(table.weight)[LABELS, :, None, None] for table in (ours.gain, ours.bias))
    for training in (True, True, False):
        x = 3 * torch.randn_like(images) + 1
        assert_close(ours.train(training)(x, LABELS), theirs.train(training)(x) * (1 + gain) + bias)
        assert_close((ours.mean, ours.variance), (theirs.running_mean, theirs.running_var))
    take_standing_statistics(ours, [(images, LABELS), (x, LABELS)])
    assert_close(ours.mean, torch.cat([images, x]).mean((0, 2, 3)))


def test_the_projection_head_is_the_paper_s_formula():
    head, features = ProjectionHead(6, 3, spectral=False), torch.randn(4, 6)
    y, v, psi = F.one_hot(LABELS).float(), head.embedding.weight, head.linear
    expected = torch.einsum("nc,cf,nf->n", y, v, features) + features @ psi.weight[0] + psi.bias
    assert_close(head(features, LABELS), expected)
    assert_close(head(features, y), expected)


@pytest.mark.parametrize("autocast", [False, True])
def test_a_model_learns_under_ddp_from_two_passes_at_once(images, autocast, tmp_path):
    dist.init_process_group("gloo", init_method=(tmp_path / "store").as_uri(), rank=0, world_size=1)
    try:
        model = nn.parallel.DistributedDataParallel(Critic())
        optimiser, losses = torch.optim.Adam(model.parameters(), 0.01), []
        for _ in range(10):
            with torch.autocast("cpu", enabled=autocast):
                losses.append(F.softplus(-model(images, LABELS)).mean() + F.softplus(model(-images, LABELS)).mean())
            optimiser.zero_grad()
            losses[-1].backward()
            optimiser.step()
    finally:
        dist.destroy_process_group()
    assert losses[-1] < losses[0] / 2 and all(value.grad.any() for value in model.parameters())


def test_a_model_is_copied_stored_and_cast_whole_and_eval_mode_changes_nothing(images):
    model, restored = Critic(), Critic()
    model(images, LABELS).sum().backward()
    before = copy.deepcopy(model.eval())
    expected = model(images, LABELS)
    assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    restored.load_state_dict(model.state_dict())
    assert torch.equal(restored.eval()(images, LABELS), expected)
    assert_close(model(images[:1], LABELS[:1]), expected[:1])
    for dtype, error in ((torch.float64, 1e-5), (torch.bfloat16, 0.1)):
        assert_close(before.to(dtype)(images.to(dtype), LABELS), expected.to(dtype), rtol=0, atol=error)


def test_a_gradient_penalty_reaches_the_weights(images):
    model = Critic()
    with sdpa_kernel(SDPBackend.MATH):
        [gradient] = torch.autograd.grad(model(images.requires_grad_(), LABELS).sum(), images, create_graph=True)
    gradient.square().sum().backward()
    assert model.conv.weight.grad.any() and model.attention.gate.grad.any()
